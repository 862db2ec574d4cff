"""The outer object of OpenAI-style replies and chunks."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable

from ...generation.choice import Choice
from ...generation.generation import Generation
from ..http.body import Json, Schema
from ..http.responses import event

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
        """`render` takes a choice's news, and gives its entry in `choices`."""
        self._generation, self._render = generation, render
        self._head = {
            "id": f"{id_prefix}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }

    async def whole(self) -> Json:
        results = await self._generation.results()
        entries, echoes = map(self._render, results), sum(c.seq.prompt_len for c in results)
        large = self._generation.backlog + echoes > _INLINE_ENTRIES
        choices = await asyncio.to_thread(lambda: list(entries)) if large else list(entries)
        return self._head | {"choices": choices, "usage": self._usage()}

    async def stream(self, options: StreamOptions) -> AsyncIterator[bytes]:
        chunk: Json = self._head | {"choices": []}
        if options.include_usage:
            chunk["usage"] = None
        async for changed in self._generation.updates():
            if options.continuous_usage_stats:
                chunk["usage"] = self._usage()
            data = b""
            for choice in changed:
                chunk["choices"] = (self._render(choice),)
                data += event(chunk)
            yield data
        if options.include_usage:
            yield event(self._head | {"choices": [], "usage": self._usage()})

    def _usage(self) -> Json:
        usage = self._generation.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
