"""Who may call: the API keys, and the rules that keep other sites' pages out."""

import functools
import hashlib
import ipaddress
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

from starlette.types import ASGIApp, Receive, Scope, Send

from ...config import ServerSettings
from ...errors import AuthenticationError, ForbiddenError, RequestError, excerpt
from .. import playground
from .dialect import dialect_of
from .errors import error_response
from .request_log import PROBES, record_of

# No other site can make one of these names its own.
_LOCAL_HOSTS = ("localhost", "*.localhost", "host.docker.internal")


class Access:
    def __init__(self, settings: ServerSettings, loopback: bool) -> None:
        """`loopback` says that only this machine can reach the listener."""
        # Looking up a digest takes a time that tells nothing about the key.
        self._keys = {_digest(key.encode()): i for i, key in enumerate(settings.api_key or ())}
        self._origins = settings.origins
        # A site can point its own name at this machine (DNS rebinding), but it has no key.
        checks_host = settings.hosts or (loopback and not self._keys)
        self._hosts = (*_LOCAL_HOSTS, *settings.hosts) if checks_host else ("*",)

    def check(self, scope: Scope) -> int | None:
        """Raise, or return the index of the request's key if it needs one."""
        path, reads = scope["path"], scope["method"] in ("GET", "HEAD")
        if path in PROBES:
            return None
        headers = dict(scope["headers"])
        if (host := headers.get(b"host")) and not _is_allowed(host, self._hosts):
            raise ForbiddenError(
                f"This server does not answer to the host {excerpt(_split(host)[0])}; "
                "to allow it, start the server with that name in --allowed-hosts.",
                code="host_not_allowed",
            )
        if reads and path in playground.FILES:  # so that the page can show why its calls fail
            return None
        if (origin := headers.get(b"origin")) and not self._takes_origin(origin, headers):
            raise ForbiddenError(
                f"Pages from {excerpt(origin.decode('latin-1'))} may not call this server; "
                "to allow them, start the server with that origin in --cors-origin.",
                code="origin_not_allowed",
            )
        if not self._keys:
            return None
        for key in _keys_in(headers):
            if (index := self._keys.get(_digest(key))) is not None:
                return index
        raise AuthenticationError(
            f"The API key is missing or wrong; send it as {dialect_of(scope).key_header}.",
            code="invalid_api_key",
        )

    def _takes_origin(self, origin: bytes, headers: Mapping[bytes, bytes]) -> bool:
        if "*" in self._origins or origin.decode("latin-1").lower() in self._origins:
            return True
        # The browser's own verdict, which no page can set and no proxy rewrites. It comes only
        # over HTTPS and to localhost.
        if site := headers.get(b"sec-fetch-site"):
            return site == b"same-origin"
        # A proxy may have ended TLS, dropped the port, or moved the host to another header.
        name, port = _split(origin.partition(b"://")[2])
        port = port or ("443" if origin.startswith(b"https:") else "80")
        forwarded = headers.get(b"x-forwarded-host", b"").partition(b",")[0]
        return any(
            host and _split(host) in ((name, port), (name, "")) and _is_allowed(host, self._hosts)
            for host in (headers.get(b"host"), forwarded)
        )


class RequireAccess:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        try:
            record_of(scope).key_index = self._access.check(scope)
        except RequestError as error:
            answer = error_response(scope, error)
        await answer(scope, receive, send)


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


@functools.lru_cache(maxsize=32)
def _is_allowed(host: bytes, patterns: tuple[str, ...]) -> bool:
    name, _ = _split(host)
    try:
        ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return any(fnmatchcase(name.removesuffix("."), pattern) for pattern in patterns)
    return True


def _split(host: bytes) -> tuple[str, str]:
    """The name, and the port if there is one."""
    text = host.decode("latin-1").lower()
    name, colon, port = text.rpartition(":")
    return (name, port) if colon and port.isdigit() else (text, "")


def _keys_in(headers: Mapping[bytes, bytes]) -> Iterator[bytes]:
    """On any route: Anthropic's clients also ask for /v1/models, and may send both headers."""
    scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() == b"bearer":
        yield key.strip()
    yield headers.get(b"x-api-key", b"").strip()


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
