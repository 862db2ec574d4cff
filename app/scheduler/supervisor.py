"""Starts, talks to and ends the worker processes."""

import asyncio
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from ..config import EngineSettings
from ..errors import EngineError, StartupError
from ..protocol import (
    HEADER,
    Failed,
    FromWorker,
    Masks,
    Progress,
    Ready,
    Start,
    StepPlan,
    StepResult,
    frame,
    from_worker,
)

_PACKAGE = __name__.split(".")[0]
# The worker gets this process's import path, so that it finds the same Tailrace.
_BOOTSTRAP = f"import sys; sys.path[:] = sys.argv[2:]; from {_PACKAGE}.worker import main; main()"


class Ranks:
    """One process for each rank, each joined to this one by a socket pair.

    The processes start on construction, so that they import torch while the caller fetches the
    model. A worker exits when its socket closes, which also covers this process being killed.
    """

    def __init__(self, count: int) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="tailrace-")
        self._sockets: list[socket.socket] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._writers: list[asyncio.StreamWriter] = []
        self._readers: list[asyncio.Task[None]] = []
        self._inbox: asyncio.Queue[FromWorker] = asyncio.Queue()
        for _ in range(count):
            self._spawn()

    def _spawn(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, str(theirs.fileno()), *filter(None, sys.path)],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # stdout belongs to the caller's results
                start_new_session=True,  # Ctrl-C reaches the front process alone
            )
        self._sockets.append(ours)
        self._processes.append(process)

    def load(self, folder: Path, settings: EngineSettings, tokenizer_size: int) -> None:
        """Have the workers begin loading. `wait_until_ready` follows them from there."""
        rendezvous = str(Path(self._scratch.name, "rendezvous"))
        for rank, channel in enumerate(self._sockets):
            try:
                channel.sendall(
                    frame(Start(str(folder), settings, tokenizer_size, rank, rendezvous))
                )
            except OSError:
                raise StartupError(self._describe_exit(rank)) from None

    async def wait_until_ready(self, on_progress: Callable[[Progress], None]) -> Ready:
        for rank, channel in enumerate(self._sockets):
            reader, writer = await asyncio.open_unix_connection(sock=channel)
            self._writers.append(writer)
            self._readers.append(asyncio.create_task(self._read(rank, reader)))
        ready: list[Ready] = []
        while len(ready) < len(self._sockets):
            match await self._inbox.get():
                case Progress() as progress:
                    on_progress(progress)
                case Ready() as message:
                    ready.append(message)
                case Failed(message=reason):
                    raise StartupError(reason)
        return max(ready, key=lambda message: message.weight_bytes)

    def send(self, message: StepPlan | Masks) -> None:
        data = frame(message)
        for writer in self._writers:
            if not writer.is_closing():  # its reader reports the loss
                writer.write(data)

    async def next_result(self) -> StepResult:
        message = await self._inbox.get()
        if isinstance(message, Failed):
            raise EngineError(message.message)
        assert isinstance(message, StepResult)
        return message

    def close(self) -> None:
        for task in self._readers:
            task.cancel()
        for writer in self._writers:
            writer.close()
        for channel in self._sockets[len(self._writers) :]:
            channel.close()
        for process in self._processes:
            process.kill()  # a worker holds nothing worth saving
        for process in self._processes:
            process.wait()
        self._readers, self._writers, self._sockets, self._processes = [], [], [], []
        self._scratch.cleanup()

    async def _read(self, rank: int, reader: asyncio.StreamReader) -> None:
        try:
            while True:
                (size,) = HEADER.unpack(await reader.readexactly(HEADER.size))
                self._inbox.put_nowait(from_worker.decode(await reader.readexactly(size)))
        except (asyncio.IncompleteReadError, OSError):
            self._inbox.put_nowait(Failed(await asyncio.to_thread(self._describe_exit, rank)))

    def _describe_exit(self, rank: int) -> str:
        code = self._processes[rank].wait()
        if code == -signal.SIGKILL:
            return f"Worker {rank} was killed, perhaps because the host ran out of memory."
        cause = f"signal {signal.Signals(-code).name}" if code < 0 else f"status {code}"
        return f"Worker {rank} exited with {cause}."
