"""A model's files: what they describe, and the runner that is built from them."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, is_dataclass
from itertools import starmap
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import StartupError
from ..loading.checkpoint import Checkpoint, read_config
from ..loading.inventory import Inventory
from ..loading.model_config import ModelConfig
from ..loading.pooling import PoolingConfig
from ..loading.quant.scheme import choose_scheme
from ..loading.sentence_transformers import read_pooling
from ..loading.unread import check_unread
from ..loading.weights import Weights
from ..models.encoder import EncoderSpec
from ..models.families import read_spec
from ..models.spec import ModelSpec, T5Spec
from ..ops.base import Ops
from ..ops.quantized import BITS
from ..protocol import Progress, Start
from ..sharding.group import Group
from .assembly import native_runner
from .device import choose_dtype
from .image_encoder import load_tower
from .pooling import encoder_dtype, pooling_runner, read_pooled_spec
from .runner import Runner

Spec = ModelSpec | T5Spec | EncoderSpec


@dataclass(frozen=True)
class Built:
    runner: Runner
    weight_bytes: int
    image_refusal: str


@dataclass(frozen=True)
class Identity:
    """What new weights must leave as it is."""

    kind: str
    spec: Spec | None
    pooling: PoolingConfig | None
    tensor_names: Collection[str]


class Source:
    """Good for one `build`. A trainer's `tensors` are laid over the folder's."""

    def __init__(self, start: Start, tensors: Mapping[str, Tensor] | None = None) -> None:
        self.start, self._folder, settings = start, Path(start.folder), start.settings
        self._checkpoint = Checkpoint(self._folder, sent=tensors)
        self._config = read_config(self._folder, self._checkpoint)
        self._kind = self._config.text("model_type")
        self._scheme = choose_scheme(self._folder, self._config, settings.quantize)
        self._pooling = read_pooling(self._folder, settings)
        self.spec = self._read_spec(self._config)
        self.identity = Identity(self._kind, self.spec, self._pooling, self._config.tensor_names)
        if settings.speculate and not isinstance(self.spec, ModelSpec):
            raise StartupError(f"{self._kind!r} models cannot verify drafts; drop --speculate.")
        if tensors and (self._scheme.read or not self.spec):
            why = "is stored quantized" if self.spec else "runs through transformers"
            raise StartupError(
                f"This model {why}, so it takes no tensors from a trainer; "
                "save the weights, and update from the folder."
            )

    def dtype(self, device: torch.device) -> torch.dtype:
        if isinstance(self.spec, EncoderSpec):
            return encoder_dtype(self.start.settings, self._config, device)
        return choose_dtype(self.start.settings, self._config, device, self.spec)

    def least_bytes(self, ops: Ops) -> int:
        """Of the loaded weights. A model that fails by less is caught when memory runs out."""
        bits = 16 if ops.widens_weights or self._scheme.read else 8 * ops.dtype.itemsize
        if self._scheme.rounding:
            bits = BITS[self._scheme.rounding]
        return self._checkpoint.floats * bits // 8 + self._checkpoint.packed_bytes

    def build(
        self, ops: Ops, group: Group, report: Callable[[Progress], None], inventory: Inventory
    ) -> Built:
        built, mode = self._build(ops, group, report, inventory), self.start.settings.logprobs_mode
        built.runner.sampler.processed_logprobs = mode == "processed_logprobs"
        return built

    def _build(
        self, ops: Ops, group: Group, report: Callable[[Progress], None], inventory: Inventory
    ) -> Built:
        start, spec, checkpoint, config = self.start, self.spec, self._checkpoint, self._config
        image_refusal = f"Tailrace gives this {self._kind!r} model only text"
        if not spec:
            from .fallback import load_fallback  # importing transformers takes seconds

            return Built(*load_fallback(start, config, ops, self._scheme), image_refusal)
        weights = Weights(checkpoint, ops, group, report, spec.prefix, self._scheme, inventory)
        runner: Runner
        if self._pooling:
            assert not isinstance(spec, T5Spec)
            runner, size = pooling_runner(start, spec, self._pooling, weights), weights.bytes
        else:
            assert not isinstance(spec, EncoderSpec)
            tower, image_refusal = load_tower(
                self._folder, config, spec, start.settings, checkpoint, ops
            )
            runner, size = native_runner(start, spec, weights, report, tower)
        check_unread(checkpoint, config)
        return Built(runner, size, image_refusal)

    def check_same_model(self, served: Identity) -> None:
        """Specs are compared, since configs and tensors have many spellings."""
        if self._kind != served.kind and not (self.spec and served.spec):
            raise StartupError(
                f"It is a {self._kind!r} model, but a {served.kind!r} one is served."
            )
        spec = self._read_spec(ModelConfig(self._config.values, served.tensor_names))
        if self._pooling != served.pooling:
            raise StartupError("It pools its vectors in another way than the model that is served.")
        if field := _first_difference(spec, served.spec, "kind"):
            raise StartupError(f"Its config.json differs from the served model's in its {field}.")

    def _read_spec(self, config: ModelConfig) -> Spec | None:
        """None for a model that runs through transformers."""
        return read_pooled_spec(config, self._pooling) if self._pooling else read_spec(config)


def _first_difference(new: Any, old: Any, name: str) -> str | None:
    """The innermost field of two specs that differs. `==` would fail on their tensors."""
    if type(new) is not type(old):
        return name
    if is_dataclass(new):
        fields = [(value, getattr(old, key), key) for key, value in vars(new).items()]
    elif isinstance(new, list | tuple) and len(new) == len(old):
        fields = [(*pair, name) for pair in zip(new, old, strict=True)]
    else:
        return None if (new.equal(old) if isinstance(new, Tensor) else new == old) else name
    return next(filter(None, starmap(_first_difference, fields)), None)
