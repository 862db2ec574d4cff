"""JSON replies and server-sent events, encoded with msgspec."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping

from fastapi import Response
from msgspec.json import encode
from starlette.types import Receive, Scope, Send

from ..errors import EngineError, TailraceError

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
    """One write for each item of `events`. A failure becomes an event, and `closing` comes last."""

    media_type = "text/event-stream"

    def __init__(
        self,
        events: AsyncIterator[bytes],
        describe: Callable[[TailraceError], object],
        closing: bytes = DONE,
    ) -> None:
        self._events, self._describe, self._closing = events, describe, closing
        self.status_code, self.background = 200, None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        failure, writes = b"", 0

        async def keep_alive() -> None:
            """Proxies and clients drop a stream that is silent in a queue or during a restart."""
            while True:
                before = writes
                await asyncio.sleep(_KEEP_ALIVE_SECONDS)
                if writes == before:
                    await send(
                        {"type": "http.response.body", "body": _KEEP_ALIVE, "more_body": True}
                    )

        comments = asyncio.create_task(keep_alive())
        try:
            async for data in self._events:
                writes += 1
                await send({"type": "http.response.body", "body": data, "more_body": True})
        except TailraceError as error:
            failure = event(self._describe(error))
        except Exception:
            log.exception("A stream failed")
            failure = event(self._describe(EngineError("Internal error; see the server's log.")))
        finally:
            comments.cancel()
        await send({"type": "http.response.body", "body": failure + self._closing})
