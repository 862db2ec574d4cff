"""One matmul of every expert, in one kernel: a program takes a tile of one expert's pairs.

Each output is one pass over the inputs into one float32 sum, whatever the tile.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ... import experts as definition
from ...experts import ExpertActivation, ExpertMatrices
from ...quantized import Quantized, in_runs, stack
from ..chip import Chip
from ..elementwise import activated
from ..launch import await_inputs, launch
from ..matmul.dense import Tile
from ..matmul.packed import CHUNK, adjacent_inputs, pack_runs, settled, unpack_chunk
from ..matmul.unpack import ptx
from .routing import COUNT_STRIDE, Routes

ALPHA, LIMIT = tl.constexpr(definition.SWIGLU_ALPHA), tl.constexpr(definition.SWIGLU_LIMIT)
_WIDEST_TILE = 128  # packed outputs are padded to it, so that their loads need no mask


@triton.jit
def _find_tile(
    counts: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: "Any",
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's expert, that expert's pairs, and its tile's row and column among them."""
    experts = tl.arange(0, BLOCK)
    pairs = tl.load(counts + experts * COUNT_STRIDE, experts < EXPERTS, 0)
    row_tiles = tl.cdiv(pairs, ROWS)
    before = tl.cumsum(row_tiles, 0) <= tl.program_id(0) // COLUMNS
    expert = tl.sum(before.to(tl.int32))
    count = tl.sum(tl.where(experts == expert, pairs, 0))
    place = tl.program_id(0) - tl.sum(tl.where(before, row_tiles, 0)) * COLUMNS
    # Neighbouring programs take the same weights, and so find them in the cache.
    height = tl.maximum(tl.cdiv(count, ROWS), 1)
    return expert, count, place % height, place // height


@triton.jit
def _gated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "clamped_swiglu":
        gate = tl.minimum(gate, LIMIT, tl.PropagateNan.ALL)
        up = tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL)
        return gate * tl.sigmoid(gate * ALPHA) * (up + 1)
    else:
        return activated(gate, ACTIVATION) * up


