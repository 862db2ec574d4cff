"""Replies that would stall the event loop, or fill memory, if they were encoded at once."""

import asyncio
from collections.abc import Iterator
from typing import Any

from fastapi import Response
from msgspec.json import encode
from starlette.types import Receive, Scope, Send

_PART_BYTES = 2**24
_ITEMS_AT_ONCE = 1024  # the encoder holds the GIL


async def large_json_response(content: object) -> Response:
    """An iterator in `content` is a list whose items are made one at a time, on a thread.

    An error in one is raised here, unless a first part has already been filled.
    """
    pieces = _encode(content)
    first = await asyncio.to_thread(_next_part, pieces)
    if len(first) < _PART_BYTES:
        return Response(first, media_type="application/json")
    return _InParts(first, pieces)


async def encode_on_thread(content: object) -> bytes:
    return await asyncio.to_thread(b"".join, _encode(content))


def listed(content: Any) -> Any:
    """With lists for its iterators, where it is to be used whole."""
    if isinstance(content, dict):
        return {key: listed(value) for key, value in content.items()}
    return list(map(listed, content)) if isinstance(content, Iterator) else content


class _InParts(Response):
    media_type = "application/json"

    def __init__(self, first: bytes, pieces: Iterator[bytes]) -> None:
        self._part, self._pieces = first, pieces
        self.status_code, self.background = 200, None
        self.init_headers()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        while self._part:
            await send({"type": "http.response.body", "body": self._part, "more_body": True})
            self._part = await asyncio.to_thread(_next_part, self._pieces)
        await send({"type": "http.response.body", "body": b""})


def _next_part(pieces: Iterator[bytes]) -> bytes:
    part = bytearray()
    while len(part) < _PART_BYTES and (piece := next(pieces, None)):
        part += piece
    return bytes(part)


def _encode(content: object) -> Iterator[bytes]:
    if isinstance(content, dict) and content:
        for index, (key, value) in enumerate(content.items()):
            yield (b"," if index else b"{") + encode(key) + b":"
            yield from _encode(value)
        yield b"}"
    elif isinstance(content, Iterator):
        yield b"["
        for index, item in enumerate(content):
            if index:
                yield b","
            yield from _encode(item)
        yield b"]"
    elif isinstance(content, list) and content:
        for at in range(0, len(content), _ITEMS_AT_ONCE):
            yield (b"," if at else b"[") + encode(content[at : at + _ITEMS_AT_ONCE])[1:-1]
        yield b"]"
    else:
        yield encode(content)
