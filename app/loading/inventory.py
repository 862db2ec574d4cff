"""Puts new weights at the addresses of the old ones, where CUDA graphs look for them.

The model is built a second time by the same code, so whatever a family or a format derives from
its weights is derived again. Each part is copied over its original and freed as soon as it exists.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..ops.base import Ops
from ..ops.lora import AdaptedLinear, Lora
from ..sharding.group import Group
from .checkpoint import Checkpoint

T = TypeVar("T")
Leaf = Tensor | float | str  # a graph has the floats and the choices of kernel built in

_PACKAGE = __name__.split(".")[0]
_LARGE_BYTES = 2**20


class Inventory:
    """A model's tensors and constants, part by part, in the order in which they were built."""

    checks_only = False  # then large matrices need not be read

    def __init__(self, in_background: bool = False) -> None:
        """Large matrices may reach a GPU `in_background`. The caller then waits for `transfers`."""
        self.in_background = in_background
        self.parts: list[list[Leaf]] = []
        self._seen: dict[int, object] = {}  # kept alive, so that no id is used twice

    def add(self, name: str, part: T) -> T:
        self.parts.append(list(self._leaves(part)))
        return part

    def finish(self, models: object) -> None:
        """With whatever else the models hold, such as norms."""
        self.add("a norm, a scale or a vision tower", models)
        self._seen.clear()

    def large_tensors(self) -> list[Tensor]:
        leaves = (leaf for part in self.parts[:-1] for leaf in part)
        return [x for x in leaves if isinstance(x, Tensor) and x.nbytes >= _LARGE_BYTES]

    def _leaves(self, value: object) -> Iterator[Leaf]:
        if isinstance(value, float | bool | str):
            yield value
        elif isinstance(value, AdaptedLinear):
            yield from self._leaves(value.base)
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            if isinstance(value, Tensor):
                yield value
            for member in _members(value):
                yield from self._leaves(member)


class Untracked(Inventory):
    """For weights that will not be overwritten."""

    def add(self, name: str, part: T) -> T:
        return part


class Rehearsal(Inventory):
    """Raises NotImplementedError unless what is built can take the places of the `original`."""

    checks_only = True

    def __init__(self, original: Inventory) -> None:
        super().__init__()
        self._originals = iter(original.parts)

    def add(self, name: str, part: T) -> T:
        olds, news = next(self._originals, []), list(self._leaves(part))
        if len(olds) != len(news) or not all(map(_alike, olds, news)):
            raise NotImplementedError(
                f"The new weights differ in the format or the constants of {name}, "
                "which running workers cannot change."
            )
        for old, new in zip(olds, news, strict=True):
            if isinstance(old, Tensor) and isinstance(new, Tensor) and new is not old:
                self._take(old, new)
                if not new.is_mkldnn:
                    new.data = old  # frees it, whoever holds it
        return part

    def _take(self, old: Tensor, new: Tensor) -> None: ...


class Overwrite(Rehearsal):
    checks_only = False

    def _take(self, old: Tensor, new: Tensor) -> None:
        old.copy_(new)


def _members(value: Any) -> Iterable[object]:
    match value:
        case Ops() | Lora() | Group() | Checkpoint():  # shared by the parts, and hold no weights
            return ()
        case list() | tuple():
            return value
        case dict():
            return value.values()
        case partial():
            return value.func, *value.args, *value.keywords.values()
        case MethodType():
            return (value.__self__,)
        case FunctionType():
            return *(cell.cell_contents for cell in value.__closure__ or ()), value.__defaults__
        case torch.nn.Module():
            return *value.parameters(), *value.buffers()
    kind = type(value)  # a spec has the checkpoint's names, and is compared before any loading
    is_part = kind.__module__.startswith(f"{_PACKAGE}.") and not kind.__name__.endswith("Spec")
    return getattr(value, "__dict__", {}).values() if is_part else ()


def _alike(old: Leaf, new: Leaf) -> bool:
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        return (old.shape, old.dtype) == (new.shape, new.dtype)
    return type(old) is type(new) and bool(old == new)
