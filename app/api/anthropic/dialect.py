"""Anthropic's errors."""

from typing import Any

from ...errors import TailraceError
from ..agents import named_event
from ..http.body import Json
from ..http.dialect import Dialect
from ..openai.dialect import OPENAI
from .blocks import without_billing_header

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}


class AnthropicDialect(Dialect):
    key_header = "x-api-key: KEY"

    def error_body(self, error: TailraceError) -> Json:
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(error)}}

    def error_event(self, error: TailraceError) -> bytes:
        return named_event("error", error=self.error_body(error)["error"])

    def prompt_start(self, body: Json) -> Any:
        system, messages = body.get("system"), body.get("messages")
        blocks = system if isinstance(system, list) else [system]
        texts = (block.get("text") if isinstance(block, dict) else block for block in blocks)
        kept = (without_billing_header(text) for text in texts if isinstance(text, str))
        opening = [{"content": text} for text in kept if text]
        opening += messages if isinstance(messages, list) else []
        return OPENAI.prompt_start({"messages": opening})

    def operation(self, path: str) -> str:
        return "chat"


ANTHROPIC = AnthropicDialect()
