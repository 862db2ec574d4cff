"""Receives a request's body, within limits on its size, its pace and the memory of all bodies."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from tempfile import SpooledTemporaryFile
from typing import IO, TypeVar

from fastapi import Request

from ...errors import BodyTooLargeError, EngineError, UploadTimeoutError

T = TypeVar("T")

MAX_BODY_BYTES = 16 * 2**20
STALL_SECONDS = 20.0
_MIN_BYTES_PER_SECOND = 1024
_INLINE_BYTES = 2**16
_IN_MEMORY_BYTES = 2**20
# Parsing needs many times a body's size, and holds the GIL, so more threads would gain nothing.
_parser = ThreadPoolExecutor(1, "parser")


async def receive_body(request: Request, parse: Callable[[bytes], T], limit: int | None) -> T:
    """`parse` runs on a thread if the body is large enough to hold up the event loop."""
    limit = min(limit or MAX_BODY_BYTES, MAX_BODY_BYTES)
    _check_size(int(request.headers.get("content-length", 0)), limit)
    loop = asyncio.get_running_loop()
    try:
        async with asyncio.timeout(STALL_SECONDS):
            message = await request.receive()
        chunk = message.get("body", b"")
        if not message.get("more_body") and len(chunk) <= min(limit, _INLINE_BYTES):
            return parse(chunk)
        with SpooledTemporaryFile(_IN_MEMORY_BYTES) as file:
            _append(file, chunk, limit)
            if message.get("more_body"):
                await _receive_rest(request, file, limit)
            size = file.tell()
            file.seek(0)
            if size <= _INLINE_BYTES:
                return parse(file.read())
            return await loop.run_in_executor(_parser, lambda: parse(file.read()))
    except TimeoutError:
        raise UploadTimeoutError(
            f"The request body stalled for {STALL_SECONDS:g} s; send it again."
        ) from None


async def _receive_rest(request: Request, file: IO[bytes], limit: int) -> None:
    now = asyncio.get_running_loop().time
    deadline = now() + STALL_SECONDS
    async with asyncio.timeout_at(deadline) as timeout:
        async for chunk in request.stream():
            _append(file, chunk, limit)
            # Bytes buy time, so that a trickle runs out of it as silence does.
            deadline = min(deadline + len(chunk) / _MIN_BYTES_PER_SECOND, now() + STALL_SECONDS)
            timeout.reschedule(deadline)


def _append(file: IO[bytes], chunk: bytes, limit: int) -> None:
    _check_size(file.tell() + len(chunk), limit)
    try:
        file.write(chunk)
    except OSError as error:
        raise EngineError(
            f"The server cannot keep a large body in its temporary folder ({error.strerror})."
        ) from None


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise BodyTooLargeError(f"The request body is over {limit:,} bytes.")
