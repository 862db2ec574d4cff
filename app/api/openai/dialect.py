"""OpenAI's errors and stream ending. Routes that belong to no API use them too."""

from typing import Any

from ...errors import RequestError, TailraceError
from ..http.body import Json
from ..http.dialect import Dialect
from ..http.responses import event

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}


class OpenAIDialect(Dialect):
    stream_end = b"data: [DONE]\n\n"

    def error_body(self, error: TailraceError) -> Json:
        param, code = (error.param, error.code) if isinstance(error, RequestError) else (None, None)
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"error": {"message": str(error), "type": kind, "param": param, "code": code}}

    def error_event(self, error: TailraceError) -> bytes:
        return event(self.error_body(error))

    def prompt_start(self, body: Json) -> Any:
        prompt = body.get("prompt") or _opening(body.get("messages"))
        is_batch = isinstance(prompt, list) and not isinstance(prompt[0], int)
        return prompt[0] if is_batch else prompt

    def operation(self, path: str) -> str:
        return "chat" if "/chat/" in path else "text_completion"


def _opening(messages: Any) -> str:
    """Up to the user's first message, which every later turn of the conversation repeats."""
    texts = []
    for message in messages if isinstance(messages, list) else ():
        if isinstance(message, dict):
            content = message.get("content")
            for part in content if isinstance(content, list) else [content]:
                texts.append(part.get("text") if isinstance(part, dict) else part)
            if message.get("role") == "user":
                break
    return "\n".join(text for text in texts if isinstance(text, str))


OPENAI = OpenAIDialect()
