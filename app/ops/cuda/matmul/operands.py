"""How the matmuls in CUDA C++ are told their types, and where their operands lie."""

from typing import Any

import torch
from torch import Tensor

from ..nvrtc import tensor_map, type_name

PANEL = 64  # inputs in a line of shared memory
GROUP = 8  # lines of a packed matrix that are copied together


def macros(dtype: torch.dtype, unpack_ptx: str = "") -> dict[str, str]:
    return {
        "TYPE": type_name(dtype),
        "UNPACK": unpack_ptx.replace("%", "%%").replace("$", "%").replace("\n", " "),
    }


def wgmma(columns: int, dtype: torch.dtype) -> dict[str, str]:
    """The macro for a warp group's matmul of 64 rows, with the operands of its sums."""
    kind, sums = type_name(dtype), ", ".join(f"%{at}" for at in range(columns // 2))
    return {"WGMMA": f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind} {{{sums}}}"}


def in_chunks(matrix: Tensor, parts: int, lines: int, chunks: int) -> Any:
    """One copy brings several chunks of a tile, with the lines of the parts in turn."""
    view = matrix.view(parts, len(matrix) // parts, -1, PANEL).permute(2, 1, 0, 3)
    return tensor_map(view, [chunks, lines // parts, parts, PANEL], swizzled=True)


def in_groups(layers: Tensor, parts: int, lines: int, count: int) -> Any:
    """One copy brings a tile of `count` [line, word] layers, with the parts' groups in turn."""
    halves = layers.view(torch.int16)
    view = halves.view(len(halves), parts, -1, GROUP * halves.shape[2]).transpose(1, 2)
    return tensor_map(view, [count, lines // parts // GROUP, parts, view.shape[3]], swizzled=False)
