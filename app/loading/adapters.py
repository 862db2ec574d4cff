"""Reads LoRA adapters while the model is built, and cuts them as the model's matmuls are cut."""

import contextlib
import math
import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import StartupError
from ..ops.base import Ops
from ..ops.lora import AdaptedLinear, PackedAdapter, Targets, padded
from ..sharding.layers import Linear, Outputs, Projection
from .adapter_config import AdapterConfig
from .checkpoint import Checkpoint
from .files import ADAPTER_FILE, find_weights
from .model_config import ModelConfig
from .served import about_adapter
from .unread import IMAGE_TOWER_NAME, is_harmless

_PEFT_PREFIX = "base_model.model."
_LINEAR, _EMBEDDING = ("lora_A.weight", "lora_B.weight"), ("lora_embedding_A", "lora_embedding_B")
_OTHER_BASE = "so it was made for another base model"
_COMPARED_ROWS = 256

Matrices = tuple[Tensor, ...]  # A and B, or none if the adapter leaves a module alone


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

    def read(self, projection: Projection, lookup: bool) -> Matrices:
        """A as [rank, input], and the scaled B as [rank, output]."""
        names = [
            _one_head(f"{projection.name}.{end}") for end in (_EMBEDDING if lookup else _LINEAR)
        ]
        if not all(name in self._stored for name in names):
            if self.config.surely_targets(projection.name):
                raise StartupError(f"It targets {projection.name} but lacks it, {_OTHER_BASE}.")
            return ()
        module = self._stored[names[0]].removeprefix(_PEFT_PREFIX).rpartition(".lora_")[0]
        a, b = map(self._take, names)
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
            spare = padded(matrix.shape[1]) - matrix.shape[1]
            self._pieces.append(F.pad(matrix.to(dtype, copy=True), (0, spare)).flatten())
            self._size += len(self._pieces[-1])

    def check_copy(self, module: str, weight: Tensor) -> None:
        """PEFT saves the embedding and the head whole if it adapts either, or they were resized."""
        for name in f"{module}.base_layer.weight", f"{module}.weight":
            if _one_head(name) in self._unread and not _alike(self._take(_one_head(name)), weight):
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

    def pack(self, pinned: bool) -> PackedAdapter:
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
        return PackedAdapter(*(each.pin_memory() if pinned else each for each in (weights, index)))

    def _take(self, name: str) -> Tensor:
        self._unread.pop(name, None)
        tensor = self._file.raw(self._stored[name])
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise StartupError(
                f"Its tensor {name} is stored as {tensor.dtype}, which is unsupported."
            )
        return tensor


