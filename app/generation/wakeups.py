"""Keeps the readers of streams from holding up the engine."""

import asyncio
from itertools import islice

_PER_TURN = 8


class Wakeups:
    """Wakes a few readers in each turn of the event loop.

    Woken all at once, hundreds of them would write for longer than a step takes, and the GPU
    would sit idle until they were done. A reader that has to wait gets more tokens in one write.
    """

    def __init__(self) -> None:
        self._due: dict[asyncio.Event, None] = {}

    def add(self, event: asyncio.Event) -> None:
        if not self._due:
            asyncio.get_running_loop().call_soon(self._wake_some)
        self._due[event] = None

    def _wake_some(self) -> None:
        for event in list(islice(self._due, _PER_TURN)):
            del self._due[event]
            event.set()
        if self._due:
            asyncio.get_running_loop().call_soon(self._wake_some)
