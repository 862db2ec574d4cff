"""The choices of /v1/chat/completions."""

import random
import string
from collections import defaultdict
from collections.abc import Callable

from ...chat.reply import CallPart, ReplyParser
from ...generation.choice import Choice
from ...protocol import Logprobs
from ...text.tokenizer import Tokenizer
from ..http.body import Json

_ids = random.SystemRandom()


class MessageRenderer:
    """Renders what a choice has produced since the last call: a delta, or the whole message."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        new_parser: Callable[[], ReplyParser],
        *,
        stream: bool,
        logprobs: bool,
        token_ids: bool,
        parallel_calls: bool,
    ) -> None:
        self._pieces = tokenizer.pieces
        self._parsers = defaultdict[Choice, ReplyParser](new_parser)
        self._stream, self._with_logprobs, self._return_ids = stream, logprobs, token_ids
        self._parallel_calls = parallel_calls

    def __call__(self, choice: Choice) -> Json:
        delta, parser = choice.take(), self._parsers[choice]
        reply = parser.feed(delta.text, last=delta.finish_reason is not None)
        message: Json = {"role": "assistant"} if delta.first else {}
        if reply.content or delta.first:
            message["content"] = reply.content or (None if parser.call_count else "")
        if reply.reasoning:
            message["reasoning"] = reply.reasoning
        if calls := [call for call in reply.calls if self._parallel_calls or not call.index]:
            message["tool_calls"] = list(map(self._call, calls))
        called = delta.finish_reason == "stop" and parser.call_count and not parser.cut_short
        entry: Json = {
            "index": choice.index,
            "delta" if self._stream else "message": message,
            "logprobs": None,
            "finish_reason": "tool_calls" if called else delta.finish_reason,
        }
        if self._with_logprobs:
            entry["logprobs"] = {"content": list(map(self._entry, delta.token_ids, delta.logprobs))}
        if self._return_ids:
            entry["token_ids"] = delta.token_ids
            entry["prompt_token_ids"] = choice.prompt.token_ids if delta.first else None
        return entry

    def _call(self, part: CallPart) -> Json:
        call: Json = {"index": part.index} if self._stream else {}
        if part.name is None:
            return call | {"function": {"arguments": part.arguments}}
        return call | {
            # Mistral's templates refuse any id but nine letters and digits.
            "id": "".join(_ids.choices(string.ascii_letters + string.digits, k=9)),
            "type": "function",
            "function": {"name": part.name, "arguments": part.arguments},
        }

    def _entry(self, token: int, logprobs: Logprobs) -> Json:
        top = list(map(self._token, logprobs.top_ids, logprobs.top_values))
        return self._token(token, logprobs.chosen) | {"top_logprobs": top}

    def _token(self, token: int, logprob: float) -> Json:
        pieces = self._pieces
        return {"token": pieces.label(token), "logprob": logprob, "bytes": list(pieces[token])}
