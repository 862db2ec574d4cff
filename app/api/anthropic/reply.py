"""A reply as Anthropic's message, or as the events that build one."""

import secrets
from collections.abc import AsyncIterator

from ...chat.events import Call, CallArguments, CallStart, Event, Text, Thought
from ...chat.request import Chat, ReplyDelta
from ...generation.generation import Generation
from ..agents import arguments_object, named_event
from ..http.body import Json
from .blocks import signature


class Reply:
    def __init__(self, chat: Chat, generation: Generation, model: str, show_thoughts: bool) -> None:
        self._chat, self._generation = chat, generation
        self._model, self._show_thoughts = model, show_thoughts
        self._index, self._open = -1, ""  # the stream's current block, and its type
        self._hidden: list[str] = []

    async def whole(self) -> Json:
        [reply] = await self._chat.read_whole(await self._generation.results())
        content = [block for event in reply.events if (block := self._block(event))]
        return self._message(content or [_text("")]) | _ending(reply)

    async def stream(self) -> AsyncIterator[bytes]:
        async for [choice] in self._generation.updates():
            reply = self._chat.read(choice)
            # Not sooner, since it says how much of the prompt was in the cache.
            starts = reply.tokens.first
            data = named_event("message_start", message=self._message([])) if starts else b""
            await self._chat.check_calls()
            data += b"".join(map(self._events, reply.events))
            if reply.finish_reason:
                data += self._start(_text("")) if self._index < 0 else b""
                data += self._stop()
                data += named_event("message_delta", delta=_ending(reply), usage=self._usage())
                data += named_event("message_stop")
            if data:
                yield data

    def _message(self, content: list[Json]) -> Json:
        return {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _usage(self) -> Json:
        usage = self._generation.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.completion_tokens,
        }

    def _block(self, event: Event) -> Json | None:
        match event:
            case Text():
                return _text(event.text)
            case Thought():
                shown, hidden = (event.text, "") if self._show_thoughts else ("", event.text)
                return _thinking(shown, signature(hidden))
            case Call():
                return _tool_use(event, arguments_object(event.arguments))
        return None

    def _events(self, event: Event) -> bytes:
        match event:
            case Text():
                return self._start(_text("")) + self._delta("text_delta", text=event.text)
            case Thought():
                start, shown = self._start(_thinking("", "")), event.text
                if not self._show_thoughts:  # an empty delta still tells a client that it is alive
                    self._hidden.append(shown)
                    shown = ""
                return start + self._delta("thinking_delta", thinking=shown)
            case CallStart():
                return self._start(_tool_use(event, {}))
            case CallArguments():
                return self._delta("input_json_delta", partial_json=event.text)
            case Call():
                return self._stop()

    def _start(self, block: Json) -> bytes:
        """Nothing, if a block of its type is open."""
        if block["type"] == self._open:
            return b""
        stop = self._stop()
        self._index, self._open = self._index + 1, block["type"]
        return stop + named_event("content_block_start", index=self._index, content_block=block)

    def _delta(self, kind: str, **fields: str) -> bytes:
        return named_event("content_block_delta", index=self._index, delta={"type": kind} | fields)

    def _stop(self) -> bytes:
        kind, self._open, data = self._open, "", b""
        if kind == "thinking":
            data = self._delta("signature_delta", signature=signature("".join(self._hidden)))
            self._hidden.clear()
        return data + named_event("content_block_stop", index=self._index) if kind else b""


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _thinking(text: str, signed: str) -> Json:
    return {"type": "thinking", "thinking": text, "signature": signed}


def _tool_use(call: Call | CallStart, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _ending(reply: ReplyDelta) -> Json:
    stop = reply.choice.stop_reason
    if reply.finish_reason == "stop" and isinstance(stop, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": stop}
    reasons = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
    return {"stop_reason": reasons[reply.finish_reason or "stop"], "stop_sequence": None}
