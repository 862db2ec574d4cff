"""Runs token ids through an Offline engine. Ranks import this, so it imports little."""

import asyncio

import torch

from tailrace.generation.pooled_texts import PooledText
from tailrace.generation.pooling import Pooling


@torch.inference_mode()
def serve(offline, work):
    """Run the engine until `work()` is done."""

    async def serving():
        offline._workers.results, offline.engine.failure = asyncio.Queue(), None
        running = asyncio.create_task(offline.engine.run())
        try:
            return await work()
        finally:
            if running.done():
                running.result()

    return asyncio.run(serving())


def pooled_ids(ids, offline):
    texts, whole = list(map(PooledText, ids)), not offline.ready.reuses_prefixes
    return serve(offline, lambda: Pooling(offline.engine, texts, whole, "").vectors())
