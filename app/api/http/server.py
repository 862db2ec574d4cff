"""Runs the application and the engine together, until a signal or a failure ends both."""

import asyncio
import contextlib
import logging
import resource
import signal
import socket
from collections.abc import Iterator
from typing import TYPE_CHECKING

import uvicorn

from ...config import ServerSettings
from ...generation.service import Service
from ..application import calm_garbage_collector, create_app
from .access import is_loopback
from .connection import Connection

if TYPE_CHECKING:
    from .spans import Tracer

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 2  # for the last events to reach their readers
_UNREAD_SECONDS = 600  # then the kernel drops a client that takes none of its reply


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `serve` has its own handlers


async def serve(
    service: Service, settings: ServerSettings, listener: socket.socket, tracer: "Tracer | None"
) -> None:
    """SIGTERM drains, and Ctrl-C does not. Raises EngineError if the workers cannot come back."""
    config = uvicorn.Config(
        create_app(service, settings, tracer, is_loopback(listener.getsockname()[0])),
        http=Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        backlog=4096,
        timeout_keep_alive=75,  # longer than clients keep idle connections, so they close first
        timeout_graceful_shutdown=_FLUSH_SECONDS,
    )
    server, engine = _Server(config), asyncio.create_task(service.engine.run())

    terminated = asyncio.Event()

    async def drain_when_terminated() -> None:
        await terminated.wait()
        log.info("Finishing the open requests, for at most %g s.", settings.drain_timeout)
        deadline = loop.time() + settings.drain_timeout
        await service.engine.drain(settings.drain_timeout)
        config.timeout_graceful_shutdown = max(_FLUSH_SECONDS, int(deadline - loop.time()))
        engine.cancel()

    def stop_listening(*_: object) -> None:
        server.should_exit = True
        draining.cancel()

    draining = asyncio.create_task(drain_when_terminated())
    engine.add_done_callback(stop_listening)
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, terminated.set)
    loop.add_signal_handler(signal.SIGINT, engine.cancel)
    _allow_many_connections()
    calm_garbage_collector()
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_SECONDS * 1000)
    listener.listen(config.backlog)
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    log.info("Serving %s at http://%s:%d", service.name, host, listener.getsockname()[1])
    await server.serve([listener])
    engine.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await engine


def _allow_many_connections() -> None:
    """A shell's usual limit of 1,024 descriptors is below the default queue."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
