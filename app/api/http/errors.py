"""Errors in OpenAI's shape, or in TGI's on its routes."""

from collections.abc import Mapping

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import Scope

from ...errors import OverloadedError, RequestError, TailraceError, excerpt
from .body import Json
from .responses import DONE, event, json_response

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}

_TGI_PATHS = frozenset({"/", "/generate", "/generate_stream", "/info"})
_TGI_MARK = "tailrace.tgi"
_TGI_STATUSES = {400: 422, 503: 424}
_TGI_TYPES = {401: "unauthorized", 429: "overloaded", 500: "generation", 503: "generation"}


def use_tgi_errors(scope: Scope) -> None:
    """For a route that both families have, once the body has shown which was meant."""
    scope[_TGI_MARK] = True


def error_body(error: TailraceError) -> Json:
    param, code = (error.param, error.code) if isinstance(error, RequestError) else (None, None)
    return _body(_status_of(error), str(error), param, code)


def tgi_error_body(error: TailraceError) -> Json:
    return _tgi_body(_status_of(error), str(error))


def error_response(scope: Scope, error: TailraceError) -> Response:
    status = _status_of(error)
    return _response(scope, status, error_body(error), _HEADERS.get(status))


def last_events(scope: Scope, error: TailraceError) -> bytes:
    """How a stream on this route ends when it fails."""
    if scope["path"] in _TGI_PATHS:
        return event(tgi_error_body(error))
    return event(error_body(error)) + DONE


def _status_of(error: TailraceError) -> int:
    if isinstance(error, RequestError):
        return error.status
    return 429 if isinstance(error, OverloadedError) else 503


def _body(status: int, message: str, param: str | None = None, code: str | None = None) -> Json:
    kind = _TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def _tgi_body(status: int, message: str) -> Json:
    return {"error": message, "error_type": _TGI_TYPES.get(status, "validation")}


def _response(scope: Scope, status: int, body: Json, headers: Mapping[str, str] | None) -> Response:
    if scope["path"] in _TGI_PATHS or _TGI_MARK in scope:
        body, status = (
            _tgi_body(status, body["error"]["message"]),
            _TGI_STATUSES.get(status, status),
        )
    return json_response(body, status, headers)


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
        body = _body(error.status_code, message)
        return _response(request.scope, error.status_code, body, error.headers)

    @app.exception_handler(Exception)
    async def on_fault(request: Request, error: Exception) -> Response:
        body = _body(500, "Internal error; see the server's log.")
        return _response(request.scope, 500, body, None)
