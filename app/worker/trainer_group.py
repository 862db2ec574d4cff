"""Receives the tensors that a trainer broadcasts, in the layout of vLLM's weight transfer."""

import pickletools
import socket
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from ..loading.transfer import transfers
from ..protocol import NCCL_ID_BYTES, JoinTrainer
from .nccl import Communicator

_ALIGNMENT = 16  # of each tensor in a packed stream, in bytes
_JOIN_TIMEOUT = timedelta(seconds=30)
_BROADCAST_TIMEOUT = timedelta(minutes=5)
_NCCL_ID_KEY = "broadcast_from/0/0"  # where vLLM's trainer leaves it in the store

Broadcast = Callable[[Tensor], object]
Chunk = list[tuple[int, Tensor]]  # one broadcast: the bytes to fill, by their offsets in it


class TrainerGroup:
    """It lies outside the process group that the ranks have among themselves."""

    def __init__(self, join: JoinTrainer, rank: int) -> None:
        self._chunk_bytes = join.chunk_bytes // _ALIGNMENT * _ALIGNMENT
        self._device = "cuda" if join.backend == "nccl" else "cpu"
        meet = _join_nccl if join.backend == "nccl" else _join_gloo
        self._broadcast = meet(join, join.rank_offset + rank)

    def receive(self, tensors: Sequence[Tensor], group_bytes: int) -> None:
        """Fill these tensors, which are on the host."""
        as_bytes = [tensor.view(-1).view(torch.uint8) for tensor in tensors]
        if self._chunk_bytes and not group_bytes:
            chunks = _cut_into_chunks(as_bytes, self._chunk_bytes)
        else:
            chunks = _group_into_chunks(as_bytes, group_bytes or -1)
        sizes = [chunk[-1][0] + len(chunk[-1][1]) for chunk in chunks]
        buffer = torch.empty(max(sizes, default=0), dtype=torch.uint8, device=self._device)
        for chunk, size in zip(chunks, sizes, strict=True):
            self._broadcast(buffer[:size])
            _unpack(buffer, chunk)


def _cut_into_chunks(tensors: Sequence[Tensor], size: int) -> list[Chunk]:
    """The tensors lie end to end, each aligned, and one may straddle chunks."""
    chunks, used = list[Chunk](), size
    for rest in tensors:
        while len(rest):
            if used == size:
                chunks.append([])
                used = 0
            piece, rest = rest[: size - used], rest[size - used :]
            chunks[-1].append((used, piece))
            used += len(piece) + -len(piece) % _ALIGNMENT
    return chunks


def _group_into_chunks(tensors: Sequence[Tensor], size: int) -> list[Chunk]:
    """A chunk takes whole tensors, with no gaps, until it exceeds the size."""
    chunks, used = list[Chunk](), size + 1
    for tensor in tensors:
        if used > size:
            chunks.append([])
            used = 0
        chunks[-1].append((used, tensor))
        used += len(tensor)
    return chunks


def _unpack(buffer: Tensor, chunk: Chunk) -> None:
    if buffer.is_cpu:
        for offset, piece in chunk:
            piece.copy_(buffer[offset : offset + len(piece)])
        return
    for offset, piece in chunk:
        transfers(buffer.device).download(buffer[offset : offset + len(piece)], piece)
    transfers(buffer.device).wait()


def nccl_id_in(stored: bytes) -> bytes:
    """vLLM's trainer stores it as a pickle, which is only scanned: loading one can run code."""
    for _, value, _ in pickletools.genops(stored):
        if isinstance(value, bytes) and len(value) == NCCL_ID_BYTES:
            return value
    raise ValueError("its store holds no NCCL id")


def _open_store(join: JoinTrainer) -> TCPStore:
    return TCPStore(join.host, join.port, join.world_size, timeout=_JOIN_TIMEOUT)


def _join_nccl(join: JoinTrainer, rank: int) -> Broadcast:
    """vLLM's trainer has a bare communicator, and no process group of torch's."""
    nccl_id = join.nccl_id or nccl_id_in(_open_store(join).get(_NCCL_ID_KEY))
    communicator = Communicator(join.world_size, nccl_id, rank)
    communicator.sum(torch.zeros(1, device="cuda"))  # its handshake
    torch.cuda.current_stream().synchronize()
    return lambda tensor: communicator.broadcast(tensor, 0)


def _join_gloo(join: JoinTrainer, rank: int) -> Broadcast:
    """It listens only on the address that leads to the trainer."""
    store = _open_store(join)
    routes = socket.getaddrinfo(join.host, join.port, type=socket.SOCK_DGRAM)
    family, kind, _, _, address = routes[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # which sends nothing
        own_address = probe.getsockname()[0]
    gloo: Any = dist.ProcessGroupGloo  # its stubs are incomplete
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(own_address)], _JOIN_TIMEOUT
    group = gloo(store, rank, join.world_size, options)
    from_trainer = dist.BroadcastOptions()
    from_trainer.rootRank, from_trainer.timeout = 0, _BROADCAST_TIMEOUT
    return lambda tensor: group.broadcast([tensor], from_trainer).wait()
