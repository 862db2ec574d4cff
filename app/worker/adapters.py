"""Brings the adapters that the scheduler asks for to the device, and tells tokens theirs."""

import numpy as np

from ..ops.base import Ints, Limits
from ..ops.lora import Lora, PackedAdapter
from ..protocol import NO_ADAPTER, StepPlan
from .sampler import SCORED_TOKENS


class Adapters:
    def __init__(self, lora: Lora, packed: list[PackedAdapter], room: int, limits: Limits) -> None:
        """At most `room` are on the device at once."""
        self._lora, self._packed = lora, packed
        self._loaded = [NO_ADAPTER] * min(room, len(packed))  # by adapter_index
        size, modules = max(len(each.weights) for each in packed), len(packed[0].index)
        max_tokens = max(limits.tokens, limits.sequences, SCORED_TOKENS)
        lora.allocate(len(self._loaded), size, modules, max_tokens)
        self.bytes = lora.weights.nbytes
        self._of_sequences = np.full(limits.sequences, NO_ADAPTER, np.int32)

    def update(self, plan: StepPlan) -> None:
        for admission in plan.admissions:
            adapter, at = admission.adapter, admission.adapter_index
            self._of_sequences[admission.seq_index] = at
            if adapter != NO_ADAPTER and self._loaded[at] != adapter:
                self._lora.load(at, self._packed[adapter])
                self._loaded[at] = adapter

    def plan_forward(self, seq_indices: Ints) -> None:
        """Takes each token's seq_index."""
        self._of_tokens = self._of_sequences[seq_indices]
        self._lora.plan(self._of_tokens)

    def plan_logits(self, sources: Ints) -> None:
        """For these tokens of the last forward pass."""
        self._lora.plan(self._of_tokens[sources])
