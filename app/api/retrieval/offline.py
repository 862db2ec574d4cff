"""Answers requests for vectors and scores without HTTP, and so without its limits on their size."""

import asyncio
from collections.abc import Callable

from ...generation.pooling import Vectors
from ...generation.service import Service
from ..http.body import Json
from ..http.large_json import listed
from ..openai.offline import when_there_is_room
from .schemas import PoolingRequest

_PROGRESS_SECONDS = 0.2


async def answer(service: Service, body: PoolingRequest) -> Json:
    return dict(listed(body.reply(service, *await pooled(service, body))))


async def pooled(
    service: Service, body: PoolingRequest, on_progress: Callable[[int, int], None] | None = None
) -> tuple[Vectors, int]:
    """A row for each text that the model read, and how many tokens they had."""
    texts = [text async for text in body.texts(service)]
    pooling = await when_there_is_room(lambda: service.pool(texts, body.cache_salt))
    vectors = asyncio.ensure_future(pooling.vectors())
    try:
        while on_progress and not vectors.done():
            await asyncio.wait([vectors], timeout=_PROGRESS_SECONDS)
            on_progress(pooling.done, len(texts))
        return await vectors, pooling.usage.prompt_tokens
    finally:
        vectors.cancel()
        pooling.cancel()
