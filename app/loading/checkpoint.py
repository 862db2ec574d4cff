"""A checkpoint's tensors by name, mapped from disk so that only the parts in use are read."""

import math
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import StartupError, first_line
from .files import (
    ADAPTER_FILE,
    INDEX_SUFFIX,
    find_weights,
    read_json,
    read_weight_map,
    weight_files,
)
from .model_config import ModelConfig

# Old checkpoints store each layer's causal mask.
STORED_MASK = re.compile(r"(^|\.)((attn|attention)\.bias|masked_bias|causal_mask)$")
# Where a text model lies beside a vision tower depends on the checkpoint's age.
_WRAPPED = "model.language_model.", "language_model.model.", "language_model.", "model.text_model."
_PACKED = re.compile(r"\.(qweight|weight_packed)$")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_HEADER_TYPES = dict(zip(("F16", "BF16", "F32", "F64"), _FLOATS, strict=True))
_HEADER_TYPES |= {"F8": torch.float8_e4m3fn, "I32": torch.int32, "U32": torch.int32}
# Pages that were read stay resident while their file is open, and opening one parses its whole
# header. So files stay open until this share of the checkpoint has been read.
_RESIDENT_SHARE = 1 / 64
_COMPARED_VALUES = 1024


class Checkpoint:
    def __init__(
        self, folder: Path, weights: Path | None = None, sent: Mapping[str, Tensor] | None = None
    ) -> None:
        """`weights` is a weight file or an index, by default the one that transformers picks.

        Tensors that a trainer has `sent` go before the files', and only they must all be read.
        """
        if not weights and (folder / ADAPTER_FILE).exists():
            raise StartupError(
                f"{folder} holds {ADAPTER_FILE} beside a model, which may have it merged already; "
                "move the adapter to a folder of its own, and give that to --lora-modules."
            )
        weights = weights or find_weights(folder)
        # A pickled file opens whole. Two stay open, since a layer may straddle two shards.
        self._unpickle = lru_cache(maxsize=2)(_unpickle)
        self._open_files: dict[Path, Any] = {}
        self._file_of: dict[str, Path] = {}
        self.floats = 0  # how many values it holds in floats of 16 bits or more
        self.packed_bytes = 0  # of all others
        self.float8: set[str] = set()
        self.has_stale_copies = False  # in other shards than the index names
        files = weight_files(weights)
        self._list_tensors(folder, files, read_weight_map(weights))
        self.sent = sent or {}
        self.names = frozenset((*self._file_of, *self.sent))
        self.unread = set(self.sent or self.names)
        self._resident_bytes = 0
        self._resident_limit = _RESIDENT_SHARE * sum(file.stat().st_size for file in files)
        self._refuse_rival_shards(weights)

    def resolve(self, name: str, prefix: str) -> str:
        """With the prefix, or that of a wrapped text model, if the checkpoint has it that way."""
        spellings = [*(start + name for start in (prefix, *_WRAPPED)), name]
        found = (each for names in (self.sent, self.names) for each in spellings if each in names)
        return next(found, name)

    def raw(self, name: str) -> Tensor:
        """A view of the file. Copy the part that is needed, then drop it."""
        tensor = self._view(name)
        self.unread.discard(name)
        return tensor

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """`raw`, checked. Without a `dtype`, it must hold floats of 16 bits or more."""
        tensor = self.raw(name)
        if tensor.shape != shape:
            raise StartupError(
                f"The tensor {name} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}."
            )
        if not dtype and name in self.float8:
            raise unscaled_error(name)
        if tensor.dtype not in ((dtype,) if dtype else _FLOATS):
            raise StartupError(
                f"The tensor {name} is stored as {tensor.dtype}, which is unsupported."
            )
        return tensor

    def _view(self, name: str) -> Tensor:
        if name not in self.names:
            raise StartupError(f"The checkpoint lacks the tensor {name}.")
        if name in self.sent:
            return self.sent[name].detach()
        file = self._file_of[name]
        with _reading(file):
            if file.suffix != ".safetensors":
                return self._unpickle(file)[name]
            tensor: Tensor = self._open(file).get_tensor(name)
        self._resident_bytes += tensor.nbytes
        if self._resident_bytes > self._resident_limit:
            self._open_files.clear()  # a mapping lasts as long as any view of it
            self._resident_bytes = 0
        return tensor

    def _open(self, file: Path) -> Any:
        if file not in self._open_files:
            self._open_files[file] = safe_open(file, "pt")
        return self._open_files[file]

    def _list_tensors(self, folder: Path, files: list[Path], weight_map: dict[str, str]) -> None:
        copies: dict[str, dict[Path, tuple[int, torch.dtype]]] = {}
        for file in files:
            with _reading(file):
                for name, count, dtype in self._header(file):
                    copies.setdefault(name, {})[file] = count, dtype
        for name, found in copies.items():
            file, *others = found
            if others:
                named = folder / weight_map.get(name, "")
                if named not in found:
                    raise StartupError(
                        f"The tensor {name} is in both {file.name} and {others[0].name}, "
                        "and the index names neither; save the model again."
                    )
                file, self.has_stale_copies = named, True
            self._file_of[name], (count, dtype) = file, found[file]
            if STORED_MASK.search(name):
                continue
            if dtype in _FLOATS:
                self.floats += count
            else:
                self.packed_bytes += count * dtype.itemsize
            if dtype.is_floating_point and dtype.itemsize == 1:
                self.float8.add(name)

    def _header(self, file: Path) -> Iterator[tuple[str, int, torch.dtype]]:
        """Each tensor's name, its number of values, and its type or one like it."""
        if file.suffix == ".safetensors":
            opened = self._open(file)
            for name in opened.offset_keys():
                stored = opened.get_slice(name)
                kind = stored.get_dtype().partition("_")[0]
                yield name, math.prod(stored.get_shape()), _HEADER_TYPES.get(kind, torch.uint8)
        else:
            for name, tensor in self._unpickle(file).items():
                yield name, tensor.numel(), tensor.dtype

    def _refuse_rival_shards(self, weights: Path) -> None:
        """Saving in shards leaves an older single file behind, and transformers prefers that."""
        index = weights.with_name(weights.name + INDEX_SUFFIX)
        if not index.exists():
            return
        shards = weight_files(index)
        if shards == [weights] or not all(map(Path.exists, shards)):
            return
        rival = Checkpoint(weights.parent, index)
        for name in sorted(self.names & rival.names):
            ours, theirs = (each._view(name).flatten()[:_COMPARED_VALUES] for each in (self, rival))
            if not torch.equal(ours.double(), theirs.double()):
                raise StartupError(
                    f"{weights} and the shards that {index.name} names differ in {name}; "
                    "remove whichever is out of date."
                )


