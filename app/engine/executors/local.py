"""Ranks on this host, forked from a child of the front process."""

import asyncio
import contextlib
import shutil
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from ...errors import StartupError
from ...protocol import FromWorker, Ready, Start, frame
from .forks import ForkedWorker, ForkServer
from .ranks import Ranks, describe_exit


class LocalExecutor:
    def __init__(self, count: int) -> None:
        self._count = count
        self._server: ForkServer | None = None
        self._came_up = False

    def start_ranks(self) -> Ranks:
        """After ranks that never came up, the fork server is replaced too: it may be the cause."""
        came_up, self._came_up = self._came_up, False
        try:
            if not (self._server and came_up and self._server.process.poll() is None):
                self.close()
                self._server = ForkServer()
            return _LocalRanks(self._server, self._count, self._on_ready)
        except OSError as error:
            raise StartupError(f"Cannot start a worker: {error.strerror}.") from None

    def close(self) -> None:
        if self._server:
            self._server.close()

    def _on_ready(self, ready: Ready) -> None:
        if self._server and not self._came_up and ready.device != "cpu":
            self._server.preload_kernels()  # only now, so that the first start does not wait
        self._came_up = True


class _LocalRanks(Ranks):
    def __init__(self, server: ForkServer, count: int, on_ready: Callable[[Ready], None]) -> None:
        super().__init__()
        # Where several ranks meet. A forked child would delete a TemporaryDirectory on its exit.
        self._scratch = tempfile.mkdtemp(prefix="tailrace-") if count > 1 else ""
        self._on_ready = on_ready
        self._sockets: list[socket.socket] = []
        self._processes: list[ForkedWorker] = []
        try:
            for _ in range(count):
                ours, theirs = socket.socketpair()
                self._sockets.append(ours)
                with theirs:
                    self._processes.append(server.fork(theirs))
        except OSError:
            self.kill()
            self.reap()
            raise

    def load(self, start: Start) -> None:
        """This needs no turn of the event loop."""
        rendezvous = self._scratch and str(Path(self._scratch, "rendezvous"))
        for rank, channel in enumerate(self._sockets):
            with contextlib.suppress(OSError):  # its reader will report the loss
                channel.sendall(frame(replace(start, rank=rank, rendezvous=rendezvous)))

    async def connect(self) -> None:
        for channel in self._sockets:
            self._attach(*await asyncio.open_unix_connection(sock=channel))

    def kill(self) -> None:
        for process in self._processes:
            process.kill()
        for channel in self._sockets[len(self._writers) :]:
            channel.close()
        self._sockets = []
        super().kill()

    def reap(self) -> None:
        for process in self._processes:
            process.wait()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _receive(self, message: FromWorker) -> None:
        super()._receive(message)
        if isinstance(message, Ready):
            self._on_ready(message)

    async def _report_loss(self, rank: int) -> None:
        while (code := self._processes[rank].poll()) is None:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        self.inbox.put_nowait(describe_exit(rank, code))
