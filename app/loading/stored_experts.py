"""The same matrix of several experts, in the two ways that checkpoints store it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..errors import StartupError
from ..ops.base import Ops
from ..ops.quantized import Quantized
from .quant.source import StoredLayer

Views = Tensor | list[Tensor]  # of a file, by expert

_LARGE_BYTES = 2**24  # larger matrices travel one by one, so that little memory is pinned


@dataclass(frozen=True)
class StoredExperts(StoredLayer, ABC):
    ops: Ops
    count: int  # in the layer
    experts: range  # the ones to read

    @abstractmethod
    def views(self, part: str, *shape: int, dtype: torch.dtype | None = None) -> Views:
        """Each expert's tensor, checked and still on disk."""

    def read(self, part: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        views = self.views(part, *shape, dtype=dtype)
        stored = {views.dtype} if isinstance(views, Tensor) else {view.dtype for view in views}
        sent = stored.pop() if len(stored) == 1 else torch.float32  # the device widens floats
        stack = torch.empty(len(views), *shape, dtype=sent, device=self.device)
        load_each(self.ops, views, stack)
        return stack if dtype else stack.float()


class SeparateExperts(StoredExperts):
    """A module for each expert. The projection's name has {} for the index."""

    def name(self, part: str) -> str:
        return self._name(self.experts.start, part)

    def views(self, part: str, *shape: int, dtype: torch.dtype | None = None) -> Views:
        names = (self._name(expert, part) for expert in self.experts)
        return [self.checkpoint.tensor(name, *shape, dtype=dtype) for name in names]

    def each(self, read: Callable[[StoredLayer], Quantized]) -> Quantized:
        modules = (replace(self.projection, name=self._module(expert)) for expert in self.experts)
        matrices = [
            read(StoredLayer(module, self.checkpoint, self.prefix, self.device))
            for module in modules
        ]
        return replace(
            matrices[0],
            codes=torch.stack([matrix.codes for matrix in matrices]),
            scales=torch.stack([matrix.scales for matrix in matrices]),
            zeros=torch.stack([matrix.zeros for matrix in matrices]),
        )

    def _module(self, expert: int) -> str:
        return self.projection.name.format(expert)

    def _name(self, expert: int, part: str) -> str:
        return self.checkpoint.resolve(f"{self._module(expert)}.{part}", self.prefix)


class FusedExperts(StoredExperts):
    """One tensor for all experts. The projection's name is the weights', and starts the others."""

    def name(self, part: str) -> str:
        suffix = part.removeprefix("weight") if part.startswith("weight") else f"_{part}"
        return self.checkpoint.resolve(self.projection.name + suffix, self.prefix)

    def raw(self, part: str) -> Tensor:
        first: Tensor = torch.atleast_1d(super().raw(part))[0]
        return first.T if self.projection.transposed and first.dim() == 2 else first

    def views(self, part: str, *shape: int, dtype: torch.dtype | None = None) -> Views:
        name = self.name(part)
        if math.prod(shape) == 1 and (shared := super().raw(part)).numel() == 1:  # an FP8 scale
            stored = self.checkpoint.tensor(name, *shared.shape, dtype=dtype)
            stored = stored.expand(self.count, *shape)
        elif self.projection.transposed and len(shape) == 2:
            stored = self.checkpoint.tensor(name, self.count, *shape[::-1], dtype=dtype).mT
        else:
            stored = self.checkpoint.tensor(name, self.count, *shape, dtype=dtype)
        return stored[self.experts.start : self.experts.stop]

    def each(self, read: Callable[[StoredLayer], Quantized]) -> Quantized:
        raise StartupError(
            f"The tensor {self.name('weight')} holds all experts, but Tailrace reads this format "
            "only with a module for each; use the original model, with --quantize."
        )


def cut_each(views: Views, outputs: slice, inputs: slice) -> Views:
    if isinstance(views, Tensor):
        return views[:, outputs, inputs]
    return [view[outputs, inputs] for view in views]


def load_each(ops: Ops, views: Views, stack: Tensor) -> None:
    """Copy from the mapped file to each expert's place on the device."""
    first = views[0]
    if first.dim() == 2 and first.stride(0) < first.stride(1) and not stack.is_cpu:
        staged = stack.new_empty(first.T.shape)  # the device transposes far faster than the host
        for view, target in zip(views, stack, strict=True):
            ops.load(view.T, staged)
            target.copy_(staged.T)
    elif isinstance(views, Tensor) or first.nbytes <= _LARGE_BYTES:
        ops.load(views, stack)
    else:
        for view, target in zip(views, stack, strict=True):
            ops.load(view, target)
