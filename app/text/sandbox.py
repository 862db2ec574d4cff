"""Runs work on a client's schema or regex in a process that can be lost.

The libraries that do this work cannot be interrupted, and some hold the GIL. A few hundred bytes
of input can overflow their stacks, fill the memory, or occupy them for hours.
"""

import contextlib
import math
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from queue import Empty, SimpleQueue
from typing import Any, ParamSpec, TypeVar

_CALL_SECONDS = 4  # of CPU time
_MAX_BYTES = 160 * 2**20
_STACK_BYTES = 2**21  # a quarter of the usual, so that what passes here has a margin outside

_P = ParamSpec("_P")
_T = TypeVar("_T")

_idle: SimpleQueue[subprocess.Popen[bytes]] = SimpleQueue()
_room = threading.Semaphore(4)
_deadline = ContextVar("deadline", default=math.inf)


class TooComplexError(ValueError):
    def __str__(self) -> str:
        return "it is too complex"


def call(function: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Blocks, so keep it off the event loop. A ValueError is raised here too."""
    if time.thread_time() > _deadline.get():
        raise TooComplexError
    request = pickle.dumps((function, args, kwargs))
    with _room:
        process = _take_process()
        assert process.stdin
        assert process.stdout
        try:
            process.stdin.write(request)
            process.stdin.flush()
            answer: tuple[_T | Exception, float] = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            process.kill()
            process.communicate()
            raise TooComplexError from None
        _idle.put(process)
    result, seconds = answer
    _deadline.set(_deadline.get() - seconds)
    if isinstance(result, Exception):
        raise result
    return result


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """This thread starts no call after that much CPU time, its own and its calls'.

    By the clock, a busy host would refuse what an idle one accepts.
    """
    before = _deadline.set(time.thread_time() + seconds)
    try:
        yield
    finally:
        _deadline.reset(before)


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


def _forget_processes() -> None:
    """A forked child must not talk over its parent."""
    while not _idle.empty():
        _idle.get()


os.register_at_fork(after_in_child=_forget_processes)


def _serve() -> None:
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        function, args, kwargs = pickle.load(sys.stdin.buffer)
        began = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, _CALL_SECONDS)
        try:
            result: Any = function(*args, **kwargs)
        except ValueError as error:
            result = ValueError(str(error))
        except ImportError as error:  # the installation's fault, and not the input's
            result = ImportError(str(error))
        sys.stdout.buffer.write(pickle.dumps((result, time.process_time() - began)))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_BYTES, _MAX_BYTES))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
