"""Collectives across the ranks of one model."""

import os
from datetime import timedelta
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

# A rank waits in a collective while the others load, for which NCCL's ten minutes may be too few.
# The supervisor notices ranks that die or hang.
_COLLECTIVE_TIMEOUT = timedelta(days=1)


class Group:
    """A lone rank, for which every collective is the identity."""

    rank = 0
    size = 1
    capturable = True  # whether CUDA graphs can record the collectives

    def sum(self, part: Tensor) -> Tensor:
        return part

    def gather_columns(self, part: Tensor) -> Tensor:
        return part

    def minimum(self, value: int) -> int:
        return value


class Unconnected(Group):
    """A rank's place without its peers, for building its share of a model that will not run."""

    def __init__(self, group: Group) -> None:
        self.rank, self.size = group.rank, group.size


class DistributedGroup(Group):
    """Ranks on one host meet through a file, and those on several at a tcp:// address."""

    def __init__(
        self, rank: int, size: int, rendezvous: str, device: torch.device, backend: str
    ) -> None:
        meet = _meet_across_hosts if rendezvous.startswith("tcp://") else _meet_on_this_host
        self.rank, self.size, self.capturable = rank, size, backend == "nccl"
        self._wire = device if backend == "nccl" else torch.device("cpu")
        dist.init_process_group(
            backend,
            store=meet(rendezvous, rank, size),
            rank=rank,
            world_size=size,
            timeout=_COLLECTIVE_TIMEOUT,
            device_id=device if backend == "nccl" else None,
        )

    def sum(self, part: Tensor) -> Tensor:
        """Add in rank order. A library's all-reduce picks its order by the message size."""
        sent = part.to(self._wire).contiguous()
        if self.size == 2:  # a + b is b + a
            dist.all_reduce(sent)
            return sent.to(part.device)
        sent = torch.nn.functional.pad(sent.view(-1), (0, -sent.numel() % self.size))
        terms = torch.empty_like(sent)
        dist.all_to_all_single(terms, sent)
        first, *rest = terms.view(self.size, -1)
        total = sum(rest, start=first.float()).to(part.dtype)
        return self._gather(total).view(-1)[: part.numel()].view(part.shape).to(part.device)

    def gather_columns(self, part: Tensor) -> Tensor:
        parts = self._gather(part.to(self._wire).contiguous()).to(part.device)
        return parts.transpose(0, 1).reshape(len(part), -1)

    def minimum(self, value: int) -> int:
        return int(self._gather(torch.tensor([value], device=self._wire)).min())

    def _gather(self, part: Tensor) -> Tensor:
        parts = part.new_empty(self.size, *part.shape)
        dist.all_gather(list(parts), part)
        return parts


def _meet_on_this_host(path: str, rank: int, size: int) -> Store:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    return FileStore(path, size)


def _meet_across_hosts(url: str, rank: int, size: int) -> Store:
    """At tcp://HOST:PORT/DESCRIPTOR, a listening socket that rank 0 has inherited.

    Left to open its own, torch would listen on every interface.
    """
    parts, leads = urlsplit(url), rank == 0
    assert parts.hostname
    assert parts.port
    listener = int(parts.path.lstrip("/")) if leads else None
    return TCPStore(parts.hostname, parts.port, size, leads, master_listen_fd=listener)
