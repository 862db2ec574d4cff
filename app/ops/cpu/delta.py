"""Describes a step's recurrent states to delta.c."""

import ctypes

import numpy as np
from torch import Tensor

from ..recurrent import DeltaWeights, Recurrence, StateShape, StateSpans
from .formats import FORMATS
from .memory import empty

_ARRAYS = "cu_seqlens", "starts", "bases", "commits", "blocks"


class _Plan(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in _ARRAYS),
        *((name, ctypes.c_long) for name in ("sequences", "state_blocks", "ring_size")),
        *((name, ctypes.c_long) for name in ("key_heads", "heads", "key_dim", "dim", "taps")),
        *((name, ctypes.c_long) for name in ("line", "part_lines", "parts", "part_bytes")),
    )


class DeltaRecurrence(Recurrence):
    def __init__(self, shape: StateShape, kernels: ctypes.CDLL) -> None:
        heads, self._kernels = shape.heads, kernels
        self._ring_size = heads.taps - 1 + shape.drafts
        entry = -(-heads.width // heads.line)
        super().__init__(shape, heads.value * heads.key_dim + self._ring_size * entry)

    def plan(self, spans: StateSpans) -> None:
        heads, shape = self.heads, self.shape
        self._arrays = [np.ascontiguousarray(getattr(spans, name), np.int32) for name in _ARRAYS]
        self._plan = _Plan(
            *(array.ctypes.data for array in self._arrays),
            *(*spans.blocks.shape, self._ring_size),
            *(heads.key, heads.value, heads.key_dim, heads.value_dim, heads.taps),
            *(heads.line, self.part_lines, shape.parts, shape.part_bytes),
        )

    def __call__(self, x: Tensor, memory: Tensor, layer: int, weights: DeltaWeights) -> Tensor:
        x = x.contiguous()
        out = empty(len(x), self.heads.value * self.heads.value_dim, x.dtype)
        learned = weights.convolution, weights.decay_rates, weights.decay_biases, weights.norm
        self._kernels.gated_delta(
            ctypes.addressof(self._plan),
            *(tensor.data_ptr() for tensor in (x, out, memory, *learned)),
            *(weights.eps, memory.shape[1], layer * self.layer_lines, FORMATS[x.dtype]),
        )
        return out
