"""JSON replies and server-sent events, encoded with msgspec."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping

from fastapi import Response
from msgspec.json import encode
from starlette.types import Receive, Scope, Send

from ...errors import InternalError, TailraceError, drop_frames
from ...generation.generation import Generation
from .dialect import dialect_of

log = logging.getLogger(__name__)

_KEEP_ALIVE = b": keep-alive\n\n"
_KEEP_ALIVE_SECONDS = 0.5


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encode(content), status, headers, "application/json")


def event(content: object) -> bytes:
    return b"data: " + encode(content) + b"\n\n"


class EventStream(Response):
    """One write for each item of `events`, but one for all that follow the generation's end.

    The route's dialect makes a failure into an event, and ends the stream.
    """

    media_type = "text/event-stream"

    def __init__(self, generation: Generation, events: AsyncIterator[bytes]) -> None:
        self._generation, self._events = generation, events
        self.status_code, self.background = 200, None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        last, keep_alive, dialect = b"", _KeepAlive(send), dialect_of(scope)
        try:
            async for data in self._events:
                if self._generation.is_read:
                    last += data
                else:
                    keep_alive.is_silent = False
                    body = _escape_breaks(data)
                    await send({"type": "http.response.body", "body": body, "more_body": True})
        except TailraceError as error:
            drop_frames(error)
            last += dialect.error_event(error)
        except Exception:
            log.exception("A stream failed")
            last += dialect.error_event(InternalError())
        finally:
            keep_alive.stop()
        last += dialect.stream_end
        await send({"type": "http.response.body", "body": _escape_breaks(last)})


def _escape_breaks(events: bytes) -> bytes:
    """Some clients, such as httpx's `iter_lines`, also end a line at these, which JSON allows."""
    if not events.isascii():
        for character in "\x85\u2028\u2029":
            events = events.replace(character.encode(), b"\\u%04x" % ord(character))
    return events


class _KeepAlive:
    """Proxies and clients drop a stream that is silent in a queue or during a restart."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._comment: asyncio.Future[None] | None = None  # most streams never need a task
        self._listen()

    def stop(self) -> None:
        self._timer.cancel()
        if self._comment:
            self._comment.cancel()

    def _listen(self) -> None:
        self.is_silent = True
        self._timer = asyncio.get_running_loop().call_later(_KEEP_ALIVE_SECONDS, self._check)

    def _check(self) -> None:
        if self.is_silent and (not self._comment or self._comment.done()):
            message = {"type": "http.response.body", "body": _KEEP_ALIVE, "more_body": True}
            self._comment = asyncio.ensure_future(self._send(message))
        self._listen()
