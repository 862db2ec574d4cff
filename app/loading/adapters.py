"""Reads LoRA adapters, and cuts them as the model's matmuls are cut."""

import contextlib
import math
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import StartupError
from ..ops.base import Ops
from ..ops.host_copy import copy_threads
from ..ops.lora import AdaptedLinear, PackedAdapter, Targets, padded
from ..ops.threads import torch_threads
from ..protocol import Start
from ..sharding.layers import Linear, Outputs, Projection
from .adapter_config import AdapterConfig
from .checkpoint import Checkpoint
from .files import ADAPTER_FILE, find_weights
from .model_config import ModelConfig
from .served import about_adapter, local_model, other_base
from .unread import IMAGE_TOWER_NAME, is_harmless

_PEFT_PREFIX = "base_model.model."
_LINEAR, _EMBEDDING = ("lora_A.weight", "lora_B.weight"), ("lora_embedding_A", "lora_embedding_B")
_OTHER_BASE = "so it was made for another base model"
_COMPARED_ROWS, _COMPARED_COLUMNS = 4096, 32
_RANKS = {"cuda": 16, "cpu": 64}  # a CPU's room costs no memory until it is used

Matrices = tuple[Tensor, ...]  # A and B, or none if the adapter leaves a module alone


class _Sample(NamedTuple):
    """The start of each row of a large matrix."""

    shape: torch.Size
    columns: Tensor

    @classmethod
    def of(cls, matrix: Tensor) -> Self:
        return cls(matrix.shape, matrix[:, :_COMPARED_COLUMNS].to(torch.float32, copy=True))

    def matches(self, matrix: Tensor) -> bool:
        """But for rounding to 16 bits."""
        return matrix.shape == self.shape and self.of(matrix).columns.allclose(
            self.columns, 2**-7, 1e-7
        )


class _Adapter:
    def __init__(self, name: str, folder: Path, prefix: str) -> None:
        self.name, self.config = name, AdapterConfig(folder)
        self._file = Checkpoint(folder, find_weights(folder))
        # Where a module lies depends on the class, and on the release of transformers.
        wrappers = re.compile(rf"^(model\.|language_model\.|text_model\.|{re.escape(prefix)})*")
        self._unread = {
            _one_head(wrappers.sub("", stored.removeprefix(_PEFT_PREFIX))): stored
            for stored in self._file.names
        }
        self._stored = dict(self._unread)
        self._pieces: list[Tensor] = []
        self._index: list[tuple[int, int]] = []
        self._size = 0

    def rank(self, projection: Projection, lookup: bool) -> int:
        """0 if it leaves that module alone."""
        module = self._stored_module(projection, lookup)
        return int(self.config.rank(module)) if module else 0

    def read(self, projection: Projection, lookup: bool) -> Matrices:
        """A as [rank, input], and the scaled B as [rank, output]."""
        if not (module := self._stored_module(projection, lookup)):
            if self.config.surely_targets(projection.name):
                raise StartupError(f"It targets {projection.name} but lacks it, {_OTHER_BASE}.")
            return ()
        a, b = map(self._take, _matrix_names(projection, lookup))
        if a.shape[1:] != (projection.inputs,) or b.shape[:-1] != (projection.outputs,):
            raise StartupError(
                f"Its matrices for {module} have shapes {list(a.shape)} and {list(b.shape)}, but "
                f"that module has {projection.inputs} inputs and {projection.outputs} outputs, "
                f"{_OTHER_BASE}."
            )
        if not len(a) == b.shape[1] == (rank := self.config.rank(module)):
            raise StartupError(f"{ADAPTER_FILE} gives {module} rank {rank}, unlike its matrices.")
        return a, b.T.float() * self.config.scale(module)

    def append(self, matrices: Matrices, dtype: torch.dtype) -> None:
        self._index.append((len(matrices[0]) if matrices else 0, self._size))
        for matrix in matrices:
            piece = torch.zeros(len(matrix), padded(matrix.shape[1]), dtype=dtype)
            piece[:, : matrix.shape[1]] = matrix
            self._pieces.append(piece.flatten())
            self._size += piece.numel()

    def check_copy(self, module: str, ours: _Sample | None) -> None:
        """PEFT saves the embedding and the head whole if it adapts either, or they were resized."""
        for name in f"{module}.base_layer.weight", f"{module}.weight":
            copy = self._take(_one_head(name)) if _one_head(name) in self._unread else None
            if ours and copy is not None and not ours.matches(copy):
                raise StartupError(
                    f"It holds other weights for {module} than this model does, {_OTHER_BASE}, "
                    "or it adds tokens; merge it into its base model."
                )

    def skip(self, module: str) -> None:
        self._unread = {k: v for k, v in self._unread.items() if not k.startswith(f"{module}.")}

    def check_spares_tower(self) -> None:
        """Training on text alone leaves B at zero in a tower, which then changes nothing."""
        for name in sorted(filter(IMAGE_TOWER_NAME.search, self._unread.values())):
            if ".lora_A." not in name and self._file.raw(name).any():
                raise StartupError(
                    f"Its tensor {name} changes the vision tower, which takes no adapter here; "
                    "merge it into its base model, or serve text with --language-model-only."
                )

    def pack(self) -> PackedAdapter:
        for name in sorted(self._unread.values()):
            if not is_harmless(name, self._file, ModelConfig({})):
                raise StartupError(
                    f"Tailrace cannot apply its tensor {name}: the model lacks that module, or it "
                    "is one that takes no adapter here, such as an expert or a router."
                )
        if not self._pieces:
            raise StartupError("It adapts none of the modules that read and write text.")
        weights, index = torch.cat(self._pieces), torch.tensor(self._index)
        self._pieces = []
        if not all(map(math.isfinite, weights.aminmax())):
            raise StartupError(f"Its weights are not all finite in {weights.dtype}.")
        return PackedAdapter(weights, index)

    def _stored_module(self, projection: Projection, lookup: bool) -> str:
        """The module's name in the adapter, if that has both its matrices."""
        a, b = map(self._stored.get, _matrix_names(projection, lookup))
        return a.removeprefix(_PEFT_PREFIX).rpartition(".lora_")[0] if a and b else ""

    def _take(self, name: str) -> Tensor:
        self._unread.pop(name, None)
        tensor = self._file.raw(self._stored[name])
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise StartupError(
                f"Its tensor {name} is stored as {tensor.dtype}, which is unsupported."
            )
        return tensor


