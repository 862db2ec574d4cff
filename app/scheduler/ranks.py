"""One set of worker processes, from their start to their end."""

import asyncio
import contextlib
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future
from pathlib import Path

from msgspec.structs import replace

from ..errors import StartupError
from ..protocol import HEADER, Failed, FromWorker, Masks, Start, StepPlan, frame, from_worker

_PACKAGE = __name__.split(".")[0]
# The worker gets this process's import path, so that it finds the same Tailrace.
_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[2:]; from {_PACKAGE}.worker import main; main()"


class Ranks:
    """A process for each rank, joined to this one by a socket pair.

    They start on construction, so that they import torch while the caller does other things.
    Everything that they say arrives in `inbox`, and so does the loss of any of them, as Failed.
    """

    def __init__(self, count: int) -> None:
        self.inbox: asyncio.Queue[FromWorker] = asyncio.Queue()
        self._scratch = tempfile.TemporaryDirectory(prefix="tailrace-")
        self._writers: list[asyncio.StreamWriter] = []
        self._readers: list[asyncio.Task[None]] = []
        self._sockets: list[socket.socket] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._over = threading.Event()
        spawned = Future[None]()
        threading.Thread(target=self._be_parent, args=(count, spawned), daemon=True).start()
        spawned.result()

    def _be_parent(self, count: int, spawned: Future[None]) -> None:
        """Linux kills the workers when the thread that started them ends, so this one lasts."""
        try:
            for _ in range(count):
                ours, theirs = socket.socketpair()
                self._sockets.append(ours)
                with theirs:
                    self._processes.append(_spawn(theirs.fileno()))
        except OSError as error:
            self.kill()
            spawned.set_exception(StartupError(f"Cannot start a worker: {error.strerror}."))
        else:
            spawned.set_result(None)
        self._over.wait()

    def load(self, start: Start) -> None:
        """Have the workers begin loading. This needs no turn of the event loop."""
        rendezvous = str(Path(self._scratch.name, "rendezvous"))
        for rank, channel in enumerate(self._sockets):
            with contextlib.suppress(OSError):  # its reader will report the loss
                channel.sendall(frame(replace(start, rank=rank, rendezvous=rendezvous)))

    async def connect(self) -> None:
        for rank, channel in enumerate(self._sockets):
            reader, writer = await asyncio.open_unix_connection(sock=channel)
            self._writers.append(writer)
            self._readers.append(asyncio.create_task(self._read(rank, reader)))

    def send(self, message: StepPlan | Masks) -> None:
        data = frame(message)
        for writer in self._writers:
            if not writer.is_closing():
                writer.write(data)

    def kill(self) -> None:
        """A worker holds nothing worth saving."""
        for process in self._processes:
            process.kill()
        for task in self._readers:
            task.cancel()
        for writer in self._writers:
            writer.transport.abort()
        for channel in self._sockets[len(self._writers) :]:
            channel.close()
        self._readers, self._writers, self._sockets = [], [], []
        self._over.set()

    def reap(self) -> None:
        """Blocks until the killed processes are gone, and their memory with them."""
        for process in self._processes:
            process.wait()
        self._scratch.cleanup()

    async def _read(self, rank: int, reader: asyncio.StreamReader) -> None:
        try:
            while True:
                (size,) = HEADER.unpack(await reader.readexactly(HEADER.size))
                self.inbox.put_nowait(from_worker.decode(await reader.readexactly(size)))
        except (asyncio.IncompleteReadError, OSError):
            while (code := self._processes[rank].poll()) is None:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            self.inbox.put_nowait(Failed(_describe_exit(rank, code)))


def _spawn(descriptor: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-c", _BOOTSTRAP, str(descriptor), *filter(None, sys.path)],
        pass_fds=[descriptor],
        stdin=subprocess.DEVNULL,
        stdout=2,  # stdout belongs to the caller's results
        start_new_session=True,  # Ctrl-C reaches the front process alone
    )


def _describe_exit(rank: int, code: int) -> str:
    if code == -signal.SIGKILL:
        return f"Worker {rank} was killed, perhaps because the host ran out of memory."
    cause = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"status {code}"
    return f"Worker {rank} exited with {cause}."
