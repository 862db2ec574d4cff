"""Keeps the tasks of requests from holding up the engine, and each other.

Woken all at once, hundreds of them would run for many steps' time, and the GPU would sit idle
until they were done. So each turn of the event loop wakes a few, from each of three queues.
"""

import asyncio
import time
from itertools import islice

_SATURATED = 0.8  # share of the time that the event loop works
_WINDOW = 0.02  # seconds over which that is measured
_PAUSE_SECONDS = 0.004


class Sleeper:
    """A quicker asyncio.Event, for one task that checks its condition before it waits."""

    _woken: asyncio.Future[None] | None = None

    def wait(self) -> asyncio.Future[None]:
        self._woken = asyncio.Future()
        return self._woken

    def wake(self) -> None:
        if (woken := self._woken) and not woken.done():
            woken.set_result(None)


class Turns:
    """Wakes a few sleepers in each turn of the event loop, in the order that they were added."""

    def __init__(self, per_turn: int) -> None:
        self._per_turn = per_turn
        self._due: dict[Sleeper, None] = {}

    def add(self, sleeper: Sleeper) -> None:
        if not self._due:
            asyncio.get_running_loop().call_soon(self._wake_some)
        self._due[sleeper] = None

    def wait(self) -> asyncio.Future[None]:
        self.add(sleeper := Sleeper())
        return sleeper.wait()

    def _wake_some(self) -> None:
        for sleeper in list(islice(self._due, self._per_turn)):
            del self._due[sleeper]
            sleeper.wake()
        if self._due:
            self._schedule_next()

    def _schedule_next(self) -> None:
        asyncio.get_running_loop().call_soon(self._wake_some)


class _LowPriorityTurns(Turns):
    """Pauses between its turns while the event loop is saturated."""

    _saturated, _measured_at, _cpu_seconds = False, 0.0, 0.0

    def _schedule_next(self) -> None:
        now = time.monotonic()
        if (elapsed := now - self._measured_at) > _WINDOW:
            cpu_seconds = time.thread_time()
            self._saturated = cpu_seconds - self._cpu_seconds > _SATURATED * elapsed
            self._measured_at, self._cpu_seconds = now, cpu_seconds
        if self._saturated:
            asyncio.get_running_loop().call_later(_PAUSE_SECONDS, self._wake_some)
        else:
            super()._schedule_next()


class Wakeups:
    def __init__(self) -> None:
        self.arrivals = Turns(1)
        # A client often has its next request waiting for an end.
        self.first_or_last = Turns(4)
        # A reader that has to wait gets more of them in one write.
        self.mid_stream = _LowPriorityTurns(8)
