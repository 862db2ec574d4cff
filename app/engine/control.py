"""Stops the engine between steps, so that the workers or the cache can be changed."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Literal, TypeVar

from ..errors import ConflictError, EngineError, RequestError
from ..protocol import Command, Update
from .supervisor import Supervisor, WorkerLostError

if TYPE_CHECKING:
    from .engine import Engine

log = logging.getLogger(__name__)

T = TypeVar("T")
# What becomes of open requests: they run to their end, fail, or stand still.
PauseMode = Literal["wait", "abort", "keep"]

_POLL_SECONDS = 0.002  # polling costs the step loop nothing, and an event would


class NeedsRestartError(RequestError):
    """The weights fit, but these workers cannot take them."""


class Control:
    """An operation is given to `exclusively`, and is built from the other methods."""

    def __init__(self, engine: "Engine", workers: Supervisor) -> None:
        self._engine, self._workers = engine, workers
        self._lock = asyncio.Lock()
        self._operations: set[asyncio.Task[object]] = set()  # the loop holds tasks weakly
        self._closed: str | None = None  # why the engine has ended
        self.paused = False
        self.asleep: set[str] = set()  # of SLEEPING_PARTS
        self.dropped = False  # the weights, by a sleep of level 2
        self.lost: str | None = None  # why the workers' weights are not the right ones
        self.no_workers = False  # they were lost, and new ones wait to be woken or for weights

    @property
    def standing(self) -> dict[str, Command]:
        """The commands that new workers run, in order, before any step."""
        return self._workers.standing

    async def exclusively(self, operation: Callable[[], Awaitable[T]]) -> T:
        """Runs after earlier operations, and to its end even if the caller leaves."""

        async def run() -> T:
            async with self._lock:
                return await operation()

        if self._closed:
            raise EngineError(self._closed)
        self._operations.add(task := asyncio.create_task(run()))
        task.add_done_callback(self._operations.discard)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            if task.cancelled():  # and not the caller
                raise EngineError(self._closed) from None
            raise

    def close(self, reason: str) -> None:
        """End the operations, since nobody reads the workers' answers any more."""
        self._closed = reason
        for task in self._operations:
            task.cancel()

    @asynccontextmanager
    async def drained(self) -> AsyncIterator[None]:
        """Open requests end first, unless a pause keeps them, and new ones wait."""
        engine = self._engine
        engine.holding = True
        try:
            await self.drain()
            yield
        finally:
            if not self.paused:
                engine.release()

    async def command(self, command: Command, patience: float = 0) -> None:
        """Run it on every rank, between two steps. A refusal is a RequestError."""
        async with self._between_steps():
            await self.settle()
            has_no_model = self.asleep or self.dropped
            if self.no_workers or (has_no_model and not isinstance(command, Update)):
                raise ConflictError(self._engine.refusal or "The workers are restarting.")
            try:
                done = await self._workers.command(command, patience)
            except WorkerLostError as loss:
                raise EngineError(f"{loss} The operation did not take effect.") from None
        if done.refusal:
            raise (NeedsRestartError if done.needs_restart else RequestError)(done.refusal)

    async def forget_prefixes(self) -> None:
        """Open requests compute their cache again."""
        async with self._between_steps():
            self._engine.scheduler.start_over()

    async def pause(self, mode: PauseMode) -> None:
        engine = self._engine
        engine.holding = True
        if mode == "abort":
            engine.fail_open("The server was paused with mode=abort.", held_too=False)
        elif mode == "wait":
            self.paused = False  # an earlier pause may have kept some
            self.thaw()
            await self.drain()
        self.paused = engine.frozen = True
        await self.until(lambda: not engine.scheduler.in_flight)

    async def resume(self) -> None:
        self.paused = False
        self._engine.release()
        self.thaw()

    def thaw(self) -> None:
        """Requests that stand still fail only now, since lost weights may be sent meanwhile."""
        if not (self.paused or self.asleep):
            if self.lost:
                self._engine.fail_open(self.lost)
            self._engine.thaw()

    async def drain(self) -> None:
        if self._engine.has_open_sequences and not (self.paused or self.asleep):
            log.info("Waiting for the open requests to end.")
            await self.until(lambda: not self._engine.has_open_sequences)

    async def settle(self) -> None:
        """Wait for the end of a recovery, as far as it can go by itself."""
        await self.until(lambda: self.no_workers or not self._engine.recovering)

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            if self._engine.failure:
                raise EngineError(self._engine.failure)
            await asyncio.sleep(_POLL_SECONDS)

    @asynccontextmanager
    async def _between_steps(self) -> AsyncIterator[None]:
        engine = self._engine
        engine.frozen = True
        try:
            await self.until(lambda: not engine.scheduler.in_flight)
            yield
        finally:
            self.thaw()
