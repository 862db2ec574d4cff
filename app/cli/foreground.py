"""Loads a model for as long as one command needs it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

import uvloop

from ..chat.model import chat_model
from ..config import EngineSettings
from ..errors import EngineError
from ..generation.launch import Launch
from ..generation.service import Service


def run_with_model(
    model: str, settings: EngineSettings, work: Callable[[Service], Awaitable[None]]
) -> None:
    async def run() -> None:
        with Launch(model, settings) as launch:
            chat_model(launch.tokenizer, settings)
            service = await launch.ready()
            engine = asyncio.create_task(service.engine.run())
            try:
                await work(service)
            finally:
                engine.cancel()
                with contextlib.suppress(asyncio.CancelledError, EngineError):  # `work` was told
                    await engine

    uvloop.run(run())
