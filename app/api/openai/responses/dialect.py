"""OpenAI's errors again, but its Responses stream names each event and has no [DONE]."""

import re
from typing import Any

from ....errors import RequestError, TailraceError
from ...agents import named_event
from ...http.body import Json
from ..dialect import OpenAIDialect
from .store import routing_key_in


class ResponsesDialect(OpenAIDialect):
    stream_end = b""

    def failure(self, error: TailraceError) -> Json:
        """The `error` of a failed response, which must have a code."""
        failure: Json = self.error_body(error)["error"]
        usual = "invalid_prompt" if isinstance(error, RequestError) else "server_error"
        return failure | {"code": failure["code"] or usual}

    def error_fields(self, error: TailraceError) -> Json:
        """The reference has them at the top. OpenAI's client raises only if they are nested."""
        failure = self.failure(error)
        return {key: failure[key] for key in ("code", "message", "param")} | {"error": failure}

    def error_event(self, error: TailraceError) -> bytes:
        return named_event("error", **self.error_fields(error))

    def prompt_start(self, body: Json) -> Any:
        given = body.get("input")
        items = given if isinstance(given, list) else [{"content": given}]
        return super().prompt_start({"messages": [{"content": body.get("instructions")}, *items]})

    def earlier_routing_key(self, body: Json) -> str:
        previous = body.get("previous_response_id")
        key = routing_key_in(previous) if isinstance(previous, str) else ""
        return key if re.fullmatch("[0-9a-f]{16}", key) else ""

    def operation(self, path: str) -> str:
        return "chat"


RESPONSES = ResponsesDialect()