def read_config(folder: Path, checkpoint: Checkpoint) -> ModelConfig:
    # A trainer that sends the whole model may name its modules in another way than the files do.
    is_whole = 2 * sum(tensor.numel() for tensor in checkpoint.sent.values()) > checkpoint.floats
    stored = checkpoint.sent if is_whole else checkpoint.names
    names = {_PACKED.sub(".weight", name) for name in stored}  # as families know them
    config = ModelConfig(read_json(folder / "config.json"), names)
    config.forbid("pruned_heads")
    usual = find_weights(folder).name
    if (named := config.text("transformers_weights", default=usual)) != usual:
        config.refuse("transformers_weights", named)
    return config


def unscaled_error(name: str) -> StartupError:
    return StartupError(
        f"The tensor {name} is stored as float8, but the checkpoint declares no scale that "
        "Tailrace can apply to it; check its quantization_config, or use the original model."
    )


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError:
        problem = "it is damaged or holds more than tensors"
    except (OSError, EOFError, RuntimeError, SafetensorError) as error:
        problem = first_line(error) if str(error) else "it is empty"
    else:
        return
    raise StartupError(f"Cannot read {file} ({problem}); download it again.")


def _unpickle(file: Path) -> dict[str, Tensor]:
    stored = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    if not isinstance(stored, dict):
        raise pickle.UnpicklingError
    tensors = {name: value for name, value in stored.items() if isinstance(value, Tensor)}
    for name, value in stored.items():
        # Old bitsandbytes names an int8 layout in words. New ones store 0 for plain rows.
        if isinstance(value, str) and name.endswith(".weight_format"):
            tensors[name] = torch.tensor(value != "row")
    return tensors
