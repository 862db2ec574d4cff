"""Progress on stderr: bars on a terminal, and a few plain lines anywhere else."""

import logging
import sys
import time
from typing import Self

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TaskID

from . import logs

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 5


class ProgressDisplay:
    def __init__(self, quiet_seconds: float = 0) -> None:
        """Work that ends within `quiet_seconds` shows nothing."""
        self._quiet_until = time.monotonic() + quiet_seconds
        self._bars: Progress | None = None
        # Not in a notebook, where Rich's bars need widgets.
        if sys.stderr.isatty() and not logs.are_json():
            console = Console(stderr=True)
            columns = *Progress.get_default_columns(), MofNCompleteColumn()
            self._bars = Progress(*columns, console=console, redirect_stdout=False)
        self._tasks: dict[str, TaskID] = {}
        self._last_line = -float("inf")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bars and self._tasks:
            self._bars.stop()

    def show(self, task: str, done: int, total: int) -> None:
        if time.monotonic() < self._quiet_until:
            return
        if self._bars:
            if task not in self._tasks:
                self._bars.start()
                self._tasks[task] = self._bars.add_task(task, total=total)
            self._bars.update(self._tasks[task], completed=done)
        elif done == total or time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            if logs.are_json():
                log.info("%s: %d/%d", task, done, total)
            else:  # which shows even where nobody has set logging up
                print(f"{task}: {done}/{total}", file=sys.stderr, flush=True)
