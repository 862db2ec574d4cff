"""Runs the engine on a thread of its own, for callers that cannot await."""

import asyncio
import contextlib
import os
import threading
from collections.abc import AsyncIterable, Coroutine, Iterator
from concurrent.futures import CancelledError, Future
from queue import SimpleQueue
from typing import Any, TypeVar

import uvloop

from ..config import EngineSettings
from ..errors import EngineError
from .launch import Launch
from .service import Service

T = TypeVar("T")

_CLOSED = "This LLM has been closed."
_FORKED = (
    "An LLM cannot be used in a forked child, which lacks its engine's thread; "
    "make the LLM in the process that uses it, or share it between threads."
)


class Background:
    """The thread has its own event loop, so the caller may be inside another, as in a notebook."""

    def __init__(self, model: str, settings: EngineSettings) -> None:
        self._pid = os.getpid()
        self._closed, self._lock = False, threading.Lock()
        self._closing, ready = Future[None](), Future[Service]()
        with contextlib.ExitStack() as stack:
            # The download happens on the caller's thread, where Ctrl-C can interrupt it.
            launch = stack.enter_context(Launch(model, settings))
            self._loop = uvloop.new_event_loop()
            arguments = launch, stack.pop_all(), ready
            self._thread = threading.Thread(target=self._run, args=arguments, daemon=True)
            self._thread.start()
        try:
            self.service = ready.result()
        except BaseException:
            self.close()
            raise

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        return self.wait(self.submit(work))

    def iterate(self, pieces: AsyncIterable[str]) -> Iterator[str]:
        """Leaving early cancels the work."""
        queue = SimpleQueue[str | None]()

        async def forward() -> None:
            async for piece in pieces:
                queue.put(piece)

        forwarding = self.submit(forward())
        forwarding.add_done_callback(lambda _: queue.put(None))
        try:
            for piece in iter(queue.get, None):
                yield piece
                if self._is_forked:
                    raise EngineError(_FORKED)
            self.wait(forwarding)
        finally:
            if not self._is_forked:
                forwarding.cancel()

    def wait(self, future: Future[T]) -> T:
        """If the wait is interrupted, the work is cancelled."""
        try:
            return future.result()
        except (CancelledError, EngineError):
            if self._closed:  # which of the two ends an open request is a matter of timing
                raise EngineError(_CLOSED) from None
            raise
        finally:
            future.cancel()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if self._is_forked:  # before the lock, which another thread may have held at the fork
            work.close()
            raise EngineError(_FORKED)
        with self._lock:
            if self._closed:
                work.close()
                raise EngineError(_CLOSED)
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def close(self) -> None:
        if self._is_forked:  # the workers are the parent's
            return
        with self._lock:
            if not self._closed:
                self._closed = True
                self._closing.set_result(None)
        if threading.current_thread() is not self._thread:  # the garbage collector may be there
            self._thread.join()

    @property
    def _is_forked(self) -> bool:
        return os.getpid() != self._pid

    def _run(self, launch: Launch, cleanup: contextlib.ExitStack, ready: Future[Service]) -> None:
        async def serve() -> None:
            try:
                service = await launch.ready()
            except Exception as error:
                ready.set_exception(error)
                return
            ready.set_result(service)
            with contextlib.suppress(EngineError):  # every request, now and later, reports it
                await service.engine.run()

        async def serve_until_closed() -> None:
            with cleanup:
                serving = asyncio.create_task(serve())
                await asyncio.wrap_future(self._closing)
                serving.cancel()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(serve_until_closed())
