"""What a worker knows about the running sequences, each under its seq_index."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..models.batch import Chunks, Packing, pack
from ..ops.base import DRAW, Ints, Limits, Ops
from ..ops.tiles import unroll
from ..protocol import Sampling, StepPlan
from .storage import lazy_zeros

NO_LOGPROBS = -1
Biases = NDArray[np.void]
_BIAS = np.dtype([("token", np.int64), ("amount", np.float32)])


class TableView(NamedTuple):
    """How some layers read a cache group's block table."""

    group: int = 0
    window: int = 0
    stride: int = 1  # see Storage


class TokenTable:
    def __init__(self, ops: Ops, limits: Limits, block_tables: Ints) -> None:
        self._ops, self.block_tables = ops, block_tables  # [cache group, seq_index, table index]
        # On the device, so that a sampled token feeds the next step without a trip to the host.
        shape = limits.sequences + 1, limits.context + 1
        self.tokens = lazy_zeros(shape, torch.int32, ops.device)
        self.spare_cell = limits.sequences * shape[1]  # for what is drawn but not wanted

    def set_tokens(
        self, seq_indices: list[int], tokens: list[list[int]], starts: list[int] | int = 0
    ) -> None:
        owners, positions = unroll(np.array(list(map(len, tokens)), np.int32))
        firsts = np.array(seq_indices, np.int32) * self.tokens.shape[1] + np.array(starts, np.int32)
        cells = firsts[owners] + positions
        values = np.fromiter(chain.from_iterable(tokens), np.int32)
        device_cells, device_values = self._ops.upload(np.stack([cells, values]))
        self.tokens.view(-1)[device_cells] = device_values

    def pack(self, chunks: Chunks, views: Sequence[TableView]) -> list[Packing]:
        seq_indices, starts, counts = np.array(chunks[:3], np.int32)
        tables, size = self.block_tables, self._ops.block_size
        return [
            pack(seq_indices, starts, counts, tables[group], size, window, stride)
            for group, window, stride in views
        ]

    def cells(self, packing: Packing) -> Ints:
        """Where each token lies in the flattened table."""
        return packing.seq_indices * self.tokens.shape[1] + packing.spans.positions


class SequenceTable(TokenTable):
    """With each sequence's sampling settings."""

    def __init__(self, ops: Ops, limits: Limits, vocab_size: int, cache_groups: int) -> None:
        shape = cache_groups, limits.sequences, -(-limits.context // ops.block_size)
        super().__init__(ops, limits, np.zeros(shape, np.int32))
        self._vocab_size = vocab_size
        self.draws = np.zeros(limits.sequences, DRAW)
        self.prompt_lens = np.zeros(limits.sequences, np.int32)
        self.adjusted_until = np.zeros(limits.sequences, np.int32)  # a position
        self.top_logprobs = np.full(limits.sequences, NO_LOGPROBS, np.int32)
        self.sampling = [Sampling()] * limits.sequences
        self.biases = [_biases(Sampling(), 0)] * limits.sequences

    def update(self, plan: StepPlan) -> None:
        for seq_index, group, first, blocks in plan.new_blocks:
            self.block_tables[group, seq_index, first : first + len(blocks)] = blocks
        for admission in plan.admissions:
            at, s = admission.seq_index, admission.sampling
            key = np.array([s.noise_key], np.uint64).view(np.int32)
            self.draws[at] = *key, 0, s.top_k, s.temperature, s.top_p, s.min_p, s.typical_p
            self.prompt_lens[at], self.sampling[at] = admission.prompt_len, s
            for_a_while = admission.prompt_len + s.min_tokens if s.min_tokens else 0
            always = s.logit_bias or has_penalties(s)
            self.adjusted_until[at] = self.tokens.shape[1] if always else for_a_while
            self.top_logprobs[at] = NO_LOGPROBS if s.logprobs is None else s.logprobs
            self.biases[at] = _biases(s, self._vocab_size)
        if plan.admissions:
            admitted = [admission.seq_index for admission in plan.admissions]
            self.set_tokens(admitted, [a.tokens for a in plan.admissions])


def has_penalties(sampling: Sampling) -> bool:
    return bool(
        sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
    )


def _biases(sampling: Sampling, vocab_size: int) -> tuple[Biases, Biases]:
    """What to add to the logits after `min_tokens`, and before."""
    bans = dict.fromkeys(sampling.stop_ids if sampling.min_tokens else (), -np.inf)
    later, early = (
        np.array([item for item in bias.items() if item[0] < vocab_size], _BIAS)
        for bias in (sampling.logit_bias, sampling.logit_bias | bans)
    )
    return later, early
