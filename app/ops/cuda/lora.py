"""LoRA's terms in two kernels: one shrinks the inputs to the rank, and one expands them again.

A program takes one tile of the plan. Both kernels and the order of their sums are the same for
every token count. The grid has room for the most tiles that there can be, so a graph can replay it.
A program reads its first weights while the kernel before it still runs.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ..base import Ints
from ..lora import ROW_UNIT, TILE, Lora, Targets, padded
from .launch import await_inputs, launch

_TILE, _ROW_UNIT = tl.constexpr(TILE), tl.constexpr(ROW_UNIT)
_RANKS = tl.constexpr(16)  # at a time
_INPUTS, _OUTPUTS = tl.constexpr(256), tl.constexpr(512)
# A few tiles would leave most of the GPU idle, so the inputs are cut into segments.
_MAX_SEGMENTS, _MIN_SEGMENT = 8, 512


@triton.jit
def _read_plan(
    plan: tl.tensor,
    modules: tl.tensor,
    index: tl.tensor,
    weights: tl.tensor,
    module: tl.tensor,
    index_stride: tl.tensor,
    weights_stride: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The tile's tokens, their adapter's rank in the module, and its A. Spare tiles get rank 0."""
    tile, used = plan + 1 + tl.program_id(0) * (1 + _TILE), tl.program_id(0) < tl.load(plan)
    adapter_index = tl.load(tile, used, 0).to(tl.int64)
    tokens = tl.load(tile + 1 + tl.arange(0, _TILE)).to(tl.int64)
    entry = index + adapter_index * index_stride + 2 * tl.load(modules + 3 * module)
    start = adapter_index * weights_stride + tl.multiple_of(tl.load(entry + 1), _ROW_UNIT)
    return tokens[:, None], tl.load(entry, used, 0).to(tl.int32), weights + start


@triton.jit
def _cells(
    low: tl.tensor,
    module: tl.tensor,
    block: tl.tensor,
    MODULES: tl.constexpr,
    BLOCKS: tl.constexpr,
    SEGMENTS: tl.constexpr,
) -> tl.tensor:
    """The first segment's sums in `low`, which is [tile, module, block, segment, token, rank]."""
    place = (tl.program_id(0).to(tl.int64) * MODULES + module) * BLOCKS + block
    cells = tl.arange(0, _TILE)[:, None] * _RANKS + tl.arange(0, _RANKS)[None, :]
    return low + place * (SEGMENTS * _TILE * _RANKS) + cells


@triton.jit(do_not_specialize=["index_stride"])
def _shrink_kernel(
    x: tl.tensor,
    low: tl.tensor,
    plan: tl.tensor,
    modules: tl.tensor,
    index: tl.tensor,
    weights: tl.tensor,
    index_stride: tl.tensor,
    weights_stride: tl.tensor,
    A_STRIDE: tl.constexpr,
    MODULES: tl.constexpr,
    BLOCKS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    SEGMENT: tl.constexpr,
    X_STRIDE: tl.constexpr,
    INPUTS: tl.constexpr,
    INPUT_STEP: tl.constexpr,
    LOOKUP: tl.constexpr,
) -> None:
    segment, module, block = tl.program_id(1), tl.program_id(2) // BLOCKS, tl.program_id(2) % BLOCKS
    tokens, rank, a = _read_plan(
        plan, modules, index, weights, module, index_stride, weights_stride
    )
    if block * _RANKS < rank:
        ranks = block * _RANKS + tl.arange(0, _RANKS)[None, :]
        rows, live = a + ranks.to(tl.int64) * A_STRIDE, tokens >= 0
        if LOOKUP:
            await_inputs()
            ids = tl.load(x + tokens * X_STRIDE, live, 0)
            total = tl.load(rows + ids, ranks < rank, 0.0).to(tl.float32)
        else:
            values = x + tokens * X_STRIDE + module * INPUT_STEP
            first = segment * SEGMENT + tl.arange(0, _INPUTS)
            right = tl.load(
                rows + first[:, None], (ranks < rank) & (first < A_STRIDE)[:, None], 0.0
            )
            await_inputs()
            left = tl.load(values + first[None, :], live & (first < INPUTS)[None, :], 0.0)
            total = tl.dot(left, right)
            for start in range(_INPUTS, SEGMENT, _INPUTS):
                k = first + start
                left = tl.load(values + k[None, :], live & (k < INPUTS)[None, :], 0.0)
                right = tl.load(rows + k[:, None], (ranks < rank) & (k < A_STRIDE)[:, None], 0.0)
                total = tl.dot(left, right, total)
        cells = _cells(low, module, block, MODULES, BLOCKS, SEGMENTS)
        tl.store(cells + segment * (_TILE * _RANKS), total)
    elif tl.program_id(0) + segment + tl.program_id(2) == 0:  # one program must
        await_inputs()


