"""A step's tokens, packed without padding, as the model sees them."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ..ops.base import Attention, Ints, Spans
from ..ops.tiles import unroll


@dataclass(frozen=True)
class Batch:
    token_ids: Tensor
    positions: Tensor
    slots: Tensor  # where each token's key and value go: block * block size + offset, or -1
    cache: list[Tensor]
    attention: Attention
    cross_attention: Attention | None = None


@dataclass(frozen=True)
class Packing:
    """The host's side of a Batch."""

    spans: Spans
    rows: Ints  # of each token, in the token table
    slots: Ints


def pack(rows: Ints, starts: Ints, counts: Ints, block_tables: Ints, block_size: int) -> Packing:
    seqs, places = unroll(counts)
    positions, key_counts = starts[seqs] + places, starts + counts
    cu_seqlens = np.zeros(len(counts) + 1, np.int32)
    counts.cumsum(out=cu_seqlens[1:])
    tables = block_tables[rows, : -(-key_counts.max() // block_size)]
    slots = tables[seqs, positions // block_size] * block_size + positions % block_size
    return Packing(Spans(cu_seqlens, positions, key_counts, tables), rows[seqs], slots)
