"""Gated DeltaNet: a short convolution, a recurrence over a float32 state, and a gated norm.

Drafts may be rejected, and a state cannot rewind. So a state is a matrix of confirmed tokens only,
beside rings with the inputs of the tokens that follow it, which each step replays.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

L2_EPS = 1e-6


@dataclass(frozen=True)
class DeltaHeads:
    """This rank's heads. A layer's input is [queries | keys | values | gates | betas | decays]."""

    key: int
    value: int  # a multiple of `key`
    key_dim: int
    value_dim: int
    taps: int  # of the convolution

    @property
    def convolved(self) -> int:
        return 2 * self.key * self.key_dim + self.value * self.value_dim

    @property
    def width(self) -> int:
        return self.convolved + self.value * (self.value_dim + 2)

    @property
    def line(self) -> int:
        return max(self.key_dim, self.value_dim)


@dataclass(frozen=True)
class DeltaWeights:
    """In float32."""

    convolution: Tensor  # [tap, channel], the oldest tap first
    decay_rates: Tensor  # a head's state decays by exp(-rate * softplus(input + bias))
    decay_biases: Tensor
    norm: Tensor
    eps: float


@dataclass(frozen=True)
class StateShape:
    """What the states must hold, and the pool that they lie in."""

    heads: DeltaHeads
    layers: int
    drafts: int  # the most unconfirmed tokens that a sequence can have
    sequences: int  # these two bound a step
    tokens: int
    parts: int  # the pool's memory is [part, block, byte]
    part_bytes: int


@dataclass(frozen=True)
class StateSpans:
    """A step's sequences, on the host. A base lies beyond neither its start nor its commit."""

    cu_seqlens: NDArray[np.int32]
    starts: NDArray[np.int32]
    bases: NDArray[np.int32]  # the tokens in each stored matrix; with 0 it is not read
    commits: NDArray[np.int32]  # the same after this step
    blocks: NDArray[np.int32]  # [sequence, index]


class Recurrence(ABC):
    """One plan for each step serves all layers.

    A state is a run of lines, each with room for `heads.line` floats, layer after layer. It fills
    the parts of its first block in turn, and then those of the next. No line straddles two parts.
    """

    stride = 1  # bases and commits are multiples of this

    def __init__(self, shape: StateShape, layer_lines: int) -> None:
        self.shape, self.heads, self.layer_lines = shape, shape.heads, layer_lines
        self.part_lines = shape.part_bytes // (4 * shape.heads.line)
        self.blocks = -(-shape.layers * layer_lines // (self.part_lines * shape.parts))

    def copy(self, memory: Tensor, sources: Tensor, targets: Tensor) -> None:
        """Copy whole blocks. None is both read and written, unless onto itself."""
        words = memory.view(torch.int64)
        words[:, targets] = words[:, sources]

    @abstractmethod
    def plan(self, spans: StateSpans) -> None: ...

    @abstractmethod
    def __call__(self, x: Tensor, memory: Tensor, layer: int, weights: DeltaWeights) -> Tensor:
        """[token, width] to [token, value head * dim]. Padding tokens get anything."""