@triton.jit
def _sum_segments(cells: tl.tensor, SEGMENTS: tl.constexpr) -> tl.tensor:
    total = tl.load(cells)
    for segment in tl.static_range(1, SEGMENTS):
        total += tl.load(cells + segment * (_TILE * _RANKS))
    return total


@triton.jit(do_not_specialize=["index_stride"])
def _expand_kernel(
    y: tl.tensor,
    low: tl.tensor,
    plan: tl.tensor,
    modules: tl.tensor,
    index: tl.tensor,
    weights: tl.tensor,
    index_stride: tl.tensor,
    weights_stride: tl.tensor,
    A_STRIDE: tl.constexpr,
    MODULES: tl.constexpr,
    BLOCKS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    Y_STRIDE: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    start, module = tl.program_id(1) * _OUTPUTS, tl.program_id(2)
    first = tl.multiple_of(tl.load(modules + 3 * module + 1), ALIGNMENT)
    width = tl.multiple_of(tl.load(modules + 3 * module + 2), ALIGNMENT)
    tokens, rank, a = _read_plan(
        plan, modules, index, weights, module, index_stride, weights_stride
    )
    if (rank > 0) & (start < width):
        columns, stride = start + tl.arange(0, _OUTPUTS)[None, :], tl.cdiv(width, _ROW_UNIT)
        stride *= _ROW_UNIT
        ranks = tl.arange(0, _RANKS)[:, None]
        b = a + rank.to(tl.int64) * A_STRIDE + ranks.to(tl.int64) * stride + columns
        right = tl.load(b, (ranks < rank) & (columns < stride), 0.0)
        await_inputs()
        outputs, live = y + tokens * Y_STRIDE + first + columns, (tokens >= 0) & (columns < width)
        before = tl.load(outputs, live, 0.0)
        cells = _cells(low, module, 0, MODULES, BLOCKS, SEGMENTS)
        total = tl.dot(_sum_segments(cells, SEGMENTS).to(right.dtype), right)
        if BLOCKS > 1:
            for block in range(1, tl.cdiv(rank, _RANKS)):
                cells += SEGMENTS * _TILE * _RANKS
                b += _RANKS * stride
                right = tl.load(b, (block * _RANKS + ranks < rank) & (columns < stride), 0.0)
                total = tl.dot(_sum_segments(cells, SEGMENTS).to(right.dtype), right, total)
        tl.store(outputs, before.to(tl.float32) + total, live)
    elif tl.program_id(0) + start + module == 0:
        await_inputs()


class TiledLora(Lora):
    def allocate(self, count: int, size: int, modules: int, max_tokens: int) -> None:
        super().allocate(count, size, modules, max_tokens)
        room = 1 + self._max_tiles(max_tokens) * (1 + TILE)  # their number comes first
        self._plan = torch.zeros(room, dtype=torch.int32, device=self.ops.device)

    def plan(self, adapter_indices: Ints) -> None:
        super().plan(adapter_indices)
        self.ops.upload(np.append(np.int32(len(self.tiles)), self.tiles), self._plan)

    def add(self, x: Tensor, y: Tensor, targets: Targets) -> None:
        tiles, modules, inputs = self._max_tiles(len(x)), len(targets.modules), targets.inputs
        blocks = triton.cdiv(targets.max_rank, _RANKS.value)
        segments = 1 if targets.lookup else min(triton.cdiv(inputs, _MIN_SEGMENT), _MAX_SEGMENTS)
        segment = triton.cdiv(inputs, segments * _INPUTS.value) * _INPUTS.value
        low = y.new_empty(tiles, modules, blocks, segments, TILE, _RANKS.value, dtype=torch.float32)
        shared = (
            *(low, self._plan, targets.modules, self.index, self.weights),
            *(self.index.stride(0), self.weights.stride(0), padded(inputs)),
            *(modules, blocks, segments),
        )
        x = x.contiguous()  # a lone row may keep any stride, which would ask for another kernel
        reading = segment, x.shape[1:].numel(), inputs, targets.input_step, targets.lookup
        launch(_shrink_kernel, (tiles, segments, modules * blocks), x, *shared, *reading)
        grid = tiles, triton.cdiv(targets.max_width, _OUTPUTS.value), modules
        launch(_expand_kernel, grid, y, *shared, y.stride(0), targets.alignment)

    def _max_tiles(self, tokens: int) -> int:
        return min(tokens, tokens // TILE + len(self.weights))
