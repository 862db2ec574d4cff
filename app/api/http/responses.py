"""JSON replies and server-sent events, encoded with msgspec."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping

from fastapi import Response
from msgspec.json import encode
from starlette.types import Receive, Scope, Send

from ...errors import EngineError, TailraceError
from ...generation.generation import Generation

log = logging.getLogger(__name__)

DONE = b"data: [DONE]\n\n"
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

    A failure becomes an event, and `closing` comes last.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        generation: Generation,
        events: AsyncIterator[bytes],
        describe: Callable[[TailraceError], object],
        closing: bytes = DONE,
    ) -> None:
        self._generation = generation
        self._events, self._describe, self._closing = events, describe, closing
        self.status_code, self.background = 200, None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        last, keep_alive = b"", _KeepAlive(send)
        try:
            async for data in self._events:
                if self._generation.is_read:
                    last += data
                else:
                    keep_alive.is_silent = False
                    await send({"type": "http.response.body", "body": data, "more_body": True})
        except TailraceError as error:
            last += event(self._describe(error))
        except Exception:
            log.exception("A stream failed")
            last += event(self._describe(EngineError("Internal error; see the server's log.")))
        finally:
            keep_alive.stop()
        await send({"type": "http.response.body", "body": last + self._closing})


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
