"""A checkpoint's tensors by name, mapped from disk so that only the parts in use are read."""

import math
import pickle
import zipfile
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import StartupError
from .files import INDEX_SUFFIX, WEIGHT_FILES, quantizer_weight_file, read_json, shard_names
from .model_config import ModelConfig

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        # A pickled file opens whole. Two stay open, since a layer may straddle two shards.
        self._unpickle = lru_cache(maxsize=2)(_unpickle)
        self._file_of: dict[str, Path] = {}
        self.values = 0  # a word of packed codes counts as one
        for file in _weight_files(folder):
            for name, shape in self._shapes_in(file).items():
                self._file_of[name] = file
                self.values += math.prod(shape) if len(shape) <= 2 else 0  # not stored masks
        self.names = frozenset(self._file_of)
        self.unread = set(self.names)

    def resolve(self, name: str, prefix: str) -> str:
        """With the prefix, if the checkpoint has it that way."""
        return prefix + name if prefix + name in self.names else name

    def raw(self, name: str) -> Tensor:
        """A view of the file. Copy the part that is needed, then drop it."""
        if name not in self.names:
            raise StartupError(f"The checkpoint lacks the tensor {name}.")
        file = self._file_of[name]
        if file.suffix == ".safetensors":
            with safe_open(file, "pt") as opened:
                tensor: Tensor = opened.get_tensor(name)
        else:
            tensor = self._unpickle(file)[name]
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
        if tensor.dtype not in ((dtype,) if dtype else _FLOATS):
            raise StartupError(
                f"The tensor {name} is stored as {tensor.dtype}, which is unsupported."
            )
        return tensor

    def _shapes_in(self, file: Path) -> dict[str, Sequence[int]]:
        try:
            if file.suffix != ".safetensors":
                return {name: tensor.shape for name, tensor in self._unpickle(file).items()}
            with safe_open(file, "pt") as opened:
                return {name: opened.get_slice(name).get_shape() for name in opened.offset_keys()}
        except pickle.UnpicklingError:
            problem = "it is damaged or holds more than tensors"
        except (OSError, EOFError, RuntimeError, SafetensorError) as error:
            problem = (str(error) or "it is empty").splitlines()[0]
        raise StartupError(f"Cannot read {file} ({problem}); download it again.")


def read_config(folder: Path, checkpoint: Checkpoint) -> ModelConfig:
    names = {name.replace(".qweight", ".weight") for name in checkpoint.names}  # as families know
    config = ModelConfig(read_json(folder / "config.json"), names)
    config.forbid("pruned_heads")
    return config


def _weight_files(folder: Path) -> list[Path]:
    for name in WEIGHT_FILES:
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / (name + INDEX_SUFFIX)).exists():
            return [folder / shard for shard in shard_names(index)]
    if lone := quantizer_weight_file([file.name for file in folder.iterdir()]):
        return [folder / lone]
    raise StartupError(f"{folder} holds no weights: expected {' or '.join(WEIGHT_FILES)}.")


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
