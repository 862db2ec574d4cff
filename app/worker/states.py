"""A model's recurrent states, which lie in the same blocks as its keys and values."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..models.batch import Chunks
from ..ops.base import Ints, Ops
from ..ops.recurrent import StateShape, StateSpans
from ..protocol import StepPlan

_AT_ITS_START = np.iinfo(np.int32).max


class States:
    def __init__(self, ops: Ops, shape: StateShape, block_tables: Ints) -> None:
        self._ops, self._block_tables = ops, block_tables
        self.recurrence = ops.recurrence(shape)
        self._blocks = np.zeros((shape.sequences, self.recurrence.blocks), np.int32)
        self._bases = np.zeros(shape.sequences, np.int32)

    def attach(self, memory: Tensor) -> None:
        self._memory = memory
        self._was_state = np.zeros(memory.shape[1], bool)
        self._was_state[0] = True  # trial steps put everything there

    def update(self, plan: StepPlan, copies: bool) -> None:
        """Before the block tables get the plan. Without `copies`, sequences must start at 0."""
        count, upload = self.recurrence.blocks, self._ops.upload
        for admission in plan.admissions:
            self._blocks[admission.seq_index] = admission.state[:count] or 0
            self._bases[admission.seq_index] = _AT_ITS_START
            self._was_state[admission.state] = True
        for source, target in plan.state_copies if copies else ():
            both = upload(np.array(source[:count] + target[:count], np.int32))
            self.recurrence.copy(self._memory, *both.chunk(2))
            self._was_state[target] = True

        # Attention multiplies what it does not need by zero, and a state's bytes may read as NaN.
        stale = []
        for seq_index, group, first, blocks in plan.new_blocks:
            self._block_tables[group, seq_index, first + len(blocks) :] = blocks[-1]
            stale += [block for block in blocks if self._was_state[block]]
        if stale:
            self._was_state[stale] = False
            self._memory.view(torch.int64).index_fill_(1, upload(np.array(stale)), 0)

    def plan(self, chunks: Chunks, cu_seqlens: Ints, drafts: Sequence[int]) -> Ints:
        """Returns what to `commit` if the step runs."""
        seq_indices, starts, counts = np.array(chunks[:3], np.int32)
        confirmed, stride = starts + counts, self.recurrence.stride
        if drafts:
            confirmed -= np.array(drafts, np.int32)
        bases, commits = np.minimum(self._bases[seq_indices], starts), confirmed // stride * stride
        blocks = self._blocks[seq_indices]
        self.recurrence.plan(StateSpans(cu_seqlens, starts, bases, commits, blocks))
        return np.stack([seq_indices, commits])

    def commit(self, planned: Ints) -> None:
        self._bases[planned[0]] = planned[1]
