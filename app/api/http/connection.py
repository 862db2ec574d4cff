"""Bounds what a connection can make the server hold before a route sees it. uvicorn does not."""

import asyncio

from msgspec.json import encode
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from .upload import STALL_SECONDS

MAX_HEADER_BYTES = 2**16

_MESSAGE = f"The request's URL and headers are over {MAX_HEADER_BYTES // 2**10} KiB."
_BODY = encode(
    {"error": {"message": _MESSAGE, "type": "invalid_request_error", "param": None, "code": None}}
)
_TOO_LARGE = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/json\r\n"
    b"connection: close\r\ncontent-length: %d\r\n\r\n%b" % (len(_BODY), _BODY)
)


class Connection(HttpToolsProtocol):
    _room = MAX_HEADER_BYTES  # bytes left for headers or trailers; 0 once they have been refused
    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._deadline = self.loop.call_later(STALL_SECONDS, transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_deadline()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and self._room and not self.transport.is_closing():
            piece, data = data[: self._room], data[self._room :]
            self._room -= len(piece)
            super().data_received(piece)
            if not self._room:
                self._refuse()
        # No route is waiting for these bytes: half a header, or a body that was refused.
        if not self._deadline and (not self.cycle or self.cycle.response_complete):
            self._deadline = self.loop.call_later(STALL_SECONDS, self.transport.close)

    def on_headers_complete(self) -> None:
        self._room = MAX_HEADER_BYTES
        self._cancel_deadline()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._room = MAX_HEADER_BYTES
        super().on_body(body)

    def _refuse(self) -> None:
        if self.cycle and not self.cycle.response_complete:
            self.transport.close()  # an answer would land inside that of the open request
        elif not self.transport.is_closing():
            # It reads on, since closing on unread bytes would destroy the answer.
            self.transport.write(_TOO_LARGE)
            self.transport.write_eof()

    def _cancel_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None
