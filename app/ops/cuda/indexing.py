"""The lookups at a step's ends. torch's own take longer, and overlap with no neighbour."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import await_inputs, launch


@triton.jit(do_not_specialize=["count"])
def _take_kernel(
    table: tl.tensor,
    indices: tl.tensor,
    taken: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    await_inputs()
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    sources = tl.load(indices + rows, rows < count).to(tl.int64)
    live = (rows < count) & (columns < WIDTH)
    tl.store(taken + rows * WIDTH + columns, tl.load(table + sources * WIDTH + columns, live), live)


def take(table: Tensor, indices: Tensor) -> Tensor:
    count, width = len(indices), table.shape[1:].numel()
    taken, block = table.new_empty(count, *table.shape[1:]), 128 if width == 1 else 2048
    columns = min(block, triton.next_power_of_2(width))
    rows = block // columns
    grid = triton.cdiv(count, rows), triton.cdiv(width, columns)
    launch(_take_kernel, grid, table.contiguous(), indices, taken, count, width, rows, columns)
    return taken


@triton.jit
def _put_kernel(table: tl.tensor, cells: tl.tensor, tokens: tl.tensor, limit: tl.tensor) -> None:
    await_inputs()
    token = tl.load(tokens + tl.program_id(0))
    tl.store(table + tl.load(cells + tl.program_id(0)), tl.minimum(tl.maximum(token, 0), limit - 1))


def put_tokens(table: Tensor, cells: Tensor, tokens: Tensor, limit: int) -> None:
    launch(_put_kernel, (len(tokens),), table, cells, tokens, limit, num_warps=1)
