"""Launches `prefill.cu`, which runs the wide jobs of a step with prompts on Hopper."""

import ctypes
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ...base import Heads, Scoring
from ..chip import Chip
from ..nvrtc import Kernel, compile_cached, load_kernels, tensor_map, type_name
from .plan import PAGE, TILE

_SHARED_MEMORY, _WARP_GROUP = 227 * 1024, 128
_LINE = 64  # dims in a swizzled line of shared memory


class Variant(NamedTuple):
    """How a program spends its registers and shared memory. It never changes a bit."""

    consumers: int  # warp groups, each with a tile of rows
    slots: int  # in the ring of pages
    held: int  # eights of dims whose merged totals stay in shared memory; the rest overflow
    query_dims: int  # in registers; the tensor cores read the rest from shared memory


_VARIANTS = {64: Variant(3, 12, 8, 64), 128: Variant(3, 5, 16, 64), 256: Variant(2, 5, 0, 0)}


class _Arguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("queries", "positions", "last_keys", "plan")),
        *((name, ctypes.c_void_p) for name in ("tickets", "result", "float_result")),
        *((name, ctypes.c_void_p) for name in ("part_totals", "part_stats", "sinks", "overflow")),
        ("scale", ctypes.c_float),
        ("window", ctypes.c_int),
        ("causal", ctypes.c_int),
    )


class PrefillKernel:
    def __init__(
        self, heads: Heads, causal: bool, chip: Chip, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._heads, self._causal, self._programs = heads, causal, chip.sm_count
        variant = _VARIANTS[heads.dim]
        self._consumers = variant.consumers
        self._kernel = _kernel(heads, dtype)
        shape = chip.sm_count * variant.consumers * TILE, heads.dim - 8 * variant.held
        self._overflow = torch.empty(shape, dtype=torch.float32, device=device)

    def tile(self, tokens: int) -> int:
        """The rows of a job. Larger jobs are more efficient, but may leave SMs idle at the end."""

        def duration(consumers: int) -> int:
            jobs = -(-tokens * self._heads.group // (consumers * TILE)) * self._heads.kv
            return -(-jobs // self._programs) * (consumers + 1)

        return TILE * min(range(self._consumers, 0, -1), key=duration)

    def __call__(
        self,
        result: Tensor,
        queries: Tensor,
        cache: Tensor,
        positions: Tensor,
        last_keys: Tensor | None,
        plan: Tensor,
        tickets: Tensor,
        parts: list[Tensor],
        scoring: Scoring,
    ) -> None:
        results = (None, result) if result.dtype == torch.float32 else (result, None)
        inputs = queries, positions, last_keys, plan, tickets
        tensors = *inputs, *results, *parts, scoring.sinks, self._overflow
        pointers = (None if tensor is None else tensor.data_ptr() for tensor in tensors)
        lines = cache.view(-1, self._heads.dim // _LINE, _LINE).transpose(0, 1)
        self._kernel(
            *(self._programs, _WARP_GROUP * (self._consumers + 1), _SHARED_MEMORY),
            tensor_map(lines, [len(lines), PAGE, _LINE], swizzled=True),
            _Arguments(*pointers, scoring.scale, scoring.window, self._causal),
        )


def precompile(heads: Heads, dtype: torch.dtype) -> None:
    """Into the cache on disk. It needs no GPU, so any thread may do it."""
    compile_cached(*_build(heads, dtype))


@cache
def _kernel(heads: Heads, dtype: torch.dtype) -> Kernel:
    return load_kernels(*_build(heads, dtype), _SHARED_MEMORY)[0]


def _build(heads: Heads, dtype: torch.dtype) -> tuple[Path, list[str], dict[str, str]]:
    sizes = heads.dim, heads.kv, heads.group, *_VARIANTS[heads.dim]
    name = f"prefill_attention<{', '.join(map(str, sizes))}>"
    return Path(__file__).with_name("prefill.cu"), [name], {"TYPE": type_name(dtype)}