class _Module(NamedTuple):
    """A module of the model, or one head of it."""

    projection: Projection
    lookup: bool
    cut: Callable[[Tensor, Tensor], Matrices]  # this rank's share of A and B
    width: int


class AdapterLoader:
    """Notes the model's modules while it is built, and from then on packs adapters for them."""

    def __init__(self, start: Start, ops: Ops, prefix: str, adapts_embedding: bool) -> None:
        settings, self._restarted = start.settings, start.findings is not None
        self.lora, self.adapts_embedding = ops.lora(), adapts_embedding
        self._device, self._prefix = ops.device, prefix
        self._max_rank = settings.max_lora_rank
        self._reserved_rank = 0  # in every module, for adapters that come later
        if settings.changes_adapters:
            self._reserved_rank = self._max_rank = self._max_rank or _RANKS[ops.device.type]
        self.reserved_size = 0  # of such an adapter, in values
        self.modules: list[_Module] = []  # by their rows in an adapter's index
        self._untouched: list[_Module] = []
        self._skipped: list[str] = []
        self._samples: dict[str, _Sample | None] = {}  # of the embedding and the head
        self._embedding: tuple[str, _Sample] | None = None
        self._has_tower = False
        self._first: list[_Adapter] = []
        for name, folder in start.adapters.items():
            with about_adapter(name):
                self._first.append(_Adapter(name, Path(folder), prefix))

    def adapt(
        self, linear: Linear, outputs: Sequence[Outputs], inputs: range, lookup: bool = False
    ) -> Linear:
        """`linear` itself, if no adapter can target any of its modules."""

        def cut(cuts: list[range], a: Tensor, b: Tensor) -> Matrices:
            return _cut(a, [inputs]), _cut(b, cuts)

        modules = []
        for projection, parts in groupby(outputs, key=lambda part: part[0]):
            cuts = [features for _, features in parts]
            modules.append(_Module(projection, lookup, partial(cut, cuts), sum(map(len, cuts))))
        return self._wrap(linear, modules, len(inputs))

    def adapt_per_head(
        self, linear: Linear, projection: Projection, heads: Sequence[range], transposed: bool
    ) -> Linear:
        """For a `per_head_linear` of these outputs of the projection, or of their transposes."""
        step = -1 if transposed else 1
        inputs, width = (projection.inputs, len(heads[0]))[::step]

        def cut(head: range, a: Tensor, b: Tensor) -> Matrices:
            return (a, _cut(b, [head]))[::step]

        modules = [_Module(projection, False, partial(cut, head), width) for head in heads]
        return self._wrap(linear, modules, inputs, input_step=inputs)

    def check_base(self, embedding: str, weight: Tensor) -> None:
        """Like the next three, this holds for every adapter that is packed."""
        self._embedding = embedding, _Sample.of(weight[:_COMPARED_ROWS])

    def check_copies(self, module: str, weight: Tensor) -> None:
        self._samples[module] = _Sample.of(weight)

    def check_spare_tower(self) -> None:
        self._has_tower = True

    def skip(self, module: str) -> None:
        self._skipped.append(module)

    def forget_base(self) -> None:
        """The model has other weights now."""
        self._embedding, self._samples = None, dict.fromkeys(self._samples)

    def finish(self) -> list[PackedAdapter]:
        """The adapters that it was made with. Call once the model has loaded."""
        adapters, self._first = self._first, []
        return self._pack_all(adapters, self._restarted)

    def pack(self, name: str, folder: Path, vetted: bool) -> PackedAdapter:
        """One that is `vetted` has suited the model before, whose weights may since have moved."""
        with about_adapter(name):
            adapter = _Adapter(name, folder, self._prefix)
        return self._pack_all([adapter], vetted)[0]

    def _pack_all(self, adapters: list[_Adapter], vetted: bool) -> list[PackedAdapter]:
        """A thread for each. Torch's own would wait for each other after every small copy."""
        with torch_threads(1), ThreadPoolExecutor(copy_threads()) as pool:
            packed = pool.map(partial(self._pack, vetted=vetted), adapters)
            if self._device.type != "cuda":
                return list(packed)
            return [PackedAdapter(p.weights.pin_memory(), p.index.pin_memory()) for p in packed]

    def _pack(self, adapter: _Adapter, vetted: bool) -> PackedAdapter:
        with about_adapter(adapter.name):
            if self._max_rank and (rank := adapter.config.max_rank) > self._max_rank:
                raise StartupError(
                    f"Its rank is {rank}, and there is room for {self._max_rank}; "
                    "start with a higher --max-lora-rank."
                )
            read = lru_cache(1)(adapter.read)  # a projection's heads come in a row
            for module in self.modules:
                matrices = read(module.projection, module.lookup)
                adapter.append(matrices and module.cut(*matrices), self.lora.dtype)
            for module in self._untouched:
                read(module.projection, module.lookup)  # which refuses one that lacks its target
            for name in self._skipped:
                adapter.skip(name)
            for name, sample in self._samples.items():
                adapter.check_copy(name, None if vetted else sample)
            if self._embedding and adapter.config.base and not vetted:
                self._compare_base(adapter.config.base, *self._embedding)
            if self._has_tower:
                adapter.check_spares_tower()
            return adapter.pack()

    def _compare_base(self, base: str, embedding: str, ours: _Sample) -> None:
        """Models of one shape differ in their embeddings, which quantizers leave as they are."""
        theirs = _local_tensor(base, f"{embedding}.weight", self._prefix)
        if theirs is not None and not ours.matches(theirs[:_COMPARED_ROWS]):
            raise other_base(f"{base}, whose weights differ")

    def _wrap(
        self, linear: Linear, modules: list[_Module], inputs: int, input_step: int = 0
    ) -> Linear:
        rows, max_rank, first = list[tuple[int, int, int]](), 0, 0
        for module in modules:
            ranks = (each.rank(module.projection, module.lookup) for each in self._first)
            if rank := max([self._reserved_rank, *ranks]):
                rows.append((len(self.modules), first, module.width))
                self.modules.append(module)
                self.reserved_size += self._reserved_rank * (padded(inputs) + padded(module.width))
            else:
                self._untouched.append(module)
            max_rank, first = max(max_rank, rank), first + module.width
        if not rows:
            return linear
        _, firsts, widths = zip(*rows, strict=True)
        table = torch.tensor(rows, dtype=torch.int32, device=self._device)
        alignment, lookup = math.gcd(16, *firsts, *widths), modules[0].lookup
        targets = Targets(table, inputs, max_rank, max(widths), alignment, lookup, input_step)
        return AdaptedLinear(linear, self.lora, targets)


def _local_tensor(model: str, name: str, prefix: str) -> Tensor | None:
    with contextlib.suppress(StartupError, OSError):
        if folder := local_model(model):
            checkpoint = Checkpoint(folder)
            return checkpoint.raw(checkpoint.resolve(name, prefix))
    return None


def _cut(matrix: Tensor, cuts: Sequence[range]) -> Tensor:
    """These columns. Those past the end, as in the last share of a vocabulary, are zeros."""
    parts = [matrix[:, cut.start : cut.stop : cut.step] for cut in cuts]
    joined = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
    missing = sum(map(len, cuts)) - joined.shape[1]
    return F.pad(joined, (0, missing)) if missing else joined


def _matrix_names(projection: Projection, lookup: bool) -> list[str]:
    return [_one_head(f"{projection.name}.{end}") for end in (_EMBEDDING if lookup else _LINEAR)]


def _one_head(name: str) -> str:
    """transformers has renamed GPT-NeoX's."""
    return re.sub(r"^embed_out\.", "lm_head.", name)
