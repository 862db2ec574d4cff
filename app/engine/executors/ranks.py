"""One set of worker processes, from their start to their end, wherever they run."""

import asyncio
import signal
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from ...loading.fingerprint import Fingerprint
from ...protocol import HEADER, Failed, FromWorker, Start, ToWorker, frame, from_worker

_PACKAGE = __name__.split(".")[0]
# The child gets this process's import path, so that it finds the same Tailrace.
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[3:]; from {}.worker.{} import main; main()"


class Ranks(ABC):
    """A process for each rank, joined to this one by a socket.

    Everything that they say arrives in `inbox`, and so does the loss of any of them, as Failed.
    """

    holdup = "Loading hung."  # what to say if they take too long to be ready

    def __init__(self) -> None:
        self.inbox: asyncio.Queue[FromWorker] = asyncio.Queue()
        self._writers: list[asyncio.StreamWriter] = []
        self._listeners: list[asyncio.Task[None]] = []

    @abstractmethod
    def load(self, start: Start) -> None:
        """Have the workers begin loading, once each has its own rank and the rendezvous."""

    @abstractmethod
    async def connect(self) -> None:
        """Call `_attach` for each rank in turn."""

    async def check_copies(self, originals: dict[Path, Fingerprint]) -> None:  # noqa: B027
        """Raise if ranks on other hosts have loaded other files than these."""

    def send(self, message: ToWorker) -> None:
        data = frame(message)
        for writer in self._writers:
            if not writer.is_closing():
                writer.write(data)

    def kill(self) -> None:
        """A worker holds nothing worth saving."""
        for task in self._listeners:
            task.cancel()
        for writer in self._writers:
            writer.transport.abort()
        self._listeners, self._writers = [], []

    @abstractmethod
    def reap(self) -> None:
        """Blocks until the killed processes are gone, and their memory with them."""

    @abstractmethod
    async def _report_loss(self, rank: int) -> None:
        """Wait for this rank's end, and put its cause in the inbox."""

    def _attach(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._listeners.append(asyncio.create_task(self._read(len(self._writers), reader)))
        self._writers.append(writer)

    def _receive(self, message: FromWorker) -> None:
        self.inbox.put_nowait(message)

    async def _read(self, rank: int, reader: asyncio.StreamReader) -> None:
        try:
            while True:
                (size,) = HEADER.unpack(await reader.readexactly(HEADER.size))
                self._receive(from_worker.decode(await reader.readexactly(size)))
        except (asyncio.IncompleteReadError, OSError):
            await self._report_loss(rank)


class Executor(Protocol):
    """A place to run ranks: the first set, and each that replaces it."""

    def start_ranks(self) -> Ranks: ...

    def close(self) -> None: ...


def spawn(
    module: str,
    channel: int,
    json_logs: bool,
    *inherited: int,
    environment: Mapping[str, str] | None = None,
) -> subprocess.Popen[bytes]:
    """Run a module of worker/. Linux kills it when the thread that calls this ends."""
    arguments = str(channel), "json" if json_logs else "text", *filter(None, sys.path)
    return subprocess.Popen(
        [sys.executable, "-c", _BOOTSTRAP.format(_PACKAGE, module), *arguments],
        pass_fds=[channel, *inherited],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=2,  # stdout belongs to the caller's results
        start_new_session=True,  # Ctrl-C reaches the front process alone
    )


def describe_exit(rank: int, code: int) -> Failed:
    if code == -signal.SIGKILL:
        return Failed(f"Worker {rank} was killed, perhaps because the host ran out of memory.")
    cause = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"status {code}"
    return Failed(f"Worker {rank} exited with {cause}.")
