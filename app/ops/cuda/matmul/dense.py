"""Dense matmuls: one pass over the inputs, in order, into one float32 sum.

An activation reads the result as it would have been stored, so fusing it changes no bit.
"""

from dataclasses import dataclass, replace

import triton
import triton.language as tl
from torch import Tensor

from ...base import Activation
from ..chip import Chip
from ..elementwise import activated
from ..launch import await_inputs, launch

FEW_TOKENS = 16


@dataclass(frozen=True)
class Tile:
    rows: int
    outputs: int
    inputs: int
    stages: int
    warps: int

    def fitted(self, chip: Chip, itemsize: int = 2) -> "Tile":
        """With no more stages than shared memory holds. Their number changes no bit."""
        stage_bytes = (self.rows + self.outputs) * self.inputs * itemsize
        return replace(self, stages=min(self.stages, chip.shared_memory // stage_bytes))


@triton.jit(do_not_specialize=["rows"])
def _dense_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    inputs: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    EVEN: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    row_tiles = tl.cdiv(rows, ROWS)
    m = tl.program_id(0) % row_tiles * ROWS + tl.arange(0, ROWS)
    first, line, k = (
        tl.program_id(0) // row_tiles * WIDTH,
        tl.arange(0, OUTPUTS),
        tl.arange(0, INPUTS),
    )
    if GATED:  # eight gates and then their partners, so that a thread holds both
        n = tl.minimum(first + line // 16 * 8 + line % 8, width - 1) + line // 8 % 2 * width
    else:
        n = tl.minimum(first + line, width - 1)
    live = m[None, :] < rows
    weights = weight + n.to(tl.int64)[:, None] * inputs + k[None, :]
    values = x + m.to(tl.int64)[None, :] * inputs + k[:, None]
    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    await_inputs()
    for start in range(0, inputs, INPUTS):
        if EVEN:
            left, right = tl.load(weights + start), tl.load(values + start, live, 0.0)
        else:
            inside = start + k < inputs
            left = tl.load(weights + start, inside[None, :], 0.0)
            right = tl.load(values + start, live & inside[:, None], 0.0)
        total = tl.dot(left, right, total)
    if bias is not None:
        total += tl.load(bias + n).to(tl.float32)[:, None]
    total = total.to(y.dtype.element_ty).to(tl.float32)
    if GATED:
        gate, up = total.reshape(WIDTH // 8, 2, 8, ROWS).permute(0, 2, 3, 1).split()
        total = (activated(gate, ACTIVATION) * up).reshape(WIDTH, ROWS)
    elif ACTIVATION is not None:
        total = activated(total, ACTIVATION)
    columns = first + tl.arange(0, WIDTH)[:, None]
    tl.store(y + m.to(tl.int64)[None, :] * width + columns, total, live & (columns < width))


def dense_matmul(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    tile: Tile,
    activation: Activation | None = None,
    gated: bool = False,
) -> Tensor:
    (rows, inputs), width = x.shape, len(weight) // (1 + gated)
    y = x.new_empty(rows, width)
    launch(
        _dense_kernel,
        (triton.cdiv(rows, tile.rows) * triton.cdiv(len(weight), tile.outputs),),
        *(x, weight, bias, y, rows, width, inputs, activation, gated),
        *(tile.rows, tile.outputs, tile.inputs),
        EVEN=inputs % tile.inputs == 0,
        num_stages=tile.stages,
        num_warps=tile.warps,
    )
    return y
