"""Turns errors into responses, in the dialect of the route."""

from collections.abc import Mapping

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import Scope

from ...errors import InternalError, RequestError, TailraceError, drop_frames, excerpt
from .dialect import dialect_of
from .responses import json_response

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def error_response(
    scope: Scope, error: TailraceError, headers: Mapping[str, str] | None = None
) -> Response:
    drop_frames(error)
    dialect, headers = dialect_of(scope), headers or _HEADERS.get(error.status)
    return json_response(dialect.error_body(error), dialect.status(error), headers)


def install_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(TailraceError)
    async def on_known(request: Request, error: TailraceError) -> Response:
        return error_response(request.scope, error)

    @app.exception_handler(HTTPException)
    async def on_routing(request: Request, error: HTTPException) -> Response:
        path, message = excerpt(request.scope["path"]), error.detail
        if error.status_code == 404:
            message = f"There is no route {path}; /openapi.json lists them."
        elif allowed := (error.headers or {}).get("Allow"):
            message = f"The route {path} takes {allowed}, not {request.method}."
        refusal = RequestError(message)
        refusal.status = error.status_code
        return error_response(request.scope, refusal, error.headers)

    @app.exception_handler(Exception)
    async def on_fault(request: Request, error: Exception) -> Response:
        return error_response(request.scope, InternalError())
