"""Runs work on a client's schema or regex in a process that can be lost.

The libraries that do this work cannot be interrupted, and some hold the GIL. A few hundred bytes
of input can overflow their stacks, fill the memory, or occupy them for hours.
"""

import contextlib
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, ParamSpec, TypeVar

MAX_SECONDS = 5  # of CPU time
MAX_BYTES = 256 * 2**20
_STACK_BYTES = 2**21  # a quarter of the usual, so that what passes here has a margin outside

_P = ParamSpec("_P")
_T = TypeVar("_T")

_idle: SimpleQueue[subprocess.Popen[bytes]] = SimpleQueue()
_room = threading.Semaphore(4)


class TooComplexError(ValueError):
    def __str__(self) -> str:
        return "it is too complex"


def call(function: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Blocks, so keep it off the event loop. A ValueError is raised here too."""
    request = pickle.dumps((function, args, kwargs))
    with _room:
        process = _take_process()
        assert process.stdin
        assert process.stdout
        try:
            process.stdin.write(request)
            process.stdin.flush()
            result: _T | ValueError = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            process.kill()
            process.communicate()
            raise TooComplexError from None
        _idle.put(process)
    if isinstance(result, ValueError):
        raise result
    return result


def close() -> None:
    """End the idle processes. A later call starts another."""
    with contextlib.suppress(Empty):
        while process := _idle.get_nowait():
            process.kill()
            process.communicate()


def _take_process() -> subprocess.Popen[bytes]:
    with contextlib.suppress(Empty):
        while (process := _idle.get_nowait()).poll() is not None:
            process.communicate()
        return process
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C lets requests finish; it ends when its input does
    )


def _serve() -> None:
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        function, args, kwargs = pickle.load(sys.stdin.buffer)
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
        try:
            result: Any = function(*args, **kwargs)
        except ValueError as error:
            result = ValueError(str(error))
        sys.stdout.buffer.write(pickle.dumps(result))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
