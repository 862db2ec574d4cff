"""The choices of /v1/chat/completions."""

from collections.abc import AsyncIterator

from ...chat.events import Call, CallArguments, CallStart, Text, Thought
from ...chat.request import Chat, ReplyDelta
from ...generation.choice import Choice, Delta
from ...generation.generation import Generation
from ...protocol import Logprobs
from ...text.pieces import Pieces
from ...text.tokenizer import Tokenizer
from ..http.body import Json
from .envelope import Envelope, StreamOptions


class MessageRenderer:
    """Renders what a choice has produced since the last call: a delta, or the whole message."""

    def __init__(
        self, chat: Chat, tokenizer: Tokenizer, *, stream: bool, logprobs: bool, token_ids: bool
    ) -> None:
        self._chat, self._pieces = chat, tokenizer.pieces
        self._stream, self._with_logprobs, self._return_ids = stream, logprobs, token_ids

    def __call__(self, choice: Choice) -> Json:
        return self.entry(self._chat.read(choice))

    def entry(self, reply: ReplyDelta) -> Json:
        choice, tokens, calls = reply.choice, reply.tokens, list[Json]()
        message: Json = {"role": "assistant", "content": ""} if tokens.first else {}
        for event in reply.events:
            if isinstance(event, Text):
                message["content"] = message.get("content", "") + event.text
            elif isinstance(event, Thought):
                message["reasoning"] = message.get("reasoning", "") + event.text
            elif not self._stream:
                calls += [call_body(event)] if isinstance(event, Call) else []
            elif isinstance(event, CallStart):
                begun = Call(event.id, event.name, "", complete=False)
                calls.append({"index": event.index} | call_body(begun))
            elif isinstance(event, CallArguments):
                if not calls:
                    calls.append({"index": event.index, "function": {}})
                calls[-1]["function"]["arguments"] = event.text
        if calls:
            message["tool_calls"] = calls
            if tokens.first:
                message["content"] = message["content"] or None
        entry: Json = {
            "index": choice.index,
            "delta" if self._stream else "message": message,
            "logprobs": logprobs_body(tokens, self._pieces) if self._with_logprobs else None,
            "finish_reason": reply.finish_reason,
        }
        if self._return_ids:
            entry["token_ids"] = tokens.token_ids
            entry["prompt_token_ids"] = choice.prompt.token_ids if tokens.first else None
        return entry


class ChatEnvelope(Envelope):
    """Sends nothing that ends a forced or strict call before that call has been checked."""

    def __init__(
        self, chat: Chat, generation: Generation, kind: str, model: str, render: MessageRenderer
    ) -> None:
        super().__init__(generation, "chatcmpl", kind, model, render)
        self._chat, self._entry = chat, render.entry

    async def _reply(self) -> Json:
        replies = await self._chat.read_whole(await self._generation.results())
        return self._head | {"choices": map(self._entry, replies), "usage": self._usage()}

    def stream(self, options: StreamOptions) -> AsyncIterator[bytes]:
        chunks = super().stream(options)
        return self._checked(chunks) if self._chat.checked else chunks

    async def _checked(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        async for data in chunks:
            await self._chat.check_calls()
            yield data


def call_body(call: Call) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def logprobs_body(tokens: Delta, pieces: Pieces) -> Json:
    def described(token: int, logprob: float) -> Json:
        return {"token": pieces.label(token), "logprob": logprob, "bytes": list(pieces[token])}

    def entry(token: int, logprobs: Logprobs) -> Json:
        top = list(map(described, logprobs.top_ids, logprobs.top_values))
        return described(token, logprobs.chosen) | {"top_logprobs": top}

    return {"content": list(map(entry, tokens.token_ids, tokens.logprobs))}
