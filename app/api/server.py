"""Runs the application and the engine together, until a signal or a failure ends both."""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
from collections.abc import Iterator

import uvicorn

from ..config import ServerSettings
from ..generation.service import Service
from .application import create_app

log = logging.getLogger(__name__)

_GRACE_SECONDS = 30


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `serve` has its own handlers


async def serve(service: Service, settings: ServerSettings, listener: socket.socket) -> None:
    """SIGTERM lets open requests finish; Ctrl-C does not. Raises EngineError if a worker fails."""
    config = uvicorn.Config(
        create_app(service, settings),
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        backlog=4096,
        timeout_keep_alive=75,  # longer than clients keep idle connections, so they close first
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    server, engine = _Server(config), asyncio.create_task(service.engine.run())

    def stop_listening(*_: object) -> None:
        server.should_exit = True

    engine.add_done_callback(stop_listening)
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, stop_listening)
    loop.add_signal_handler(signal.SIGINT, engine.cancel)
    gc.freeze()  # a full collection over start-up's objects would stall every stream
    listener.listen(config.backlog)
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    log.info("Serving %s at http://%s:%d", service.name, host, listener.getsockname()[1])
    await server.serve([listener])
    engine.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await engine