@triton.jit(do_not_specialize=["tokens"])
def _grouped_kernel(
    x: tl.tensor,
    weight: "Any",
    factors: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,  # of an expert's stored matrix
    DEPTH: tl.constexpr,  # likewise, its inputs
    WIDTH: tl.constexpr,  # of y
    X_WIDTH: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    ACTIVATION: tl.constexpr,
    HAS_TMA: tl.constexpr,
    UNPACK: tl.constexpr,
    WORDS: tl.constexpr,
    RUNS: tl.constexpr,
    ADJACENT: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    GATED: tl.constexpr = ACTIVATION is not None
    TILE_WIDTH: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    if GATED:  # the first matmul lets the second in only after this, when the routes are final
        await_inputs()
    columns: tl.constexpr = (WIDTH + TILE_WIDTH - 1) // TILE_WIDTH
    expert, count, row_tile, column = _find_tile(counts, EXPERTS, BLOCK, ROWS, columns)
    if count == 0:
        if tl.program_id(0) == 0:
            await_inputs()
        return
    m, k = row_tile * ROWS + tl.arange(0, ROWS), tl.arange(0, INPUTS)
    n, live = column * OUTPUTS + tl.arange(0, OUTPUTS), (m < count)[None, :]
    pair = tl.load(pairs + expert * tokens + m, m < count, 0).to(tl.int64)[None, :]
    values = x + pair // PAIRS_PER_ROW * X_WIDTH
    if UNPACK is not None:
        first_chunk = expert.to(tl.int64) * (DEPTH // INPUTS)
        weight += (first_chunk * WORDS * HEIGHT + n[:, None]) * 16 + tl.arange(0, 16)[None, :]
        factors += (first_chunk * HEIGHT + n[:, None]) * RUNS + tl.arange(0, RUNS)[None, :]
    elif not HAS_TMA:
        rows = expert.to(tl.int64) * HEIGHT + tl.minimum(n, HEIGHT - 1)
        weight += rows[:, None] * DEPTH + k[None, :]
    if not GATED:
        await_inputs()

    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for step in range((DEPTH + INPUTS - 1) // INPUTS):
        inputs = step * INPUTS + k
        if order is not None:
            inputs = tl.load(order + expert * DEPTH + inputs)
        if order is None and X_WIDTH % INPUTS == 0 and X_WIDTH == DEPTH:
            right = tl.load(values + inputs[:, None], live, 0.0)
        else:
            right = tl.load(values + inputs[:, None], live & (inputs < X_WIDTH)[:, None], 0.0)
        if UNPACK is not None:
            first = tl.load(weight + step * (WORDS * HEIGHT * 16))
            second = tl.load(weight + (step * 2 + 1) * (HEIGHT * 16)) if WORDS == 2 else first
            scaling = tl.load(factors + step * (HEIGHT * RUNS))
            left = unpack_chunk(first, second, scaling, UNPACK, ADJACENT)
            total = settled(tl.dot(left.to(right.dtype, bitcast=True), right, total))
        elif HAS_TMA:
            left = weight.load([expert * HEIGHT + column * OUTPUTS, step * INPUTS])
            total = tl.dot(left, right, total)
        else:
            left = tl.load(weight + step * INPUTS, (inputs < DEPTH)[None, :], 0.0)
            total = tl.dot(left, right, total)

    if bias is not None:
        total += tl.load(bias + expert * HEIGHT + n, n < HEIGHT).to(tl.float32)[:, None]
    if GATED:
        gate, up = total.reshape(TILE_WIDTH // 8, 2, 8, ROWS).permute(0, 2, 3, 1).split()
        total = _gated(gate, up, ACTIVATION).reshape(TILE_WIDTH, ROWS)
    outputs = column * TILE_WIDTH + tl.arange(0, TILE_WIDTH)[:, None]
    tl.store(y + pair * WIDTH + outputs, total, live & (outputs < WIDTH))


class GroupedMatmul:
    """With an activation it is the first, from each token's input to its pairs' features."""

    def __init__(
        self,
        matrices: ExpertMatrices,
        activation: ExpertActivation | None,
        dtype: torch.dtype,
        chip: Chip,
    ) -> None:
        weights, self.activation, self._chip = matrices.weights, activation, chip
        first = weights[0] if isinstance(weights, Tensor) else weights[0].codes
        self.experts, self.width = len(weights), len(first) // (2 if activation else 1)
        self.inputs = first.shape[1]
        self.factors: Tensor | None = None
        self.order: Tensor | None = None
        self.unpack: str | None = None
        self.words, self.runs, self.bytes = 0, 0, 0
        rows = _row_order(len(first), activation is not None).to(first.device)
        if isinstance(weights, Tensor):
            self.weight = weights.index_select(1, rows) if activation else weights.contiguous()
            self.depth = first.shape[1]
        else:
            rows = F.pad(rows, (0, -len(rows) % _WIDEST_TILE))
            self._pack(weights, rows, dtype)
        self.height, self.is_packed = len(rows), self.unpack is not None
        self.bias = None if matrices.bias is None else matrices.bias.index_select(1, rows)
        self._has_tma = chip.has_tma and not self.is_packed and self.depth % 8 == 0
        self.shape = self.weight.shape, self.unpack, self.runs, self.order is None

    def __call__(self, x: Tensor, routes: Routes, tile: Tile) -> Tensor:
        tokens, top_k = routes.weights.shape
        y = x.new_empty(tokens * top_k, self.width)
        weight: Any = self.weight
        if self._has_tma:
            weight = TensorDescriptor.from_tensor(weight.flatten(0, 1), [tile.outputs, tile.inputs])
        # Each expert that is in use may end in a tile with as little as one pair.
        used = min(self.experts, len(y))
        row_tiles = min(used + (len(y) - used) // tile.rows, used * triton.cdiv(tokens, tile.rows))
        columns = triton.cdiv(self.width, tile.outputs // (2 if self.activation else 1))
        launch(
            _grouped_kernel,
            (row_tiles * columns,),
            *(x, weight, self.factors, self.order, self.bias, y),
            *(routes.counts, routes.pairs, tokens),
            EXPERTS=self.experts,
            BLOCK=triton.next_power_of_2(self.experts),
            HEIGHT=self.height,
            DEPTH=self.depth,
            WIDTH=self.width,
            X_WIDTH=x.shape[1],
            PAIRS_PER_ROW=top_k if self.activation else 1,
            ACTIVATION=self.activation,
            HAS_TMA=self._has_tma,
            UNPACK=self.unpack,
            WORDS=self.words,
            RUNS=self.runs,
            ADJACENT=adjacent_inputs(self._chip),
            ROWS=tile.rows,
            OUTPUTS=tile.outputs,
            INPUTS=tile.inputs,
            num_stages=self._stages(tile),
            num_warps=tile.warps,
        )
        return y

    def _stages(self, tile: Tile) -> int:
        weight_bytes = 16 * 4 * self.words + 4 * self.runs or 2 * tile.inputs
        stage_bytes = tile.outputs * weight_bytes + tile.rows * tile.inputs * 2
        return min(tile.stages, (self._chip.shared_memory - 1024) // stage_bytes)

    def _pack(self, matrices: Sequence[Quantized], rows: Tensor, dtype: torch.dtype) -> None:
        """To [expert, chunk, word, output, cell]. With act-order, each has columns of its own."""
        first, count = matrices[0], len(matrices)
        if all(first.stacks_with(matrix) for matrix in matrices):
            starts = torch.arange(count, device=rows.device)[:, None] * len(first.codes)
            runs = [in_runs(_select(stack(matrices), (starts + rows).flatten()), CHUNK)]
        else:
            runs = [in_runs(_select(matrix, rows), CHUNK) for matrix in matrices]
        length = min(each.length for each in runs)
        self.depth, inputs = max(each.codes.shape[1] for each in runs), first.codes.shape[1]

        def joined(parts: list[Tensor], width: int, value: int = 0) -> Tensor:
            return torch.cat(
                [F.pad(part, (0, width - part.shape[1]), value=value) for part in parts]
            )

        scales, zeros = (
            joined(
                [getattr(each, name).repeat_interleave(each.length // length, 1) for each in runs],
                self.depth // length,
            )
            for name in ("scales", "zeros")
        )
        codes = joined([each.codes for each in runs], self.depth)
        whole = replace(runs[0], length=length, codes=codes, scales=scales, zeros=zeros)
        cells, factors = pack_runs(whole, first.kind, dtype, self._chip)
        self.weight = cells.unflatten(2, (count, -1)).movedim(2, 0).contiguous()
        self.factors = factors.unflatten(1, (count, -1)).movedim(1, 0).contiguous()
        if any(each.order is not None for each in runs):
            in_order = torch.arange(inputs, device=rows.device)
            orders = [(in_order if each.order is None else each.order)[None] for each in runs]
            order = joined(orders, self.depth, -1).expand(count, -1)
            self.order = order.masked_fill(order < 0, inputs).int().contiguous()
        self.unpack, self.words, self.runs = (
            ptx(first.kind, dtype),
            len(cells[0]),
            CHUNK // length,
        )
        self.bytes = self.weight.nbytes + self.factors.nbytes


def _row_order(outputs: int, gated: bool) -> Tensor:
    """Eight gates and then their partners, so that a thread holds both. The last may repeat."""
    if not gated:
        return torch.arange(outputs)
    size = outputs // 2
    gates = torch.arange(-(-size // 8) * 8).clamp(max=size - 1).view(-1, 8)
    return torch.cat([gates, gates + size], 1).flatten()


def _select(matrix: Quantized, rows: Tensor) -> Quantized:
    codes, scales, zeros = (part[rows] for part in (matrix.codes, matrix.scales, matrix.zeros))
    return replace(matrix, codes=codes, scales=scales, zeros=zeros)
