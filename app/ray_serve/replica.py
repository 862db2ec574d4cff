"""One replica: the engine, workers and routes of `tailrace serve`, without its HTTP server."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.types import Message, Scope

from .. import logs
from ..api.application import calm_garbage_collector, create_app
from ..api.http.tracing import open_tracing
from ..chat.model import chat_model
from ..config import EngineSettings, ServerSettings
from ..errors import EngineError
from ..generation.launch import Launch
from .metrics import SECONDS_BETWEEN_REPORTS
from .responses import SharedStore

# The status and headers, if they are new, and the bytes since the last piece.
Piece = tuple[Message | None, bytes]


class Replica:
    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self,
        model: str,
        engine: EngineSettings,
        server: ServerSettings,
        metrics: DeploymentHandle[Any],
        responses: DeploymentHandle[Any],
    ) -> None:
        logs.configure(server.log_format)
        if engine.executor == "local":
            _divide_cpus(engine.tensor_parallel_size)
        self._cleanup = contextlib.ExitStack()
        with contextlib.ExitStack() as stack:
            launch = stack.enter_context(Launch(model, engine))
            chat_model(launch.tokenizer, engine)
            tracer = stack.enter_context(open_tracing())
            service = await launch.ready()
            # Only the gateway knows whether it is on loopback.
            self._app = create_app(service, server, tracer, False, SharedStore(responses))
            self._engine = asyncio.create_task(service.engine.run())
            stack.callback(self._engine.cancel)
            stack.callback(asyncio.create_task(self._report(metrics)).cancel)
            self._cleanup = stack.pop_all()
        calm_garbage_collector()

    async def __del__(self) -> None:
        """Serve calls this on the replica's event loop, once the open requests have drained."""
        self._cleanup.close()

    async def check_health(self) -> None:
        """The engine replaces its own workers. Serve replaces the replica if that has failed."""
        if self._engine.done():
            raise EngineError(str(self._engine.exception()))

    async def answer(self, scope: Scope, body: bytes) -> AsyncIterator[Piece]:
        """An item costs Ray far more than a token costs us, so each holds all that has gathered."""
        incoming, outgoing = asyncio.Queue[Message](), asyncio.Queue[Message]()
        incoming.put_nowait({"type": "http.request", "body": body})
        handler = asyncio.ensure_future(self._app(scope, incoming.get, outgoing.put))
        handler.add_done_callback(lambda _: outgoing.put_nowait({"type": "end"}))
        try:
            while True:
                messages = [await outgoing.get()]
                messages += [outgoing.get_nowait() for _ in range(outgoing.qsize())]
                start = messages[0] if "status" in messages[0] else None
                yield start, b"".join(message.get("body", b"") for message in messages)
                if messages[-1]["type"] == "end":
                    await handler
                    return
        finally:
            handler.cancel()

    async def _report(self, metrics: DeploymentHandle[Any]) -> None:
        name = serve.get_replica_context().replica_id.unique_id
        scope = {"type": "http", "method": "GET", "path": "/metrics", "query_string": b""}
        while True:
            page = b"".join([data async for _, data in self.answer({**scope, "headers": []}, b"")])
            with contextlib.suppress(RayError, RayServeException):  # Serve is replacing it
                await metrics.report.remote(name, page)
            await asyncio.sleep(SECONDS_BETWEEN_REPORTS)


def _divide_cpus(ranks: int) -> None:
    """Ray sets OMP_NUM_THREADS to all of the replica's CPUs, and each rank would take that many."""
    cpus = int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1))
    if os.environ.get("OMP_NUM_THREADS") == str(cpus):
        os.environ["OMP_NUM_THREADS"] = str(max((cpus - 1) // ranks, 1))
