"""What a worker knows about the running sequences, each in a fixed row."""

from itertools import chain

import numpy as np
import torch

from ..protocol import Admission, Sampling, StepPlan
from .ops.base import DRAW, Limits, Ops
from .ops.tiles import unroll


class Rows:
    def __init__(self, ops: Ops, limits: Limits) -> None:
        self._ops = ops
        count = limits.sequences
        # On the device, so that a sampled token feeds the next step without a trip to the host.
        self.tokens = torch.zeros(count, limits.context + 1, dtype=torch.int32, device=ops.device)
        self.block_tables = np.zeros((count, -(-limits.context // ops.block_size)), np.int32)
        self.draws = np.zeros(count, DRAW)
        self.prompt_lens = np.zeros(count, np.int32)
        self.sampling = [Sampling()] * count

    def update(self, plan: StepPlan) -> None:
        for row, first, blocks in plan.new_blocks:
            self.block_tables[row, first : first + len(blocks)] = blocks
        if plan.admissions:
            self._admit(plan.admissions)

    def _admit(self, admissions: list[Admission]) -> None:
        for admission in admissions:
            row, s = admission.row, admission.sampling
            key = np.array([s.noise_key], np.uint64).view(np.int32)
            self.draws[row] = *key, 0, s.top_k, s.temperature, s.top_p, s.min_p, s.typical_p
            self.prompt_lens[row], self.sampling[row] = admission.prompt_len, s
        rows = np.array([admission.row for admission in admissions], np.int32)
        owners, positions = unroll(np.array([len(a.tokens) for a in admissions], np.int32))
        tokens = np.fromiter(chain.from_iterable(a.tokens for a in admissions), np.int32)
        cells = rows[owners] * self.tokens.shape[1] + positions
        device_cells, device_tokens = self._ops.upload(np.stack([cells, tokens]))
        self.tokens.view(-1)[device_cells] = device_tokens
