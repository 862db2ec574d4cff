"""Brings the adapters that the scheduler asks for to the device, and tells tokens theirs."""

import tempfile
from pathlib import Path

import numpy as np

from ..errors import StartupError
from ..loading.adapters import AdapterLoader
from ..ops.base import Ints, Limits
from ..protocol import NO_ADAPTER, DropAdapter, LoadAdapter, StepPlan
from .sampler import SCORED_TOKENS


class Adapters:
    def __init__(self, loader: AdapterLoader, room: int, limits: Limits) -> None:
        """At most `room` are on the device at once."""
        self.loader, self._lora = loader, (lora := loader.lora)
        self.packed = packed = dict(enumerate(loader.finish()))  # by number
        room = room if loader.reserved_size else min(room, len(packed))
        self._loaded = [NO_ADAPTER] * room  # by adapter_index
        size = max([loader.reserved_size, *(len(each.weights) for each in packed.values())])
        max_tokens = max(limits.tokens, limits.sequences, SCORED_TOKENS)
        lora.allocate(room, size, len(loader.modules), max_tokens)
        self.bytes = lora.weights.nbytes
        self._of_sequences = np.full(limits.sequences, NO_ADAPTER, np.int32)

    def run(self, command: LoadAdapter | DropAdapter) -> None:
        """No number comes twice, so what the device holds of a dropped adapter is never read."""
        if isinstance(command, DropAdapter):
            self.packed.pop(command.number, None)
            return
        name, folder = command.name, ""
        try:
            with tempfile.TemporaryDirectory() as folder:
                for file, content in command.files.items():
                    Path(folder, file).write_bytes(content)
                self.packed[command.number] = self.loader.pack(name, Path(folder), command.vetted)
        except StartupError as error:
            raise StartupError(str(error).replace(folder, command.folder)) from None
        except OSError as error:
            raise StartupError(f"Cannot copy the adapter {name}: {error.strerror}.") from None

    def update(self, plan: StepPlan) -> None:
        for admission in plan.admissions:
            adapter, at = admission.adapter, admission.adapter_index
            self._of_sequences[admission.seq_index] = at
            if adapter != NO_ADAPTER and self._loaded[at] != adapter:
                self._lora.load(at, self.packed[adapter])
                self._loaded[at] = adapter

    def plan_forward(self, seq_indices: Ints) -> None:
        """Takes each token's seq_index."""
        self._of_tokens = self._of_sequences[seq_indices]
        self._lora.plan(self._of_tokens)

    def plan_logits(self, sources: Ints) -> None:
        """For these tokens of the last forward pass."""
        self._lora.plan(self._of_tokens[sources])
