"""LoRA: each token adds its own adapter's low-rank term, (x @ A.T) @ B, to a matmul's result."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..sharding.layers import Linear

if TYPE_CHECKING:
    from .base import Ops

TILE = 16  # tokens of one adapter
ROW_UNIT = 64  # the rows of A and B are padded with zeros to a multiple of this


def padded(width: int) -> int:
    return width + -width % ROW_UNIT


@dataclass(frozen=True)
class PackedAdapter:
    """This rank's share of an adapter, in one piece, so that one copy brings it to the device."""

    # For each module, A as [rank, input] and then B as [rank, output], with the scale in B.
    weights: Tensor
    index: Tensor  # int64 [module, 2]: the module's rank, or 0 if it is left alone, and its start


@dataclass(frozen=True)
class Targets:
    """The adapted modules of one matmul, which may fuse several."""

    modules: Tensor  # int32 [module, 3]: its row in the index, its first output, and its width
    inputs: int
    max_rank: int
    max_width: int
    alignment: int  # divides every first output and width
    lookup: bool  # an embedding: x holds ids, which stand for one-hot inputs
    input_step: int = 0  # if the modules are heads, each reads its own inputs, this far apart


class Lora(ABC):
    """The adapters on the device, each under an adapter_index. One plan serves all matmuls."""

    def __init__(self, ops: "Ops", dtype: torch.dtype) -> None:
        self.ops, self.dtype = ops, dtype

    def allocate(self, count: int, size: int, modules: int, max_tokens: int) -> None:
        """Room for `count` adapters of up to `size` values, at addresses that never change."""
        device = self.ops.device
        self.weights = torch.empty(count, size, dtype=self.dtype, device=device)
        self.index = torch.zeros(count, modules, 2, dtype=torch.int64, device=device)

    def load(self, adapter_index: int, adapter: PackedAdapter) -> None:
        """Takes effect after the steps that have been launched, and does not wait for them."""
        weights, index = adapter.weights, adapter.index
        self.weights[adapter_index, : len(weights)].copy_(weights, non_blocking=True)
        self.index[adapter_index].copy_(index, non_blocking=True)

    def plan(self, adapter_indices: NDArray[np.int32]) -> None:
        """For the matmuls that follow: each token's adapter_index, or -1. Padding has none."""
        counts = np.bincount(adapter_indices + 1, minlength=1)
        tokens, counts = adapter_indices.argsort(kind="stable")[counts[0] :], counts[1:]
        tile_counts = -(-counts // TILE)
        gaps = tile_counts * TILE - counts
        places = np.arange(len(tokens)) + (gaps.cumsum() - gaps).repeat(counts)
        # A tile is an adapter_index and its tokens, with -1 where it has run out of them.
        self.tiles = np.full((tile_counts.sum(), 1 + TILE), -1, np.int32)
        self.tiles[:, 0] = np.arange(len(counts)).repeat(tile_counts)
        self.tiles[places // TILE, 1 + places % TILE] = tokens

    @abstractmethod
    def add(self, x: Tensor, y: Tensor, targets: Targets) -> None:
        """In place. What no adapter changes is not touched, and so keeps the base model's bits."""


@dataclass(frozen=True)
class AdaptedLinear:
    base: Linear
    lora: Lora
    targets: Targets

    def __call__(self, x: Tensor) -> Tensor:
        y = self.base(x)
        self.lora.add(x.flatten(1) if self.targets.input_step else x, y, self.targets)
        return y
