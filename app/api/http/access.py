"""Asks for the API key on every route that is not listed as open."""

import hashlib
import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ...errors import AuthenticationError
from .. import playground
from .errors import error_response

_OPEN_TO_READ = frozenset({"/health", "/live", "/metrics", *playground.FILES})


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._digest = app, _digest(key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or self._admits(scope):
            await self._app(scope, receive, send)
        else:
            error = AuthenticationError(
                "The API key is missing or wrong; send it as Authorization: Bearer KEY.",
                code="invalid_api_key",
            )
            await error_response(scope, error)(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        method, headers = scope.get("method"), Headers(scope=scope)
        if method in ("GET", "HEAD") and scope["path"] in _OPEN_TO_READ:
            return True
        if method == "OPTIONS" and "access-control-request-method" in headers:
            return True
        scheme, _, key = headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(_digest(key.strip()), self._digest)
        return matches and scheme.lower() == "bearer"


def _digest(key: str) -> bytes:
    """Digests have one length, so comparing them does not even give away the key's."""
    return hashlib.sha256(key.encode()).digest()
