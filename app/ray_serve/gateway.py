"""The application's one address. Ray's proxy routes before it has the body, so this reads it."""

import logging
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Request, Response
from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.types import Receive, Scope, Send

from ..api.application import allow_origins, dialect_for
from ..api.http.access import Access, is_loopback
from ..api.http.dialect import ROUTING_KEY, Dialect, dialect_of, set_dialect
from ..api.http.errors import error_response
from ..api.http.request_log import ID_HEADER
from ..api.http.responses import json_response
from ..api.http.upload import receive_body
from ..api.metrics import MEDIA_TYPE
from ..config import ServerSettings
from ..errors import EngineError, OverloadedError, TailraceError
from .affinity import Affinity
from .replica import Piece

log = logging.getLogger(__name__)

_FORWARDED = ("type", "http_version", "method", "scheme", "headers", "client", "server")


class Gateway:
    def __init__(
        self,
        replicas: DeploymentHandle[Any],
        metrics: DeploymentHandle[Any],
        affinity: Affinity,
        settings: ServerSettings,
    ) -> None:
        self._replicas, self._metrics = replicas, metrics
        self._affinity, self._origins = affinity, settings.origins
        self._payload_limit = settings.payload_limit
        self._access = {loopback: Access(settings, loopback) for loopback in (False, True)}

    async def __call__(self, request: Request) -> Response:
        scope = {name: request.scope.get(name) for name in _FORWARDED}
        path = request.scope["path"].removeprefix(request.scope["root_path"]) or "/"
        scope |= {"path": path, "query_string": b""}
        if (request.method, path) == ("GET", "/metrics"):
            return Response(await self._metrics.page.remote(), media_type=MEDIA_TYPE)
        asked = dict(scope)
        set_dialect(asked, dialect_for(path))
        try:
            # Ray tells only the address that this request reached, not all that it listens on.
            address, _ = request.scope["server"]
            key_index = self._access[is_loopback(address)].check(asked)
            if (request.method, path) == ("GET", "/load"):
                return json_response({"server_load": await self._metrics.load.remote()})
            body, routing_key = await self._read(request, dialect_of(asked), key_index)
        except TailraceError as error:
            return _Refusal(error, asked, self._origins)
        scope[ROUTING_KEY] = routing_key
        session = request.headers.get("x-session-id") or routing_key
        call = self._replicas.options(stream=True, session_id=session).answer.remote(scope, body)
        return _Relay(call, asked, self._origins)

    async def _read(
        self, request: Request, dialect: Dialect, key_index: int | None
    ) -> tuple[bytes, str]:
        """The body and its routing key."""

        def route(body: bytes) -> tuple[bytes, str]:
            if not self._affinity.characters or request.headers.get("x-session-id"):
                return body, ""
            return body, self._affinity.key(body, dialect, key_index)

        return await receive_body(request, route, self._payload_limit)


class _Refusal(Response):
    """The gateway's own answer. A browser's preflight has no key, and is answered here too."""

    def __init__(self, error: TailraceError, asked: Scope, origins: list[str]) -> None:
        self._answer, self._asked = allow_origins(error_response(asked, error), origins), asked

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._answer(self._asked, receive, send)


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
            dialect = dialect_of(self._asked)
            ending = dialect.error_event(error) + dialect.stream_end
            await send({"type": "http.response.body", "body": ending})
        else:
            await _Refusal(error, self._asked, self._origins)(scope, receive, send)

    async def _forward(self, pieces: AsyncIterator[Piece], send: Send) -> None:
        async for start, data in pieces:
            if start:
                headers = [pair for pair in start["headers"] if pair[0] != ID_HEADER]
                await send({**start, "headers": headers})  # Ray's proxy adds the same id
                self._started = True
            if data:
                await send({"type": "http.response.body", "body": data, "more_body": True})
        await send({"type": "http.response.body", "body": b""})
