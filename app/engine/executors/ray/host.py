"""The Ray actor that holds one rank's place, and runs an ordinary worker there as its child."""

import os
import socket
import subprocess
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import psutil
import ray

from ....config import EngineSettings
from ....errors import StartupError
from ....loading.fingerprint import Fingerprint, fingerprint
from ..ranks import spawn
from .folders import ModelFolder
from .gate import admit, listen


@dataclass(frozen=True)
class Place:
    node: str
    address: str
    port: int  # where the front process connects
    gpu: str  # as CUDA_VISIBLE_DEVICES names it; empty for a rank on a CPU
    version: str


class RankHost:
    def __init__(self, threads: int, json_logs: bool) -> None:
        self._threads, self._json_logs = threads, json_logs
        self._address = ray.util.get_node_ip_address()
        self._gate = listen(self._address)
        self._folders: dict[Path, Path] = {}  # this node's, by the front process's
        self._rendezvous: socket.socket | None = None
        self._worker: subprocess.Popen[bytes] | None = None

    def place(self) -> Place:
        node, port = ray.get_runtime_context().get_node_id(), self._gate.getsockname()[1]
        gpu = "".join(map(str, ray.get_gpu_ids()))
        return Place(node, self._address, port, gpu, version("tailrace"))

    def find(self, folder: ModelFolder, settings: EngineSettings) -> Path:
        try:
            self._folders[folder.path] = folder.find_or_fetch(settings)
        except StartupError as error:
            raise StartupError(f"On the node {self._address}, {error}") from None
        return self._folders[folder.path]

    def fingerprints(self, with_code: bool) -> dict[Path, Fingerprint]:
        """Of the folders that `find` has found, under the front process's paths."""
        return {path: fingerprint(copy, with_code) for path, copy in self._folders.items()}

    def open_rendezvous(self) -> str:
        """For rank 0. The URL is one that `DistributedGroup` takes."""
        self._rendezvous = listener = listen(self._address)
        host = f"[{self._address}]" if ":" in self._address else self._address
        return f"tcp://{host}:{listener.getsockname()[1]}/{listener.fileno()}"

    def run(self, secret: bytes, gpus: str) -> int:
        """Hand the front process's connection to a worker, and return that worker's exit code."""
        inherited = [self._rendezvous.fileno()] if self._rendezvous else []
        with admit(self._gate, secret) as channel:
            self._worker = spawn(
                "main",
                channel.fileno(),
                self._json_logs,
                *inherited,
                environment=self._environment(gpus),
            )
        return self._worker.wait()

    def stop(self) -> None:
        if self._worker:
            self._worker.kill()
            self._worker.wait()

    def _environment(self, gpus: str) -> dict[str, str]:
        """Collectives use the interface that Ray does, unless the node's own variables differ."""
        defaults = {}
        for interface, entries in psutil.net_if_addrs().items():
            if any(entry.address == self._address for entry in entries):
                defaults = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
        fixed = {"CUDA_VISIBLE_DEVICES": gpus, "OMP_NUM_THREADS": str(self._threads)}
        return defaults | dict(os.environ) | fixed
