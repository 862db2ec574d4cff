"""Errors in OpenAI's shape."""

from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from ..errors import OverloadedError, RequestError, TailraceError
from .responses import json_response

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}


def status_of(error: TailraceError) -> int:
    if isinstance(error, RequestError):
        return error.status
    return 429 if isinstance(error, OverloadedError) else 503


def error_body(error: TailraceError) -> dict[str, Any]:
    param, code = (error.param, error.code) if isinstance(error, RequestError) else (None, None)
    return _body(status_of(error), str(error), param, code)


def error_response(error: TailraceError) -> Response:
    headers = {"Retry-After": "1"} if isinstance(error, OverloadedError) else None
    return json_response(error_body(error), status_of(error), headers)


def _body(status: int, message: str, param: str | None, code: str | None) -> dict[str, Any]:
    kind = _TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def install_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(TailraceError)
    async def on_known(_: Request, error: TailraceError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def on_routing(_: Request, error: HTTPException) -> Response:
        body = _body(error.status_code, error.detail, None, None)
        return json_response(body, error.status_code, error.headers)

    @app.exception_handler(Exception)
    async def on_fault(_: Request, error: Exception) -> Response:
        return json_response(_body(500, "Internal error; see the server's log.", None, None), 500)
