"""A signal's handler may run inside a finalizer, where Python drops the exit that it raises."""

import signal
import sys
import threading
from typing import NoReturn

_RETRY_SECONDS = 0.01


def repeat_dropped_exits() -> None:
    """Every import ends in a finalizer, so a signal during start-up could otherwise be lost."""
    usual = sys.unraisablehook

    def on_dropped(dropped: "sys.UnraisableHookArgs") -> None:
        error, in_main = dropped.exc_value, threading.current_thread() is threading.main_thread()
        if not (in_main and isinstance(error, SystemExit | KeyboardInterrupt)):
            usual(dropped)
            return

        def raise_again(*_: object) -> NoReturn:
            raise error

        signal.signal(signal.SIGALRM, raise_again)
        signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS)

    sys.unraisablehook = on_dropped
