"""Ranks on this host, as children of the front process."""

import asyncio
import contextlib
import shutil
import socket
import subprocess
import tempfile
import threading
from concurrent.futures import Future
from pathlib import Path

from msgspec.structs import replace

from ... import logs
from ...errors import StartupError
from ...protocol import Start, frame
from .ranks import Ranks, describe_exit, spawn_worker


class LocalExecutor:
    def __init__(self, count: int) -> None:
        self._count = count

    def start_ranks(self) -> Ranks:
        return _LocalRanks(self._count)

    def close(self) -> None:
        """Nothing is held between one set of ranks and the next."""


class _LocalRanks(Ranks):
    """They start on construction, so that they import torch while the caller does other things."""

    def __init__(self, count: int) -> None:
        super().__init__()
        # Not a TemporaryDirectory, which a forked child would delete on its exit.
        self._scratch = tempfile.mkdtemp(prefix="tailrace-")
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
                    self._processes.append(spawn_worker(theirs.fileno(), logs.are_json()))
        except OSError as error:
            self.kill()
            self.reap()
            spawned.set_exception(StartupError(f"Cannot start a worker: {error.strerror}."))
        else:
            spawned.set_result(None)
        self._over.wait()

    def load(self, start: Start) -> None:
        """This needs no turn of the event loop."""
        rendezvous = str(Path(self._scratch, "rendezvous"))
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
        self._over.set()

    def reap(self) -> None:
        for process in self._processes:
            process.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)

    async def _report_loss(self, rank: int) -> None:
        while (code := self._processes[rank].poll()) is None:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        self.inbox.put_nowait(describe_exit(rank, code))
