"""Ties a request's work to its connection."""

import asyncio
import dataclasses

from fastapi import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...config import ServerSettings
from ...generation.generation import Generation
from ...generation.options import Options
from ...generation.pooled_texts import PooledText
from ...generation.pooling import Pooling
from ...generation.prompts import Prompt
from ...generation.service import Service
from .request_limits import check_limits, check_pooling_limits
from .request_log import Record, record_of


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def settings_of(request: Request) -> ServerSettings:
    settings: ServerSettings = request.app.state.settings
    return settings


def start_generation(request: Request, prompts: list[Prompt], options: Options) -> Generation:
    """Start a generation that is cancelled when the request ends, however it ends."""
    service, record = service_of(request), record_of(request.scope)
    stats = service.engine.stats
    check_limits(settings_of(request), prompts, options, stats.open_requests)
    if record.key_index is not None:
        options = dataclasses.replace(options, cache_salt=_salt(record, options.cache_salt))
    record.work = generation = service.generate(prompts, options)
    stats.open_requests += 1
    return generation


def start_pooling(request: Request, texts: list[PooledText], count: int, salt: str) -> Pooling:
    """The same for texts, from which the request makes `count` results."""
    service, record = service_of(request), record_of(request.scope)
    stats = service.engine.stats
    check_pooling_limits(settings_of(request), texts, count, stats.open_requests)
    record.work = pooling = service.pool(texts, _salt(record, salt))
    stats.open_requests += 1
    return pooling


def _end_work(scope: Scope) -> None:
    if work := record_of(scope).work:
        stats = scope["app"].state.service.engine.stats
        work.cancel()
        stats.open_requests -= 1
        if work.finished_at and isinstance(work, Generation):
            stats.longest_output.observe(max(choice.produced for choice in work.choices))


def _salt(record: Record, given: str) -> str:
    """A cache hit would tell one key what another has asked."""
    return given if record.key_index is None else f"{record.key_index}:{given}"


class CancelOnDisconnect:
    """Once a body has been read, interrupts its handler as soon as the client goes away."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        interrupt = asyncio.timeout(None)
        watchers: list[asyncio.Task[None]] = []

        async def watch() -> None:
            await receive()  # after the body, the only message is the disconnect
            interrupt.reschedule(0)

        async def receive_then_watch() -> Message:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise ConnectionAbortedError
            if not message.get("more_body"):
                watchers.append(asyncio.create_task(watch()))
            return message

        try:
            async with interrupt:
                try:
                    await self._app(scope, receive_then_watch, send)
                finally:
                    _end_work(scope)
                    while watchers:
                        watchers.pop().cancel()
        except ConnectionAbortedError:
            pass
        except TimeoutError:
            if not interrupt.expired():
                raise
