"""Gives each request an id, and one line in the log when it ends."""

import logging
import random
import re
import time
from collections.abc import Awaitable
from dataclasses import dataclass
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...generation.work import Work

log = logging.getLogger(__name__)

PROBES = ("/health", "/live", "/ping", "/metrics")  # asked every few seconds: not logged or traced
ID_HEADER = b"x-request-id"
_PLAIN_ID = re.compile(rb"[\w.:/+-]{1,128}")
_LONGEST_PATH = 200
_CLIENT_LEFT = 499  # as nginx logs it
_RECORD = "tailrace.record"
_ids = random.Random()


@dataclass(slots=True)
class Record:
    """What the layers below learn about a request."""

    id: str
    status: int = _CLIENT_LEFT
    key_index: int | None = None  # which of the API keys it brought
    work: Work | None = None
    trace_id: str | None = None


def new_id(size: int) -> str:
    """`size` random bytes in hex. An id is no secret, so it needs no system call."""
    return _ids.randbytes(size).hex()


def record_of(scope: Scope) -> Record:
    record: Record = scope[_RECORD]
    return record


class LogRequests:
    def __init__(self, app: ASGIApp, enabled: bool) -> None:
        self._app, self._enabled = app, enabled

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.monotonic()
        record = scope[_RECORD] = Record(_request_id(scope))

        def send_with_id(message: Message) -> Awaitable[None]:  # a coroutine would cost more
            if "status" in message:
                record.status = message["status"]
                message["headers"] = [*message["headers"], (ID_HEADER, record.id.encode())]
            return send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            if self._enabled and scope["path"] not in PROBES:
                # As `log.info`, without its search of the stack for the caller.
                line = logging.LogRecord(log.name, logging.INFO, "", 0, "Request", None, None)
                line.fields = _fields(scope, record, began)
                log.handle(line)


def _request_id(scope: Scope) -> str:
    """The caller's, unless it could pass for anything but one word of a log line."""
    given: bytes = next((value for name, value in scope["headers"] if name == ID_HEADER), b"")
    return given.decode() if _PLAIN_ID.fullmatch(given) else new_id(16)


def _fields(scope: Scope, record: Record, began: float) -> dict[str, object]:
    fields: dict[str, object] = {
        "request_id": record.id,
        "method": scope["method"],
        "path": quote(scope["path"][:_LONGEST_PATH], errors="replace"),
        "status": record.status,
        "seconds": round(time.monotonic() - began, 4),
    }
    if work := record.work:
        fields |= {"outcome": work.outcome, **work.usage._asdict()}
        if work.first_token_at:
            fields["first_token_seconds"] = round(work.first_token_at - began, 4)
    if record.trace_id:
        fields["trace_id"] = record.trace_id
    return fields
