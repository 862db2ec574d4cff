"""The choices of /v1/chat/completions."""

from collections.abc import AsyncIterator
from dataclasses import KW_ONLY, dataclass

from msgspec.json import encode

from ...chat.events import Call, CallArguments, CallStart, Text, Thought
from ...chat.request import Chat, ReplyDelta
from ...generation.choice import Choice, Delta
from ...generation.generation import Generation
from ...text.pieces import Pieces
from ..http.body import Json
from .envelope import Envelope, StreamOptions
from .logprobs import prompt_logprobs, token_logprobs


@dataclass(frozen=True)
class MessageRenderer:
    """Renders what a choice has produced since the last call: a delta, or the whole message."""

    chat: Chat
    pieces: Pieces
    _: KW_ONLY
    stream: bool
    top_logprobs: int | None
    prompt_logprobs: int | None
    token_ids: bool
    tokens_as_ids: bool

    def __call__(self, choice: Choice) -> Json:
        return self.entry(self.chat.read(choice))

    def entry(self, reply: ReplyDelta) -> Json:
        choice, tokens, calls = reply.choice, reply.tokens, list[Json]()
        message: Json = {"role": "assistant", "content": ""} if tokens.first else {}
        for event in reply.events:
            if isinstance(event, Text):
                message["content"] = message.get("content", "") + event.text
            elif isinstance(event, Thought):
                message["reasoning"] = message.get("reasoning", "") + event.text
            elif not self.stream:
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
            "delta" if self.stream else "message": message,
            "logprobs": self.logprobs(tokens),
            "finish_reason": reply.finish_reason,
        }
        if self.token_ids:
            entry["token_ids"] = tokens.token_ids
            entry["prompt_token_ids"] = choice.prompt.token_ids if tokens.first else None
        return entry

    def logprobs(self, tokens: Delta) -> Json | None:
        if self.top_logprobs is None:
            return None
        entries = token_logprobs(tokens, self.pieces, self.top_logprobs, self.tokens_as_ids)
        return {"content": entries}


class ChatEnvelope(Envelope):
    """Sends nothing that ends a forced or strict call before that call has been checked."""

    def __init__(
        self, generation: Generation, kind: str, model: str, render: MessageRenderer
    ) -> None:
        super().__init__(generation, "chatcmpl", kind, model, render)
        self._chat, self._messages = render.chat, render

    async def _reply(self) -> Json:
        choices, render = await self._generation.results(), self._messages
        replies = await self._chat.read_whole(choices)
        body = self._head | {"choices": map(render.entry, replies), "usage": self._usage()}
        if render.token_ids:
            body["prompt_token_ids"] = self._chat.prompt.token_ids
        if (top := render.prompt_logprobs) is not None:
            body["prompt_logprobs"] = prompt_logprobs(choices[0], render.pieces, top)
        return body

    def stream(self, options: StreamOptions) -> AsyncIterator[bytes]:
        chunks = super().stream(options)
        return self._amended(chunks) if self._chat.checked or self._messages.token_ids else chunks

    async def _amended(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        ids = self._chat.prompt.token_ids if self._messages.token_ids else None
        async for data in chunks:
            await self._chat.check_calls()
            if ids:  # in the first chunk only
                data, ids = data.replace(b"{", b'{"prompt_token_ids":%b,' % encode(ids), 1), None
            yield data


def call_body(call: Call) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
