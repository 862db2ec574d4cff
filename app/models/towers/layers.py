"""The parts that towers share. All work on a grid of [row, column, channel]."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import StartupError
from ...loading.checkpoint import Checkpoint
from ...loading.model_config import ModelConfig
from ...ops.base import Ops
from ..spec import read_activation

Step = Callable[[Tensor], Tensor]
# Makes a grid into queries, keys and values, each as [row, column, head, channel].
Project = Callable[[Tensor], tuple[Tensor, ...]]

_ACTIVATIONS: dict[str, Step] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}


class TowerWeights:
    def __init__(self, checkpoint: Checkpoint, ops: Ops) -> None:
        self._checkpoint, self._ops, self.bytes = checkpoint, ops, 0

    def has(self, name: str) -> bool:
        return self._checkpoint.resolve(name, "model.") in self._checkpoint.names

    def tensor(self, name: str, *shape: int) -> Tensor:
        stored = self._checkpoint.tensor(self._checkpoint.resolve(name, "model."), *shape)
        tensor = stored.to(self._ops.device, self._ops.dtype, copy=True)
        self.bytes += tensor.nbytes
        return tensor

    def linear(self, name: str, outputs: int, *inputs: int, bias: bool = True) -> Step:
        """With several `inputs`, a convolution that steps by its size, and so is a matmul."""
        weight = self.tensor(f"{name}.weight", outputs, *inputs).flatten(1)
        shift = self.tensor(f"{name}.bias", outputs) if bias else None
        return partial(F.linear, weight=weight, bias=shift)

    def layer_norm(self, name: str, size: int, eps: float) -> Step:
        weight, bias = self.tensor(f"{name}.weight", size), self.tensor(f"{name}.bias", size)
        return lambda x: F.layer_norm(x, [size], weight, bias, eps)

    def rms_norm(self, name: str, size: int, eps: float) -> Step:
        weight = self.tensor(f"{name}.weight", size)
        return lambda x: F.rms_norm(x, [size], weight, eps)

    def layers(self, path: str, count: int) -> list[str]:
        if any(f"{path}.{count}." in name for name in self._checkpoint.names):
            raise StartupError(f"The checkpoint has more than config.json's {count} {path}.")
        return [f"{path}.{index}" for index in range(count)]


class Rotary:
    """RoPE over a grid: half of a head's pairs turn with the row, and half with the column."""

    def __init__(self, angles: Tensor) -> None:
        """[row, column, part, pair]. Within a part, channel i pairs with channel i + pairs."""
        cos, sin = angles.cos()[:, :, None], angles.sin()[:, :, None]
        self._cos, self._sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)

    def __call__(self, x: Tensor) -> Tensor:
        parts = x.unflatten(-1, self._cos.shape[-2:])
        partners = parts.roll(parts.shape[-1] // 2, -1)
        return torch.addcmul(parts * self._cos, partners, self._sin).flatten(-2).to(x.dtype)


@dataclass(frozen=True)
class Block:
    """Attention over the whole grid, and then an MLP. Norms are inside its three steps."""

    project: Project
    output: Step
    mlp: Step
    scale: float | None = None  # None divides by the root of a head's size

    def __call__(self, x: Tensor, rotary: Rotary | None = None) -> Tensor:
        queries, keys, values = self.project(x)
        if rotary:
            queries, keys = rotary(queries), rotary(keys)
        q, k, v = (each.flatten(0, 1).transpose(0, 1)[None] for each in (queries, keys, values))
        mixed = F.scaled_dot_product_attention(
            q, k, v, scale=self.scale, enable_gqa=q.shape[1] != k.shape[1]
        )
        x = x + self.output(mixed[0].transpose(0, 1).reshape(*x.shape[:2], -1))
        return x + self.mlp(x)


def projecting(norm: Step, head_size: int, *linears: Step) -> Project:
    def project(x: Tensor) -> tuple[Tensor, ...]:
        normed = norm(x)
        return tuple(linear(normed).unflatten(-1, (-1, head_size)) for linear in linears)

    return project


def chain(*steps: Step) -> Step:
    def run(x: Tensor) -> Tensor:
        for step in steps:
            x = step(x)
        return x

    return run


def plain_mlp(
    vision: ModelConfig, weights: TowerWeights, norm: Step, name: str, width: int, inner: int
) -> Step:
    """Its two matmuls are `name` with 1 and 2."""
    activate = activation(vision, "hidden_act", "gelu_pytorch_tanh")
    up, down = weights.linear(f"{name}1", inner, width), weights.linear(f"{name}2", width, inner)
    return chain(norm, up, activate, down)


def gated(gate: Step, activate: Step, up: Step) -> Step:
    return lambda x: activate(gate(x)) * up(x)


def activation(config: ModelConfig, key: str, default: str) -> Step:
    return _ACTIVATIONS[read_activation(config, key, default)]


def squares(grid: Tensor, side: int) -> Tensor:
    """A coarser grid, whose cells are [row, column, channel] themselves."""
    rows, columns, channels = grid.shape
    return grid.view(rows // side, side, columns // side, side, channels).transpose(1, 2)


def patches(grid: Tensor, side: int) -> Tensor:
    """The same, with each cell flattened in the order of a convolution's weights."""
    return squares(grid, side).movedim(-1, 2).flatten(2)


def places(grid: Tensor) -> Tensor:
    """Each cell's row and column, as [row, column, 2, 1], to be multiplied with frequencies."""
    axes = (torch.arange(length, device=grid.device) for length in grid.shape[:2])
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)[..., None].float()


def frequencies(vision: ModelConfig, count: int, usual_theta: float) -> Tensor:
    rope = vision.section("rope_parameters")
    if (kind := rope.text("rope_type", default="axial")) not in ("axial", "default"):
        rope.refuse("rope_type", kind)
    vision.forbid("rope_scaling")
    theta = rope.number("rope_theta", default=vision.number("rope_theta", default=usual_theta))
    return torch.pow(theta, -torch.arange(count) / count)
