"""A rank's side of new weights, sleep and waking."""

from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor

from ..errors import StartupError, first_line
from ..models.spec import ModelSpec
from ..protocol import (
    ApplyTensors,
    JoinTrainer,
    ReceiveTensors,
    ReplaceWeights,
    Sleep,
    Update,
    Wake,
)
from .startup import LoadedModel
from .trainer_group import TrainerGroup


class Updates:
    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self._group: TrainerGroup | None = None
        # A trainer's tensors stay in host memory, since its next update may bring only some.
        self._applied: dict[str, Tensor] = {}
        self._incoming: dict[str, Tensor] = {}
        self._tied: list[str] = []  # the applied names that stand for one table

    def run(self, command: Update) -> None:
        match command:
            case ReplaceWeights(folder):
                self._model.replace_weights(Path(folder))
                self._applied, self._incoming = {}, {}
            case JoinTrainer():
                self._join(command)
            case ReceiveTensors():
                self._receive(command)
            case ApplyTensors():
                self._apply()
            case Sleep(level):
                self._model.sleep(level)
                if level > 1:
                    self._applied = {}
            case Wake(parts):
                self._model.wake(parts)

    def _join(self, command: JoinTrainer) -> None:
        self._group = None
        try:
            self._group = TrainerGroup(command, self._model.start.rank)
        except (OSError, RuntimeError, ValueError) as error:
            raise StartupError(f"Cannot join the trainer's group: {first_line(error)}") from None

    def _receive(self, command: ReceiveTensors) -> None:
        if not self._group:
            raise StartupError("This worker is new; call /init_weight_transfer_engine again.")
        if not command.continues:
            self._incoming = {}
        try:
            tensors = list(map(self._room_for, command.names, command.dtypes, command.shapes))
            self._group.receive(tensors, command.group_bytes)
            torch.cuda.empty_cache()  # a trainer on this GPU may need the buffer's room
        except RuntimeError as error:
            self._group, self._incoming = None, {}
            raise StartupError(f"The tensors did not arrive: {first_line(error)}") from None
        self._incoming.update(zip(command.names, tensors, strict=True))

    def _apply(self) -> None:
        incoming, self._incoming = self._incoming, {}
        if not incoming:
            raise StartupError("This worker is new, and has none of the tensors; send them again.")
        stale = self._tied if self._tied_tables(incoming) else []
        tensors = {name: kept for name, kept in self._applied.items() if name not in stale}
        self._model.replace_weights(tensors=tensors | incoming)
        self._applied = tensors | incoming
        self._tied = self._tied_tables(self._applied)
        if len(self._tied) == 2 and not torch.equal(*map(self._applied.__getitem__, self._tied)):
            self._tied = []  # they are not tied after all

    def _tied_tables(self, names: Collection[str]) -> list[str]:
        """`state_dict` has a tied table under two names, and `named_parameters` under one."""
        spec = self._model.identity.spec
        if not (isinstance(spec, ModelSpec) and spec.tied_head):
            return []
        endings = f".{spec.names.embedding}.weight", f".{spec.names.head}.weight"
        return [name for name in names if f".{name}".endswith(endings)]

    def _room_for(self, name: str, dtype_name: str, shape: list[int]) -> Tensor:
        """That of the last update, so that the host holds one copy, in pages it has already."""
        dtype, old = getattr(torch, dtype_name), self._applied.pop(name, None)
        if old is not None and old.dtype == dtype and list(old.shape) == shape:
            return old
        return torch.empty(shape, dtype=dtype)
