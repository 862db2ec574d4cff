"""Joins a Ray cluster, and holds a place in it for each rank."""

import logging
import os
import signal
import socket
import threading
from urllib.parse import urlsplit

import ray
from ray.exceptions import AuthenticationError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from .... import logs
from ....config import EngineSettings
from ....errors import StartupError, first_line
from ..ranks import Ranks
from .host import RankHost
from .ranks import Copies, RayRanks

_CONNECT_SECONDS = 10


class RayExecutor:
    """The placement group outlasts restarts, so nobody takes the GPUs in between.

    When a node is lost, Ray moves that node's places to others.
    """

    def __init__(self, settings: EngineSettings) -> None:
        if not ray.is_initialized():
            _join_cluster()
        has_gpus = settings.device == "auto" and "GPU" in ray.cluster_resources()
        self._gpus = int(has_gpus or settings.device == "cuda")
        # Every rank gets the same number of threads on any node, since results depend on it.
        threads = os.environ.get("OMP_NUM_THREADS", "")
        self._cpus = max(int(threads), 1) if threads.isdecimal() and not self._gpus else 1
        self._first_copies: Copies = {}
        self._count = settings.tensor_parallel_size
        places = [{"CPU": float(self._cpus), "GPU": float(self._gpus)}] * self._count
        self._group = ray.util.placement_group(places, strategy="PACK")

    def start_ranks(self) -> Ranks:
        if not ray.is_initialized():  # Ray would start anew, without the placement group
            raise StartupError("This program has shut Ray down; close the model first.")
        hosts = [
            ray.remote(RankHost)
            .options(
                num_cpus=self._cpus,
                num_gpus=self._gpus,
                max_concurrency=2,  # `stop` arrives during `run`
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index),
            )
            .remote(self._cpus, logs.are_json())
            for index in range(self._count)
        ]
        needs = f"{self._cpus} CPU" + " and 1 GPU" * self._gpus
        return RayRanks(hosts, needs, self._first_copies)

    def close(self) -> None:
        if ray.is_initialized():  # the program may have shut Ray down first
            ray.util.remove_placement_group(self._group)


def _join_cluster() -> None:
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        _check_reachable(os.environ.get("RAY_ADDRESS", "auto"))
        # Ray prefixes the lines that it forwards, which would make them invalid JSON.
        ray.init("auto", logging_level=logging.ERROR, log_to_driver=not logs.are_json())
    except AuthenticationError:
        raise StartupError(
            "The Ray cluster refused this process; set RAY_AUTH_MODE and RAY_AUTH_TOKEN as on "
            "its nodes."
        ) from None
    except (OSError, RuntimeError, ValueError) as error:
        cause = first_line(error).partition(". ")[0].rstrip(".")
        raise StartupError(
            f"Cannot join a Ray cluster ({cause}); run this on one of its nodes, "
            "with the head's HOST:PORT in RAY_ADDRESS."
        ) from None
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray has put its own there


def _check_reachable(address: str) -> None:
    """Ray itself would go on trying for many minutes."""
    if address in ("", "auto"):
        return
    head = urlsplit(f"//{address}")
    if not head.port:
        raise ValueError(f"{address} is not HOST:PORT")
    socket.create_connection((head.hostname, head.port), _CONNECT_SECONDS).close()
