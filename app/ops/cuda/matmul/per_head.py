"""A small matmul for each head, which takes queries into the latent and values out of it."""

import triton
import triton.language as tl
from torch import Tensor

from ..launch import await_inputs, launch

_TILE = 64


@triton.jit(do_not_specialize=["tokens"])
def _per_head_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    tokens: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    head, k = tl.program_id(2), tl.arange(0, TILE)
    m = (tl.program_id(0) * TILE + k).to(tl.int64)[None, :]
    n = (tl.program_id(1) * TILE + k)[:, None]
    weights = weight + (head * OUTPUTS + n) * INPUTS + k[None, :]
    values = x + m * TOKEN_STRIDE + head * HEAD_STRIDE + k[:, None]
    total = tl.zeros((TILE, TILE), tl.float32)
    await_inputs()
    for start in range(0, INPUTS, TILE):
        inside = start + k < INPUTS
        left = tl.load(weights + start, (n < OUTPUTS) & inside[None, :], 0.0)
        total = tl.dot(left, tl.load(values + start, (m < tokens) & inside[:, None], 0.0), total)
    cells = (m * tl.num_programs(2) + head) * OUTPUTS + n
    tl.store(y + cells, total, (m < tokens) & (n < OUTPUTS))


def per_head_matmul(weight: Tensor, x: Tensor) -> Tensor:
    (heads, outputs, inputs), tokens = weight.shape, len(x)
    y = x.new_empty(tokens, heads * outputs)
    grid = triton.cdiv(tokens, _TILE), triton.cdiv(outputs, _TILE), heads
    strides = x.stride(0), x.stride(1)
    launch(_per_head_kernel, grid, x, weight, y, tokens, *strides, outputs, inputs, _TILE)
    return y
