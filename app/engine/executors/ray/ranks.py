"""One set of ranks on Ray. Ray starts and watches them, but steps travel over plain sockets."""

import asyncio
import dataclasses
import logging
import secrets
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import Any

import ray
from msgspec.structs import replace
from ray.exceptions import RayError, RayTaskError

from ....errors import StartupError
from ....loading.fingerprint import Fingerprint, check_unchanged, first_difference
from ....protocol import MTP, NGRAM, Failed, Start, frame
from ..ranks import Ranks, describe_exit
from .folders import ModelFolder
from .gate import SECRET_BYTES
from .host import Place

log = logging.getLogger(__name__)

_SECONDS_BEFORE_WARNING = 15
_PLACEMENT_SECONDS = 900  # long enough for an autoscaler to add a node
_STOP_SECONDS = 10  # a lost node never answers

Copies = dict[tuple[str, Path], Fingerprint]  # by node and folder


class RayRanks(Ranks):
    def __init__(self, hosts: list[Any], needs: str, first_copies: Copies) -> None:
        """`hosts` are handles of RankHost actors, and `needs` says what each has asked Ray for.

        `first_copies` outlasts these ranks, and holds each node's files as they were first seen.
        """
        super().__init__()
        self._hosts, self._needs, self._first_copies = hosts, needs, first_copies
        self._exits: list[asyncio.Future[int]] = []
        self._stopping: list[Any] = []
        self._placed = False

    def load(self, start: Start) -> None:
        self._start = start

    async def connect(self) -> None:
        try:
            places = self._places = await self._wait_for_places()
            starts = await asyncio.gather(*map(self._start_for, self._hosts))
            await self._read_copies()  # before they load
            rendezvous = await self._hosts[0].open_rendezvous.remote() if places[1:] else ""
            for rank, gpus in enumerate(visible_gpus(places)):
                place, secret = places[rank], secrets.token_bytes(SECRET_BYTES)
                self._exits.append(
                    asyncio.ensure_future(self._hosts[rank].run.remote(secret, gpus))
                )
                reader, writer = await asyncio.open_connection(place.address, place.port)
                start = replace(starts[rank], rank=rank, rendezvous=rendezvous)
                writer.write(secret + frame(start))
                self._attach(reader, writer)
                # The socket of a node that has vanished stays silent, but Ray notices.
                self._listeners.append(asyncio.create_task(self._report_loss(rank)))
        except RayError as error:
            raise _as_startup_error(error) from None
        except OSError as error:
            raise StartupError(
                f"Cannot reach a rank ({error}); let the nodes connect to each other on any port."
            ) from None
        log.info("The ranks are on %s.", ", ".join(place.address for place in places))

    async def check_copies(self, originals: dict[Path, Fingerprint]) -> None:
        try:
            nodes = await self._read_copies()
        except RayError as error:
            raise _as_startup_error(error) from None
        for place, copies in zip(self._places, nodes, strict=True):
            for folder, copy in copies.items():
                if name := first_difference(originals[folder], copy):
                    raise StartupError(
                        f"On the node {place.address}, {folder / name} differs from the one here; "
                        "put the same model on every node."
                    )

    def kill(self) -> None:
        super().kill()
        for ending in self._exits:
            ending.cancel()
        if self._placed and ray.is_initialized():
            self._stopping = [host.stop.remote() for host in self._hosts]

    def reap(self) -> None:
        if ray.is_initialized():  # the program may have shut Ray down first
            ray.wait(self._stopping, num_returns=len(self._stopping), timeout=_STOP_SECONDS)
            for host in self._hosts:
                ray.kill(host)
        self._hosts, self._stopping = [], []

    async def _wait_for_places(self) -> list[Place]:
        """Also puts the hosts in rank order: node by node, starting with this one."""
        self.holdup = (
            f"Ray has found no room for {len(self._hosts)} ranks of {self._needs} each; "
            "add nodes, or lower --tensor-parallel-size."
        )
        loop = asyncio.get_running_loop()
        warning = loop.call_later(_SECONDS_BEFORE_WARNING, log.warning, "Waiting. %s", self.holdup)
        try:
            async with asyncio.timeout(_PLACEMENT_SECONDS):
                places: list[Place] = await asyncio.gather(*(h.place.remote() for h in self._hosts))
        except TimeoutError:
            raise StartupError(self.holdup) from None
        finally:
            warning.cancel()
        self._placed, self.holdup = True, Ranks.holdup
        for place in places:
            if place.version != (ours := version("tailrace")):
                raise StartupError(
                    f"The node {place.address} has Tailrace {place.version}; install {ours} there."
                )
        here = ray.get_runtime_context().get_node_id()
        order = sorted(range(len(places)), key=lambda i: (places[i].node != here, places[i].node))
        self._hosts = [self._hosts[index] for index in order]
        return [places[index] for index in order]

    async def _start_for(self, host: Any) -> Start:
        """With the folders as that host's node has them."""

        async def find(folder: str) -> str:
            return str(await host.find.remote(ModelFolder.at(Path(folder)), settings))

        settings = self._start.settings
        folder = await find(self._start.folder)
        if settings.speculate and settings.speculate not in (NGRAM, MTP):
            settings = dataclasses.replace(settings, speculate=await find(settings.speculate))
        adapters = {name: await find(path) for name, path in self._start.adapters.items()}
        return replace(self._start, folder=folder, settings=settings, adapters=adapters)

    async def _read_copies(self) -> list[dict[Path, Fingerprint]]:
        """Each rank's folders, which must be as they were when its node was first asked."""
        with_code = self._start.settings.trust_remote_code
        nodes = await asyncio.gather(*(h.fingerprints.remote(with_code) for h in self._hosts))
        for place, copies in zip(self._places, nodes, strict=True):
            for folder, copy in copies.items():
                first = self._first_copies.setdefault((place.node, folder), copy)
                try:
                    check_unchanged(folder, first, copy)
                except StartupError as error:
                    raise StartupError(f"On the node {place.address}, {error}") from None
        return nodes

    async def _report_loss(self, rank: int) -> None:
        ending = self._exits[rank]
        while not ending.done():
            if not ray.is_initialized():  # its futures then never finish
                self.inbox.put_nowait(Failed(f"Worker {rank} was lost (Ray was shut down)."))
                return
            await asyncio.wait([ending], timeout=1)
        try:
            self.inbox.put_nowait(describe_exit(rank, ending.result()))
        except RayError as error:
            self.inbox.put_nowait(Failed(f"Worker {rank} was lost ({_summary(error)})."))


def visible_gpus(places: list[Place]) -> list[str]:
    """Each rank's CUDA_VISIBLE_DEVICES, given the places in rank order.

    A rank sees those of its neighbours too, so that NCCL can use the links between them.
    Its own comes at the index that a worker picks: its rank, modulo their number.
    """
    visible: list[str] = []
    for _, neighbours in groupby(places, lambda place: place.node):
        gpus = [place.gpu for place in neighbours]
        turned = [gpus[(index - len(visible)) % len(gpus)] for index in range(len(gpus))]
        visible += [",".join(filter(None, turned))] * len(gpus)
    return visible


def _as_startup_error(error: RayError) -> StartupError:
    if isinstance(error, RayTaskError) and isinstance(error.cause, StartupError):
        return error.cause
    return StartupError(
        f"Ray could not start a rank ({_summary(error)}); check that every node is up, "
        "and has Tailrace installed."
    )


def _summary(error: RayError) -> str:
    """Ray's messages run to many lines, and the last names the cause."""
    return str(error).strip().splitlines()[-1].strip().partition(". ")[0].rstrip(".")
