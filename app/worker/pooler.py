"""Turns each text's hidden states into one vector, which no other text in the step can change."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..loading.pooling import HeadActivation
from ..ops.base import Ints, Ops
from ..ops.tiles import unroll
from .graphs import Buckets

_OUTPUT_TILE = 16  # a score is one output, and matmuls are built for whole tiles


class HeadLayer:
    def __init__(
        self, ops: Ops, weight: Tensor, bias: Tensor | None, activation: HeadActivation
    ) -> None:
        self._ops, self._activation, self.outputs = ops, activation, len(weight)
        spare = -self.outputs % _OUTPUT_TILE
        weight = F.pad(weight, (0, 0, 0, spare)).to(ops.device, ops.dtype)
        bias = None if bias is None else F.pad(bias, (0, spare)).to(ops.device, ops.dtype)
        self._linear = ops.linear(weight, bias)

    def __call__(self, x: Tensor) -> Tensor:
        x = self._linear(x)
        if self._activation == "tanh":
            x = x.float().tanh().to(x.dtype)
        elif self._activation != "identity":
            x = self._ops.activate(x, self._activation, gated=False)
        return x[:, : self.outputs].contiguous()


class Pooler:
    def __init__(
        self, ops: Ops, modes: Sequence[str], width: int, head: Sequence[HeadLayer], texts: int
    ) -> None:
        """A step has up to so many `texts`."""
        self._ops, self._modes, self._head = ops, modes, head
        self.vector_size = head[-1].outputs if head else width * len(modes)
        self.buckets = Buckets(texts, ops.pads_rows)

    def __call__(self, hidden: Tensor, starts: Ints, ends: Ints, skipped: Ints) -> Tensor:
        """A float32 row for each text, of whose first tokens some may be `skipped`."""
        vectors = torch.cat([self._pool(m, hidden, starts, ends, skipped) for m in self._modes], 1)
        if not self._head:
            return vectors
        spare = self.buckets.round_up(len(starts)) - len(starts)
        x = F.pad(vectors, (0, 0, 0, spare)).to(self._ops.dtype)
        for layer in self._head:
            x = layer(x)
        return x[: len(starts)].float()

    def _pool(self, mode: str, hidden: Tensor, starts: Ints, ends: Ints, skipped: Ints) -> Tensor:
        upload, firsts = self._ops.upload, starts + skipped
        if mode in ("cls", "lasttoken"):
            return self._ops.take(hidden, upload(firsts if mode == "cls" else ends - 1)).float()
        # A bag adds its rows one after the other, whereas `sum` picks an order by the shape.
        counts = ends - firsts
        owners, offsets = unroll(counts)
        rows = upload((firsts[owners] + offsets).astype(np.int64))
        bags = upload(counts.cumsum(dtype=np.int64) - counts)
        if mode == "max":
            return F.embedding_bag(rows, hidden.float(), bags, mode="max")
        if mode == "weightedmean":
            places = skipped[owners] + offsets + 1
            shares = places / np.bincount(owners, places)[owners]
        else:
            shares = 1 / (counts if mode == "mean" else np.sqrt(counts))[owners]
        weights = upload(shares.astype(np.float32))
        return F.embedding_bag(rows, hidden.float(), bags, mode="sum", per_sample_weights=weights)
