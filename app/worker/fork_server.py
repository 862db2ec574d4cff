"""A process that imports what a worker needs, once, and then forks this host's workers.

So a worker that replaces another starts at once, and all of them share the imports' memory. This
process must never call CUDA or run torch's threads, since neither survives a fork.
"""

import contextlib
import gc
import os
import select
import signal
import socket
import sys

from .. import logs
from ..protocol import ForkRequest
from .main import become, import_torch, run


def main() -> None:
    become(b"tailrace-forker")
    logs.configure(sys.argv[2])
    import_torch()
    with contextlib.suppress(ConnectionError):  # the front process is gone
        _Server(socket.socket(fileno=int(sys.argv[1]))).serve()
    os._exit(0)


def _preload_kernels() -> None:
    with contextlib.suppress(Exception):  # a worker that needs them reports the fault
        from ..ops.cuda.launch import preload

        preload()


class _Server:
    """A request for a worker carries two sockets: its channel and its leash.

    When the front process shuts the leash, the worker is killed. However it ends, its exit code is
    then written to the leash.
    """

    def __init__(self, requests: socket.socket) -> None:
        self._requests = requests
        self._leashes: dict[int, socket.socket] = {}  # by process id
        self._killed: set[int] = set()
        self._signals, self._wakeup = socket.socketpair()
        self._wakeup.setblocking(False)
        signal.set_wakeup_fd(self._wakeup.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve(self) -> None:
        self._requests.send(b"ready")
        while True:
            held = {leash: pid for pid, leash in self._leashes.items() if pid not in self._killed}
            readable = _wait_for([self._requests, self._signals, *held])
            for pid in (held[leash] for leash in readable if leash in held):
                os.kill(pid, signal.SIGKILL)
                self._killed.add(pid)
            if self._signals in readable:
                self._signals.recv(4096)
                self._report_exits()
            if self._requests in readable:
                request, descriptors, _, _ = socket.recv_fds(self._requests, 1, 2)
                if not request:
                    return
                if ForkRequest(request) is ForkRequest.WORKER:
                    self._fork(descriptors[0], socket.socket(fileno=descriptors[1]))
                else:
                    _preload_kernels()

    def _fork(self, channel: int, leash: socket.socket) -> None:
        gc.freeze()  # a collection in the worker would copy every page that it walks
        if pid := os.fork():
            os.close(channel)
            self._leashes[pid] = leash
            return
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for own in (self._requests, self._signals, self._wakeup, *self._leashes.values()):
            own.close()
        leash.set_inheritable(False)  # it stays open, to show the worker's end if this one is lost
        run(channel)

    def _report_exits(self) -> None:
        for pid in list(self._leashes):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                self._killed.discard(pid)
                with self._leashes.pop(pid) as leash, contextlib.suppress(ConnectionError):
                    leash.send(b"%d" % os.waitstatus_to_exitcode(status))


def _wait_for(sockets: list[socket.socket]) -> list[socket.socket]:
    """Not `select`: the inherited descriptor keeps its number, which may be over 1,023."""
    poll = select.poll()
    for each in sockets:
        poll.register(each, select.POLLIN)
    readable = dict(poll.poll())
    return [each for each in sockets if each.fileno() in readable]
