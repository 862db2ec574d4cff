"""Answers OpenAI-style requests without HTTP, for the Python class and the command line."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from typing import TypeVar

from ...chat.request import Chat
from ...errors import OverloadedError
from ...generation.choice import Choice
from ...generation.generation import Generation
from ...generation.options import Options
from ...generation.prompts import Prompt
from ...generation.service import Service
from ..http.body import Json
from .schemas import GenerationRequest

T = TypeVar("T")

_RETRY_SECONDS = 0.05


async def answer(service: Service, body: GenerationRequest) -> Json:
    generation = await _start(service, *await body.prepare(service))
    try:
        return await body.envelope(service, generation).whole()
    finally:
        generation.cancel()


async def finished(service: Service, prompts: list[Prompt], options: Options) -> list[Choice]:
    generation = await _start(service, prompts, options)
    try:
        return await generation.results()
    finally:
        generation.cancel()


async def stream_text(
    service: Service, prompts: list[Prompt], options: Options, chat: Chat | None = None
) -> AsyncGenerator[str]:
    """The pieces of a request's one choice, as written. `chat` checks its forced calls."""
    generation = await _start(service, prompts, options)
    try:
        async for (choice,) in generation.updates():
            delta = chat.read(choice).tokens if chat else choice.take()
            if chat:
                await chat.check_calls()
            if delta.text:
                yield delta.text
    finally:
        generation.cancel()


async def for_each(
    service: Service, items: Iterable[T], work: Callable[[T], Awaitable[None]]
) -> None:
    """Work on enough items at once to keep the batch full. The first failure ends the rest."""
    remaining, settings = iter(items), service.settings

    async def take_turns() -> None:
        for item in remaining:
            await work(item)

    spare = min(settings.max_num_seqs, settings.max_waiting_requests)
    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(settings.max_num_seqs + spare):
                group.create_task(take_turns())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


async def _start(service: Service, prompts: list[Prompt], options: Options) -> Generation:
    return await when_there_is_room(lambda: service.generate(prompts, options))


async def when_there_is_room(start: Callable[[], T]) -> T:
    """A full queue is no error here: the caller filled it, and would only try again."""
    while True:
        try:
            return start()
        except OverloadedError:
            await asyncio.sleep(_RETRY_SECONDS)
