"""Sigmoid gates and soft caps. Each works in place, in float32."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import admit_next, await_inputs, launch

_BLOCK = 1024


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 1 - 2 / (tl.exp2(tl.minimum(x, 20.0, tl.PropagateNan.ALL) * 2.8853900817779268) + 1)


@triton.jit
def _gate_kernel(
    x: tl.tensor,
    gates: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    admit_next(EARLY)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, cells = columns < WIDTH, x + row * WIDTH + columns
    await_inputs()
    shares = tl.sigmoid(tl.load(gates + row * STRIDE + columns, inside, 0.0).to(tl.float32))
    tl.store(cells, tl.load(cells, inside, 0.0).to(tl.float32) * shares, inside)


def gate(x: Tensor, gates: Tensor, early: bool) -> Tensor:
    grid = len(x), triton.cdiv(x.shape[1], _BLOCK)
    launch(_gate_kernel, grid, x, gates, x.shape[1], gates.stride(0), _BLOCK, early)
    return x


@triton.jit
def _gated_sum_kernel(
    total: tl.tensor,
    term: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    admit_next(EARLY)
    columns = tl.arange(0, BLOCK)
    inside, cells = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    row = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    await_inputs()
    score = tl.sum(tl.load(x + cells, inside, 0.0).to(tl.float32) * row)
    gated = tl.load(term + cells, inside, 0.0).to(tl.float32) / (1 + tl.exp(-score))
    tl.store(total + cells, tl.load(total + cells, inside, 0.0).to(tl.float32) + gated, inside)


def gated_sum(total: Tensor, term: Tensor, x: Tensor, weight: Tensor, early: bool) -> Tensor:
    sizes = x.shape[1], triton.next_power_of_2(x.shape[1])
    launch(_gated_sum_kernel, (len(x),), total, term, x, weight, *sizes, early)
    return total


@triton.jit
def _soft_cap_kernel(
    logits: tl.tensor,
    cap: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, cells = columns < WIDTH, logits + tl.program_id(0).to(tl.int64) * STRIDE + columns
    await_inputs()
    tl.store(cells, cap * tanh(tl.load(cells, inside, 0.0).to(tl.float32) / cap), inside)


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    (rows, width), block = logits.shape, 4 * _BLOCK
    grid = rows, triton.cdiv(width, block)
    launch(_soft_cap_kernel, grid, logits, cap, width, logits.stride(0), block)
    return logits
