"""A step's tokens, packed without padding, as the model sees them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..ops.base import Attention, Ints, Spans
from ..ops.recurrent import Recurrence
from ..ops.tiles import unroll


class Chunks(NamedTuple):
    """Chunk i is `counts[i]` tokens of sequence `seq_indices[i]`, from `starts[i]` on."""

    seq_indices: Sequence[int] = ()
    starts: Sequence[int] = ()
    counts: Sequence[int] = ()
    scored: Sequence[int] = ()  # the chunks that need logits for every token


class Rotary(NamedTuple):
    """RoPE for tokens whose angles do not follow from their positions in the cache."""

    table: Tensor
    rows: Tensor  # of each token


class ImageTokens(NamedTuple):
    mask: Tensor  # [token, 1]
    # Where the mask is set, the first are the model's input, and the others add to the outputs
    # of its first layers (deepstack).
    embeddings: Sequence[Tensor]
    stand_in_id: int  # the token whose embeddings for each layer they take


class LayerCache(NamedTuple):
    blocks: Tensor
    slots: Tensor  # where each token's key and value go: block * block size + offset, or -1
    attention: Attention  # planned for this step
    rotary: Rotary | None = None


class LayerState(NamedTuple):
    memory: Tensor  # the whole pool
    slots: Tensor  # -1 for padding tokens
    recurrence: Recurrence  # planned for this step
    layer: int  # among the recurrent ones


@dataclass(frozen=True)
class Batch:
    token_ids: Tensor
    positions: Tensor
    caches: Sequence[LayerCache]  # for each of the model's `cached_layers`
    cross_attention: Attention | None = None
    # A graph could not follow these from step to step, so only other models may read them.
    chunks: Chunks = Chunks()  # noqa: RUF009
    history: Tensor | None = None  # every sequence's tokens, by seq_index
    states: Sequence[LayerState] = ()  # for each of the model's `recurrent_layers`
    images: ImageTokens | None = None
    previous: Tensor | None = None  # for a draft head: the hidden state before each token


@dataclass(frozen=True)
class Packing:
    """The host's side of a Batch, for one cache group."""

    spans: Spans
    seq_indices: Ints  # of each token
    slots: Ints


def pack(
    seq_indices: Ints,
    starts: Ints,
    counts: Ints,
    block_tables: Ints,
    block_size: int,
    window: int = 0,
    stride: int = 1,
) -> Packing:
    chunks, offsets = unroll(counts)
    positions, key_counts = starts[chunks] + offsets, starts + counts
    cu_seqlens = np.zeros(len(counts) + 1, np.int32)
    counts.cumsum(out=cu_seqlens[1:])
    tables = block_tables[seq_indices, : -(-key_counts.max() // block_size)]
    if stride > 1:
        tables *= stride
    slots = tables[chunks, positions // block_size] * block_size + positions % block_size
    spans = Spans(cu_seqlens, positions, key_counts, tables, window)
    return Packing(spans, seq_indices[chunks], slots)
