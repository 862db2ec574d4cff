"""The front process's end of worker/fork_server.py."""

import contextlib
import signal
import socket
import subprocess
import threading
from concurrent.futures import Future

from ... import logs
from ...protocol import ForkRequest
from .ranks import spawn


class ForkServer:
    """It starts on construction, so that it imports torch while the caller does other things."""

    def __init__(self) -> None:
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._requests.settimeout(None)  # whatever the program's default is
        self._closed = threading.Event()
        spawned = Future[subprocess.Popen[bytes]]()
        with theirs:
            theirs.settimeout(None)
            threading.Thread(target=self._be_parent, args=(theirs, spawned), daemon=True).start()
            self.process = spawned.result()

    def _be_parent(self, requests: socket.socket, spawned: Future[subprocess.Popen[bytes]]) -> None:
        """Linux kills the server when the thread that started it ends, so this one lasts."""
        try:
            spawned.set_result(spawn("fork_server", requests.fileno(), logs.are_json()))
        except OSError as error:
            self._requests.close()
            spawned.set_exception(error)
        else:
            self._closed.wait()

    def fork(self, channel: socket.socket) -> "ForkedWorker":
        leash, theirs = socket.socketpair()
        leash.settimeout(None)
        with theirs:
            self._ask(ForkRequest.WORKER, channel, theirs)
        return ForkedWorker(self, leash)

    def preload_kernels(self) -> None:
        self._ask(ForkRequest.PRELOAD_KERNELS)

    def hurry(self) -> None:
        """Nobody who kills a worker should wait for a server that is importing, or is stopped."""
        try:
            self._requests.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)  # its word when ready
        except OSError:
            self.close()
        else:
            self.process.send_signal(signal.SIGCONT)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._requests.close()
        self._closed.set()

    def _ask(self, request: ForkRequest, *sockets: socket.socket) -> None:
        with contextlib.suppress(ConnectionError):  # its workers then count as ended
            socket.send_fds(self._requests, [request.value], [each.fileno() for each in sockets])


class ForkedWorker:
    def __init__(self, server: ForkServer, leash: socket.socket) -> None:
        self._server, self._leash = server, leash
        self._code: int | None = None
        self._reading = threading.Lock()  # a shutdown may wait beside the thread of a restart

    def poll(self) -> int | None:
        with contextlib.suppress(BlockingIOError):
            self._read_code(socket.MSG_DONTWAIT)
        return self._code

    def kill(self) -> None:
        with contextlib.suppress(OSError):  # the leash is closed once the worker has ended
            self._leash.shutdown(socket.SHUT_WR)
            self._server.hurry()

    def wait(self) -> None:
        self._read_code(0)

    def _read_code(self, flags: int) -> None:
        """A worker dies with its server, whose code then stands for both."""
        with self._reading:
            if self._code is None:
                report = self._leash.recv(16, flags)
                self._code = int(report) if report else self._server.process.wait()
                self._leash.close()