class AdapterLoader:
    def __init__(
        self, folders: Mapping[str, str], ops: Ops, prefix: str, adapts_embedding: bool
    ) -> None:
        self.lora, self.adapts_embedding = ops.lora(), adapts_embedding
        self._device, self._prefix, self._modules = ops.device, prefix, 0
        self._adapters: list[_Adapter] = []
        for name, folder in folders.items():
            with about_adapter(name):
                self._adapters.append(_Adapter(name, Path(folder), prefix))

    def adapt(
        self, linear: Linear, outputs: Sequence[Outputs], inputs: range, lookup: bool = False
    ) -> Linear:
        """`linear` itself, if no adapter targets any of its modules."""
        modules = []
        for projection, parts in groupby(outputs, key=lambda part: part[0]):
            cuts, found = [features for _, features in parts], self._read(projection, lookup)
            shares = [pair and (_cut(pair[0], [inputs]), _cut(pair[1], cuts)) for pair in found]
            modules.append((sum(map(len, cuts)), shares))
        return self._wrap(linear, modules, len(inputs), lookup=lookup)

    def adapt_per_head(
        self, linear: Linear, projection: Projection, heads: Sequence[range], transposed: bool
    ) -> Linear:
        """For a `per_head_linear` of these outputs of the projection, or of their transposes."""
        sizes, step = (projection.inputs, len(heads[0])), -1 if transposed else 1
        (inputs, width), found = sizes[::step], self._read(projection)
        modules = [
            (width, [pair and (pair[0], _cut(pair[1], [head]))[::step] for pair in found])
            for head in heads
        ]
        return self._wrap(linear, modules, inputs, input_step=inputs)

    def check_base(self, embedding: str, weight: Tensor) -> None:
        """Models of one shape differ in their embeddings, which quantizers leave as they are."""
        for base, adapter in {each.config.base: each for each in self._adapters}.items():
            theirs = _local_tensor(base, f"{embedding}.weight", self._prefix) if base else None
            if theirs is not None and not _alike(theirs[:_COMPARED_ROWS], weight[:_COMPARED_ROWS]):
                with about_adapter(adapter.name):
                    raise StartupError(
                        f"It was made for another base model, {base}, whose weights differ; "
                        f"to apply it even so, take that name out of {ADAPTER_FILE}."
                    )

    def check_copies(self, module: str, weight: Tensor) -> None:
        for adapter in self._adapters:
            with about_adapter(adapter.name):
                adapter.check_copy(module, weight)

    def skip(self, module: str) -> None:
        for adapter in self._adapters:
            adapter.skip(module)

    def check_spare_tower(self) -> None:
        for adapter in self._adapters:
            with about_adapter(adapter.name):
                adapter.check_spares_tower()

    def finish(self) -> list[PackedAdapter]:
        """Call once the model has loaded."""
        packed = []
        for adapter in self._adapters:
            with about_adapter(adapter.name):
                packed.append(adapter.pack(pinned=self._device.type == "cuda"))
        return packed

    def _read(self, projection: Projection, lookup: bool = False) -> list[Matrices]:
        found = []
        for adapter in self._adapters:
            with about_adapter(adapter.name):
                found.append(adapter.read(projection, lookup))
        return found

    def _wrap(
        self,
        linear: Linear,
        modules: list[tuple[int, list[Matrices]]],
        inputs: int,
        lookup: bool = False,
        input_step: int = 0,
    ) -> Linear:
        """`modules` has each one's width, and each adapter's share of it."""
        rows, ranks, first = list[tuple[int, int, int]](), list[int](), 0
        for width, shares in modules:
            if any(shares):
                for adapter, share in zip(self._adapters, shares, strict=True):
                    adapter.append(share, self.lora.dtype)
                ranks += (len(share[0]) for share in shares if share)
                rows.append((self._modules, first, width))
                self._modules += 1
            first += width
        if not rows:
            return linear
        _, firsts, widths = zip(*rows, strict=True)
        table = torch.tensor(rows, dtype=torch.int32, device=self._device)
        alignment = math.gcd(16, *firsts, *widths)
        targets = Targets(table, inputs, max(ranks), max(widths), alignment, lookup, input_step)
        return AdaptedLinear(linear, self.lora, targets)


def _local_tensor(model: str, name: str, prefix: str) -> Tensor | None:
    """If that model is a folder, or in the hub's cache."""
    from huggingface_hub import try_to_load_from_cache  # slow, and only adapters need it

    with contextlib.suppress(StartupError, OSError, ValueError):
        if not (folder := Path(model)).is_dir():
            if not isinstance(config := try_to_load_from_cache(model, "config.json"), str):
                return None
            folder = Path(config).parent
        checkpoint = Checkpoint(folder)
        return checkpoint.raw(checkpoint.resolve(name, prefix))
    return None


def _alike(first: Tensor, second: Tensor) -> bool:
    """But for rounding to 16 bits."""
    same_shape = first.shape == second.shape
    pieces = zip(first.split(_COMPARED_ROWS), second.split(_COMPARED_ROWS), strict=True)
    return same_shape and all(a.float().allclose(b.float(), 2**-7, 1e-7) for a, b in pieces)


def _cut(matrix: Tensor, cuts: Sequence[range]) -> Tensor:
    """These columns. Those past the end, as in the last share of a vocabulary, are zeros."""
    parts = [matrix[:, cut.start : cut.stop : cut.step] for cut in cuts]
    joined = torch.cat(parts, 1)
    return F.pad(joined, (0, sum(map(len, cuts)) - joined.shape[1]))


def _one_head(name: str) -> str:
    """transformers has renamed GPT-NeoX's."""
    return re.sub(r"^embed_out\.", "lm_head.", name)
