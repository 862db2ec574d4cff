"""What differs between the APIs outside their routes. `application.APIS` pairs the two."""

from abc import ABC, abstractmethod
from typing import Any

from starlette.types import Scope

from ...errors import TailraceError
from .body import Json

_DIALECT = "tailrace.dialect"
ROUTING_KEY = "tailrace.routing_key"  # in the scope, if Ray's gateway has made one


class Dialect(ABC):
    key_header = "Authorization: Bearer KEY"  # as a refusal names it
    stream_end = b""  # follows a stream's last event, even if that is an error

    def status(self, error: TailraceError) -> int:
        return error.status

    @abstractmethod
    def error_body(self, error: TailraceError) -> Json: ...

    @abstractmethod
    def error_event(self, error: TailraceError) -> bytes:
        """For a failure after a stream has begun."""

    @abstractmethod
    def prompt_start(self, body: Json) -> Any:
        """Text or token ids that requests with a common prefix share, for Ray's router.

        The body has not been validated, and may hold anything.
        """

    def model_and_salt(self, body: Json) -> tuple[Any, Any]:
        """What else keeps requests from sharing a prefix."""
        return body.get("model"), body.get("cache_salt")

    def earlier_routing_key(self, body: Json) -> str:
        """That of an earlier request, if this one names it instead of repeating its prompt."""
        return ""

    def operation(self, path: str) -> str:
        """What OpenTelemetry calls a generation on this route."""
        return "text_completion"


def dialect_of(scope: Scope) -> Dialect:
    dialect: Dialect = scope[_DIALECT]
    return dialect


def set_dialect(scope: Scope, dialect: Dialect) -> None:
    """The path decides. A route that two APIs share calls this again, once it has the body."""
    scope[_DIALECT] = dialect
