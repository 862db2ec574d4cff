"""The outer object of OpenAI-style replies and chunks."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable

from fastapi import Response

from ...generation.choice import Choice
from ...generation.generation import Generation
from ..http.body import Json, Schema
from ..http.large_json import encode_on_thread, large_json_response, listed
from ..http.request_log import new_id
from ..http.responses import EventStream, event, json_response

_INLINE_ENTRIES = 2**13  # a reply with more tokens and alternatives is rendered on a thread


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Envelope:
    def __init__(
        self,
        generation: Generation,
        id_prefix: str,
        kind: str,
        model: str,
        render: Callable[[Choice], Json],
    ) -> None:
        """`render` takes a choice's new output, and gives its entry in `choices`."""
        self._generation, self._render = generation, render
        self._head: Json = {
            "id": f"{id_prefix}-{new_id(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }

    async def respond(self, stream: StreamOptions | None) -> Response:
        if stream:
            return EventStream(self._generation, self.stream(stream))
        reply = await self._reply()
        if self._generation.backlog + self._prompt_tokens > _INLINE_ENTRIES:
            return await large_json_response(reply)
        return json_response(self._rendered(reply))

    async def whole(self) -> Json:
        reply = await self._reply()
        if self._generation.backlog + self._prompt_tokens > _INLINE_ENTRIES:
            return await asyncio.to_thread(self._rendered, reply)
        return self._rendered(reply)

    @property
    def _prompt_tokens(self) -> int:
        """Each choice may repeat its prompt."""
        return sum(len(choice.prompt.token_ids) for choice in self._generation.choices)

    async def _reply(self) -> Json:
        choices = map(self._render, await self._generation.results())
        return self._head | {"choices": choices, "usage": self._usage()}

    async def stream(self, options: StreamOptions) -> AsyncIterator[bytes]:
        generation = self._generation
        chunk: Json = self._head | {"choices": []}
        if options.include_usage:
            chunk["usage"] = None
        scored = generation.options.logprobs is not None
        bulky = scored or self._prompt_tokens > _INLINE_ENTRIES
        async for changed in generation.updates(singly=bulky):
            if options.continuous_usage_stats:
                chunk["usage"] = self._usage()
            if scored and changed[0].unread_logprobs > _INLINE_ENTRIES:
                changed[0].set_aside()
                chunk["choices"] = map(self._render, changed)
                yield b"data: %b\n\n" % await encode_on_thread(chunk)
                continue
            data = b""
            for choice in changed:
                entry = self._render(choice)
                chunk["choices"] = (listed(entry) if scored else entry,)
                data += event(chunk)
            yield data
        if options.include_usage:
            yield event(self._head | {"choices": [], "usage": self._usage()})

    def _rendered(self, reply: Json) -> Json:
        if self._generation.options.logprobs is None:  # only logprobs nest lazy lists
            return reply | {"choices": list(reply["choices"])}
        return dict(listed(reply))

    def _usage(self) -> Json:
        usage = self._generation.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
