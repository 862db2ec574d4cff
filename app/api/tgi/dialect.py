"""TGI's errors and statuses."""

from typing import Any

from ...errors import TailraceError
from ..http.body import Json
from ..http.dialect import Dialect
from ..http.responses import event

_STATUSES = {400: 422, 503: 424}
_ERROR_TYPES = {
    401: "unauthorized",
    403: "unauthorized",
    429: "overloaded",
    500: "generation",
    503: "generation",
}


class TgiDialect(Dialect):
    def status(self, error: TailraceError) -> int:
        return _STATUSES.get(error.status, error.status)

    def error_body(self, error: TailraceError) -> Json:
        return {"error": str(error), "error_type": _ERROR_TYPES.get(error.status, "validation")}

    def error_event(self, error: TailraceError) -> bytes:
        return event(self.error_body(error))

    def prompt_start(self, body: Json) -> Any:
        return body.get("inputs")

    def model_and_salt(self, body: Json) -> tuple[Any, Any]:
        given = body.get("parameters")
        given = given if isinstance(given, dict) else {}
        return given.get("adapter_id"), body.get("cache_salt") or given.get("cache_salt")


TGI = TgiDialect()
