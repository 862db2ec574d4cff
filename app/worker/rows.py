"""What a worker knows about the running sequences, each in a fixed row."""

from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray

from ..models.batch import Packing, pack
from ..ops.base import DRAW, Limits, Ops
from ..ops.tiles import unroll
from ..protocol import Sampling, StepPlan

NO_LOGPROBS = -1
Biases = NDArray[np.void]
_BIAS = np.dtype([("token", np.int64), ("amount", np.float32)])


class TokenRows:
    def __init__(self, ops: Ops, limits: Limits) -> None:
        self._ops = ops
        count = limits.sequences
        # On the device, so that a sampled token feeds the next step without a trip to the host.
        shape = count + 1, limits.context + 1
        self.tokens = torch.zeros(shape, dtype=torch.int32, device=ops.device)
        self.spare_cell = count * shape[1]  # for what is drawn but not wanted
        self.block_tables = np.zeros((count, -(-limits.context // ops.block_size)), np.int32)

    def set_blocks(self, row: int, first: int, blocks: list[int]) -> None:
        self.block_tables[row, first : first + len(blocks)] = blocks

    def set_tokens(
        self, rows: list[int], tokens: list[list[int]], starts: list[int] | int = 0
    ) -> None:
        owners, positions = unroll(np.array(list(map(len, tokens)), np.int32))
        firsts = np.array(rows, np.int32) * self.tokens.shape[1] + np.array(starts, np.int32)
        cells = firsts[owners] + positions
        values = np.fromiter(chain.from_iterable(tokens), np.int32)
        device_cells, device_values = self._ops.upload(np.stack([cells, values]))
        self.tokens.view(-1)[device_cells] = device_values

    def pack(self, rows: list[int], starts: list[int], counts: list[int]) -> Packing:
        chunks = np.array([rows, starts, counts], np.int32)
        return pack(chunks[0], chunks[1], chunks[2], self.block_tables, self._ops.block_size)


class Rows(TokenRows):
    """With each sequence's sampling settings."""

    def __init__(self, ops: Ops, limits: Limits, vocab_size: int) -> None:
        super().__init__(ops, limits)
        self._vocab_size = vocab_size
        self.draws = np.zeros(limits.sequences, DRAW)
        self.prompt_lens = np.zeros(limits.sequences, np.int32)
        self.adjusted_until = np.zeros(limits.sequences, np.int32)  # a position
        self.top_logprobs = np.full(limits.sequences, NO_LOGPROBS, np.int32)
        self.sampling = [Sampling()] * limits.sequences
        self.biases = [_biases(Sampling(), 0)] * limits.sequences

    def update(self, plan: StepPlan) -> None:
        for row, first, blocks in plan.new_blocks:
            self.set_blocks(row, first, blocks)
        for admission in plan.admissions:
            row, s = admission.row, admission.sampling
            key = np.array([s.noise_key], np.uint64).view(np.int32)
            self.draws[row] = *key, 0, s.top_k, s.temperature, s.top_p, s.min_p, s.typical_p
            self.prompt_lens[row], self.sampling[row] = admission.prompt_len, s
            for_a_while = admission.prompt_len + s.min_tokens if s.min_tokens else 0
            always = s.logit_bias or has_penalties(s)
            self.adjusted_until[row] = self.tokens.shape[1] if always else for_a_while
            self.top_logprobs[row] = NO_LOGPROBS if s.logprobs is None else s.logprobs
            self.biases[row] = _biases(s, self._vocab_size)
        if plan.admissions:
            self.set_tokens([a.row for a in plan.admissions], [a.tokens for a in plan.admissions])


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
