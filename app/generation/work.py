"""What a generation and a pooling have in common, for logs and traces."""

import time
from abc import ABC, abstractmethod
from typing import Literal, NamedTuple

from ..errors import TailraceError
from .wakeups import Sleeper


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


class Work(ABC):
    """A request in the engine. Its owner must call `cancel` in the end, even if it has finished."""

    def __init__(self) -> None:
        self.error: TailraceError | None = None
        # On the monotonic clock, and 0 until they happen.
        self.arrived_at, self.first_token_at, self.finished_at = time.monotonic(), 0.0, 0.0
        self._reader = Sleeper()

    @abstractmethod
    def cancel(self) -> None: ...

    @property
    @abstractmethod
    def usage(self) -> Usage: ...

    @property
    @abstractmethod
    def admitted_at(self) -> float: ...

    @property
    def outcome(self) -> Literal["finished", "failed", "cancelled"]:
        """Once nobody waits for it any longer."""
        return "failed" if self.error else "finished" if self.finished_at else "cancelled"

    async def _wait_for_end(self) -> None:
        while not (self.error or self.finished_at):
            await self._reader.wait()
        if self.error:
            raise self.error
