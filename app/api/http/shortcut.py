"""Takes the busiest routes past FastAPI's routing, which adds 0.1 ms to each request."""

from fastapi import Request
from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from ...errors import TailraceError
from .errors import error_response


class Shortcut:
    """For POST routes with a fixed path, which take the request and return a response."""

    def __init__(self, app: ASGIApp, routes: list[APIRoute]) -> None:
        self._app = app
        self._endpoints = {
            r.path: r.endpoint for r in routes if r.methods == {"POST"} and not r.param_convertors
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope.get("method") == "POST" and (endpoint := self._endpoints.get(scope["path"])):
            try:
                answer = await endpoint(Request(scope, receive))
            except TailraceError as error:
                answer = error_response(scope, error)
        await answer(scope, receive, send)
