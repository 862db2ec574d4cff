"""The application's one address. Ray's proxy routes before it has the body, so this reads it."""

import logging
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Request, Response
from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.types import Receive, Scope, Send

from ..api.application import allow_origins
from ..api.http.body import MAX_BODY_BYTES, without_stalling
from ..api.http.errors import error_response, last_events
from ..api.http.request_log import ID_HEADER
from ..errors import EngineError, OverloadedError, TailraceError
from .affinity import affinity_key
from .replica import Piece

log = logging.getLogger(__name__)

_FORWARDED = ("type", "http_version", "method", "scheme", "headers", "client", "server")
_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


class Gateway:
    def __init__(
        self,
        replicas: DeploymentHandle[Any],
        metrics: DeploymentHandle[Any],
        routing_prefix: int,
        origins: list[str],
    ) -> None:
        self._replicas, self._metrics = replicas, metrics
        self._routing_prefix, self._origins = routing_prefix, origins

    async def __call__(self, request: Request) -> Response:
        scope = {name: request.scope.get(name) for name in _FORWARDED}
        path = request.scope["path"].removeprefix(request.scope["root_path"]) or "/"
        scope |= {"path": path, "query_string": b""}
        if (request.method, path) == ("GET", "/metrics"):
            return Response(await self._metrics.page.remote(), media_type=_PROMETHEUS_TEXT)
        body = await _read_body(request)
        key = request.headers.get("x-session-id") or await self._key_of(body)
        call = self._replicas.options(stream=True, session_id=key).answer.remote(scope, body)
        return _Relay(call, scope, self._origins)

    async def _key_of(self, body: bytes) -> str:
        if not self._routing_prefix or len(body) > MAX_BODY_BYTES:
            return ""
        return await without_stalling(body, lambda: affinity_key(body, self._routing_prefix))


async def _read_body(request: Request) -> bytes:
    """No more than it takes for the replica to see that it is too large."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            break
    return bytes(body)


class _Relay(Response):
    """A replica's answer as it arrives. Serve cancels this when the client leaves."""

    def __init__(self, call: Any, asked: Scope, origins: list[str]) -> None:
        self._call, self._asked, self._origins = call, asked, origins
        self._started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error: TailraceError
        try:
            await self._forward(self._call, send)
            return
        except BackPressureError:
            error = OverloadedError("The queue is full; retry shortly.")
        except (RayError, RayServeException) as loss:
            log.error("A replica failed a request: %s", loss)
            error = EngineError("The replica that had this request was lost; send it again.")
        except BaseException:
            self._call.cancel()
            raise
        if self._started:
            await send({"type": "http.response.body", "body": last_events(self._asked, error)})
        else:
            refusal = allow_origins(error_response(self._asked, error), self._origins)
            await refusal(self._asked, receive, send)

    async def _forward(self, pieces: AsyncIterator[Piece], send: Send) -> None:
        async for start, data in pieces:
            if start:
                headers = [pair for pair in start["headers"] if pair[0] != ID_HEADER]
                await send({**start, "headers": headers})  # Ray's proxy adds the same id
                self._started = True
            if data:
                await send({"type": "http.response.body", "body": data, "more_body": True})
        await send({"type": "http.response.body", "body": b""})
