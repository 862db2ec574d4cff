"""Gated DeltaNet on tensor cores, in tiles of 16 tokens that start at fixed positions.

A stored matrix ends where a tile does. A step that starts within a tile replays that tile's earlier
tokens from a ring, and no token's result depends on those after it, so prefill and decode give the
same bits. Decoding then writes a matrix once in 16 steps, which nearly halves its traffic.

With S the matrix before a tile, and a row for each token, the tile comes down to
    errors = V - recall * K S'
    outputs = carry * Q S' + Read errors
    S = decay * S + (Write errors)' K
where Read, Write and the scales depend on neither S nor V, so all tiles work them out at once.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import recurrent
from ..base import Ops
from ..recurrent import DeltaWeights, Recurrence, StateShape, StateSpans
from .launch import await_inputs, launch, prefetch

_TILE = 16
_SCAN = {"SLAB": 64, "STAGES": 3, "maxnreg": 168}  # a slab's value dims, 16 for each warp
TILE, L2_EPS = tl.constexpr(_TILE), tl.constexpr(recurrent.L2_EPS)
AHEAD = tl.constexpr(4)  # a scan prefetches the matrix of the sequence this many places on

# A plan is [tokens, sequences, tiles | a record for each sequence | the record of each token | and
# of each tile]. A record is FIELDS integers, and then the blocks of the sequence's state.
HEADER, FIELDS = tl.constexpr(4), tl.constexpr(6)


class _Sizes(NamedTuple):
    """A slot has room for one head's vector in 16 bits, so two slots make a line.

    A layer's state is its matrices, with a line for each value dim; a ring of inputs to the
    convolution; and a ring of tokens to replay, each [keys | values | betas and decays].
    """

    KEY_HEADS: Any
    HEADS: Any
    KEY_DIM: Any
    DIM: Any
    TAPS: Any
    MIXED_HEADS: Any  # of queries, keys and values
    CONVOLVED: Any
    WIDTH: Any
    SLOT: Any
    DIMS: Any  # the next power of two
    INPUTS_AT: Any
    INPUTS: Any
    REPLAYS_AT: Any
    REPLAYS: Any
    REPLAY_SLOTS: Any
    PART_SLOTS: Any
    PART_VALUES: Any
    PARTS: Any
    RECORD: Any


@triton.jit
def _fields(record: tl.tensor) -> "Any":
    """Its token and tile origins, to add to a position or its tile; start, end, base, commit."""
    token_origin, tile_origin = tl.load(record), tl.load(record + 1)
    start, end = tl.load(record + 2), tl.load(record + 3)
    return token_origin, tile_origin, start, end, tl.load(record + 4), tl.load(record + 5)


@triton.jit
def _owner(plan: tl.tensor, index: tl.tensor, S: "Any") -> tl.tensor:
    return plan + tl.load(plan + HEADER + tl.load(plan + 1) * S.RECORD + index)


@triton.jit
def _offset(record: tl.tensor, pool_size: tl.tensor, slot: tl.tensor, S: "Any") -> tl.tensor:
    """Where a slot of the state lies in the pool, in 16-bit values."""
    part = slot // S.PART_SLOTS
    page = part % S.PARTS * pool_size + tl.load(record + FIELDS + part // S.PARTS)
    return page.to(tl.int64) * S.PART_VALUES + slot % S.PART_SLOTS * S.SLOT


@triton.jit
def _head_columns(heads: tl.tensor, dims: tl.tensor, S: "Any") -> "Any":
    """Where these heads of queries, keys and values lie in the input, and which dims exist."""
    keyed = tl.minimum(heads, 2 * S.KEY_HEADS)
    columns = keyed * S.KEY_DIM + (heads - keyed) * S.DIM + dims
    is_value = (heads >= 2 * S.KEY_HEADS) & (heads < S.MIXED_HEADS)
    return columns, (heads < 2 * S.KEY_HEADS) & (dims < S.KEY_DIM) | is_value & (dims < S.DIM)


@triton.jit(do_not_specialize=["pool_size", "first_slot"])
def _convolve_kernel(
    plan: tl.tensor,
    pool: tl.tensor,
    pool_size: tl.tensor,
    first_slot: tl.tensor,
    x: tl.tensor,
    mixed: tl.tensor,
    weights: tl.tensor,
    S: "Any",
    HEAD_BLOCK: tl.constexpr,
) -> None:
    """One token's queries, keys and values, written to its row of its tile."""
    token = tl.program_id(0)
    if token < tl.load(plan):
        record = _owner(plan, token, S)
        token_origin, tile_origin, start, _, _, _ = _fields(record)
        position, dims = token - token_origin, tl.arange(0, S.DIMS)[None, :]
        heads = (tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK))[:, None]
        columns, live = _head_columns(heads, dims, S)
        ring = first_slot + S.INPUTS_AT + tl.minimum(heads, S.MIXED_HEADS - 1)
        total = tl.zeros((HEAD_BLOCK, S.DIMS), tl.float32)
        await_inputs()
        for tap in tl.static_range(S.TAPS):
            at = position + tl.full((1, 1), tap + 1 - S.TAPS, tl.int32)
            row = x + (token_origin + at).to(tl.int64) * S.WIDTH
            inputs = tl.load(row + columns, live & (at >= start), 0.0)
            if tap < S.TAPS - 1:
                slots = ring + tl.maximum(at, 0) % S.INPUTS * S.MIXED_HEADS
                kept = pool + _offset(record, pool_size, slots, S) + dims
                earlier = tl.load(kept, live & (at >= 0) & (at < start), 0.0)
                inputs = tl.where(at >= start, inputs, earlier)
            weight = tl.load(weights + tap * S.CONVOLVED + columns, live, 0.0)
            total = tl.fma(inputs.to(tl.float32), weight, total)
        tile = (tile_origin + position // TILE).to(tl.int64)
        rows = (tile * S.MIXED_HEADS + heads) * TILE + position % TILE
        tl.store(mixed + rows * S.DIMS + dims, total * tl.sigmoid(total), heads < S.MIXED_HEADS)


@triton.jit
def _diagonal(square: tl.tensor) -> tl.tensor:
    rows = tl.arange(0, TILE)
    return tl.sum(tl.where(rows[:, None] == rows[None, :], square, 0.0), 1)


@triton.jit
def _invert(lower: tl.tensor) -> tl.tensor:
    """Of the identity plus a strictly lower triangle, from ever larger blocks on the diagonal."""
    differ = tl.arange(0, TILE)[:, None] ^ tl.arange(0, TILE)[None, :]
    inverse = tl.where(differ == 0, 1.0, tl.where(differ == 1, -lower, 0.0))
    for level in tl.static_range(1, 4):
        between = tl.where(differ >> level == 1, lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, between), inverse)
    return inverse


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (0.5 - small / 3))  # 1 + small would lose its digits
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small))


@triton.jit(do_not_specialize=["pool_size", "first_slot"])
def _tile_kernel(
    plan: tl.tensor,
    pool: tl.tensor,
    pool_size: tl.tensor,
    first_slot: tl.tensor,
    x: tl.tensor,
    mixed: tl.tensor,
    squares: tl.tensor,
    scales: tl.tensor,
    decay_rates: tl.tensor,
    decay_biases: tl.tensor,
    S: "Any",
) -> None:
    """For one head of one tile: fills in the replayed rows, and works out Read, Write and scales.

    Queries and keys are never normalized. Their lengths go into those results instead.
    """
    tile, head = tl.program_id(0) // S.HEADS, tl.program_id(0) % S.HEADS
    if tile < tl.load(plan + 2):
        record, group = _owner(plan, tl.load(plan) + tile, S), S.HEADS // S.KEY_HEADS
        token_origin, tile_origin, start, end, _, _ = _fields(record)
        rows, dims = tl.arange(0, TILE), tl.arange(0, S.DIMS)[None, :]
        positions = (tile - tile_origin) * TILE + rows
        old, new = positions < start, (positions >= start) & (positions < end)
        ring = first_slot + S.REPLAYS_AT + positions % S.REPLAYS * S.REPLAY_SLOTS
        kept = pool + _offset(record, pool_size, ring + head // group, S)[:, None] + dims
        old_keys = tl.load(kept, old[:, None] & (dims < S.KEY_DIM), 0.0)
        kept = pool + _offset(record, pool_size, ring + S.KEY_HEADS + head, S)[:, None] + dims
        old_values = tl.load(kept, old[:, None] & (dims < S.DIM), 0.0)
        ring += S.KEY_HEADS + S.HEADS
        offsets = _offset(record, pool_size, ring + head // S.SLOT, S) + head % S.SLOT
        old_betas = tl.load(pool + offsets, old, 0.0)
        column = S.HEADS + head
        offsets = _offset(record, pool_size, ring + column // S.SLOT, S) + column % S.SLOT
        old_decays = tl.load(pool + offsets, old, 0.0)
        rate, bias = tl.load(decay_rates + head), tl.load(decay_biases + head)
        await_inputs()

        cells = mixed + tile.to(tl.int64) * (S.MIXED_HEADS * TILE * S.DIMS)
        cells += rows[:, None] * S.DIMS + dims
        key_cells = cells + (S.KEY_HEADS + head // group) * (TILE * S.DIMS)
        tl.store(cells + (2 * S.KEY_HEADS + head) * (TILE * S.DIMS), old_values, old[:, None])
        if head % group == 0:
            tl.store(key_cells, old_keys, old[:, None])
        keys = tl.where(old[:, None], old_keys, tl.load(key_cells, new[:, None], 0.0))
        queries = tl.load(cells + head // group * (TILE * S.DIMS), new[:, None], 0.0)
        gates = x + (token_origin + positions).to(tl.int64) * S.WIDTH + S.WIDTH - 2 * S.HEADS + head
        betas = tl.where(old, old_betas, tl.load(gates, new, 0.0)).to(tl.float32)
        decays = tl.where(old, old_decays, tl.load(gates + S.HEADS, new, 0.0)).to(tl.float32)

        steps = tl.where(old | new, -rate * _softplus(decays + bias), 0.0)
        logs = tl.cumsum(steps, 0)  # of the decay since the tile began
        last = tl.sum(tl.where(rows == TILE - 1, logs, 0.0))
        overlaps = tl.dot(keys, keys.T)
        key_scales = tl.rsqrt(_diagonal(overlaps) + L2_EPS)
        query_scales = tl.rsqrt((_diagonal(tl.dot(queries, queries.T)) + L2_EPS) * S.KEY_DIM)
        betas = tl.sigmoid(betas)
        fading = tl.exp(tl.minimum(logs[:, None] - logs[None, :], 0.0)) * key_scales[None, :]
        lower = overlaps * fading * (betas * key_scales)[:, None]
        changes = _invert(tl.where(rows[:, None] > rows[None, :], lower, 0.0)) * betas[None, :]
        scores = tl.dot(queries, keys.T) * fading * query_scales[:, None]
        read = tl.dot(tl.where(rows[:, None] >= rows[None, :], scores, 0.0), changes)
        write = changes * (tl.exp(last - logs) * key_scales)[:, None]

        square = squares + tl.program_id(0).to(tl.int64) * (2 * TILE * TILE)
        square += rows[:, None] * TILE + rows[None, :]
        tl.store(square, read)
        tl.store(square + TILE * TILE, write)
        scale = scales + tl.program_id(0) * (3 * TILE) + rows
        tl.store(scale, tl.exp(logs) * key_scales)
        tl.store(scale + TILE, tl.exp(logs) * query_scales)
        tl.store(scale + 2 * TILE, tl.exp(last))


@triton.jit(do_not_specialize=["pool_size", "first_slot"])
def _scan_kernel(
    plan: tl.tensor,
    pool: tl.tensor,
    pool_size: tl.tensor,
    first_slot: tl.tensor,
    mixed: tl.tensor,
    squares: tl.tensor,
    scales: tl.tensor,
    result: tl.tensor,
    S: "Any",
    SLAB: tl.constexpr,
    STAGES: tl.constexpr,
    IN_ONE_PART: tl.constexpr,
) -> None:
    """Carries some value dims of one head's matrix through a sequence's tiles, in registers."""
    seq, head = tl.program_id(1), tl.program_id(0) // (S.DIMS // SLAB)
    if seq < tl.load(plan + 1):
        record, key_head = plan + HEADER + seq * S.RECORD, head // (S.HEADS // S.KEY_HEADS)
        token_origin, tile_origin, start, end, base, commit = _fields(record)
        first = tl.program_id(0) % (S.DIMS // SLAB) * SLAB
        columns, rows = first + tl.arange(0, SLAB), tl.arange(0, TILE)
        dims, slot = tl.arange(0, S.DIMS)[None, :], first_slot + 2 * head * S.DIM
        if IN_ONE_PART:  # which saves a pointer for each line
            floats = (pool + _offset(record, pool_size, slot + 2 * first, S)).to(
                tl.pointer_type(tl.float32)
            )
            stored, exists = (
                floats + (tl.arange(0, SLAB)[:, None] * S.SLOT + dims),
                dims < S.KEY_DIM,
            )
        else:
            lines = _offset(record, pool_size, slot + 2 * tl.minimum(columns, S.DIM - 1), S)
            stored = (pool + lines).to(tl.pointer_type(tl.float32))[:, None] + dims
            exists = (columns < S.DIM)[:, None] & (dims < S.KEY_DIM)
        if IN_ONE_PART:  # noqa: SIM102
            # Too few programs fit at once to keep memory busy, so each fetches for a later one.
            if (seq + AHEAD < tl.load(plan + 1)) & (end - base <= TILE):
                later = _offset(record + AHEAD * S.RECORD, pool_size, slot + 2 * first, S)
                prefetch(pool + later, SLAB * S.SLOT * 4)
        # Only this program ever writes it. With a base of 0 it is not there yet.
        matrix = tl.load(stored, exists & (tl.full((1, 1), 0, tl.int32) < base), 0.0)
        await_inputs()
        for at in tl.range(base, end, TILE, num_stages=STAGES):
            tile = (tile_origin + at // TILE).to(tl.int64)
            live = (at + rows < end)[:, None]
            new = live & (at + rows >= start)[:, None]
            cells = mixed + tile * (S.MIXED_HEADS * TILE * S.DIMS) + rows[:, None] * S.DIMS
            queries = tl.load(cells + key_head * (TILE * S.DIMS) + dims, new, 0.0)
            keys = tl.load(cells + (S.KEY_HEADS + key_head) * (TILE * S.DIMS) + dims, live, 0.0)
            cells += (2 * S.KEY_HEADS + head) * (TILE * S.DIMS)
            values = tl.load(cells + columns[None, :], live, 0.0)
            square = squares + (tile * S.HEADS + head) * (2 * TILE * TILE)
            square += rows[:, None] * TILE + rows[None, :]
            read, write = tl.load(square), tl.load(square + TILE * TILE)
            scale = scales + (tile * S.HEADS + head) * (3 * TILE)
            recall, carry = tl.load(scale + rows), tl.load(scale + TILE + rows)
            decay = tl.load(scale + 2 * TILE)

            # Transposed, so that each matmul's result is the next one's left operand as it lies.
            rounded = matrix.to(keys.dtype)
            recalled = tl.dot(rounded, keys.T) * recall[None, :]
            carried = tl.dot(rounded, queries.T) * carry[None, :]
            errors = (values.T.to(tl.float32) - recalled).to(keys.dtype)
            matrix = tl.dot(tl.dot(errors, write.T).to(keys.dtype), keys, matrix * decay)
            outputs = tl.dot(errors, read.T, carried).to(keys.dtype)
            tokens = (token_origin + at + rows).to(tl.int64)[:, None]
            targets = result + (tokens * S.HEADS + head) * S.DIM + columns[None, :]
            tl.store(targets, outputs.T, new & (columns < S.DIM)[None, :])
            if at + TILE == commit:
                tl.store(stored, matrix, exists)


@triton.jit(do_not_specialize=["pool_size", "first_slot"])
def _finish_kernel(
    plan: tl.tensor,
    pool: tl.tensor,
    pool_size: tl.tensor,
    first_slot: tl.tensor,
    x: tl.tensor,
    mixed: tl.tensor,
    result: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    S: "Any",
    HEAD_BLOCK: tl.constexpr,
) -> None:
    """Norms and gates one token's outputs. The rings are written here, once nobody reads them."""
    token = tl.program_id(0)
    if token < tl.load(plan):
        record = _owner(plan, token, S)
        token_origin, tile_origin, _, end, _, commit = _fields(record)
        position, dims = token - token_origin, tl.arange(0, S.DIMS)[None, :]
        heads = (tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK))[:, None]
        inputs = x + token.to(tl.int64) * S.WIDTH
        gain = tl.load(norm + dims, dims < S.DIM, 0.0)
        await_inputs()
        if tl.program_id(1) * HEAD_BLOCK < S.HEADS:
            exists, own = (heads < S.HEADS) & (dims < S.DIM), heads * S.DIM + dims
            cells = result + token.to(tl.int64) * (S.HEADS * S.DIM) + own
            outputs = tl.load(cells, exists, 0.0).to(tl.float32)
            gates = tl.load(inputs + S.CONVOLVED + own, exists, 0.0).to(tl.float32)
            outputs *= tl.rsqrt(tl.sum(outputs * outputs, 1, keep_dims=True) / S.DIM + eps) * gain
            tl.store(cells, outputs * gates * tl.sigmoid(gates), exists)

        columns, live = _head_columns(heads, dims, S)
        heads = tl.minimum(heads, S.MIXED_HEADS - 1)
        if position >= end - S.INPUTS:
            slots = first_slot + S.INPUTS_AT + position % S.INPUTS * S.MIXED_HEADS + heads
            kept = pool + _offset(record, pool_size, slots, S) + dims
            tl.store(kept, tl.load(inputs + columns, live), live)
        if position >= commit:
            ring = first_slot + S.REPLAYS_AT + position % S.REPLAYS * S.REPLAY_SLOTS
            tile = (tile_origin + position // TILE).to(tl.int64)
            rows = (tile * S.MIXED_HEADS + heads) * TILE + position % TILE
            replayed = live & (heads >= S.KEY_HEADS)
            offsets = _offset(record, pool_size, ring + tl.maximum(heads - S.KEY_HEADS, 0), S)
            tl.store(
                pool + offsets + dims, tl.load(mixed + rows * S.DIMS + dims, replayed), replayed
            )
            if tl.program_id(1) == tl.num_programs(1) - 1:
                for first in tl.static_range(0, 2 * S.HEADS, S.SLOT):
                    slot = ring + S.KEY_HEADS + S.HEADS + first // S.SLOT
                    wanted = (dims < S.SLOT) & (first + dims < 2 * S.HEADS)
                    scalars = tl.load(inputs + S.WIDTH - 2 * S.HEADS + first + dims, wanted)
                    tl.store(pool + _offset(record, pool_size, slot, S) + dims, scalars, wanted)


@triton.jit(do_not_specialize=["pool_size"], do_not_specialize_on_alignment=["sources", "targets"])
def _copy_kernel(
    words: tl.tensor,
    pool_size: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    PART_WORDS: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    await_inputs()
    cells = tl.program_id(0) * PIECE + tl.arange(0, PIECE)
    part = words + (tl.program_id(2) * pool_size).to(tl.int64) * PART_WORDS + cells
    source = part + tl.load(sources + tl.program_id(1)).to(tl.int64) * PART_WORDS
    target = part + tl.load(targets + tl.program_id(1)).to(tl.int64) * PART_WORDS
    tl.store(target, tl.load(source, cells < PART_WORDS), cells < PART_WORDS)


class TiledRecurrence(Recurrence):
    stride = _TILE

    def __init__(self, shape: StateShape, ops: Ops) -> None:
        heads, self._ops = shape.heads, ops
        mixed_heads, inputs_at = 2 * heads.key + heads.value, 2 * heads.value * heads.value_dim
        inputs, self._replays = heads.taps - 1 + shape.drafts, _TILE - 1 + shape.drafts
        replay_slots = heads.key + heads.value + triton.cdiv(2 * heads.value, heads.line)
        replays_at = inputs_at + inputs * mixed_heads
        self._dims = dims = max(16, triton.next_power_of_2(heads.line))
        slots = replays_at + self._replays * replay_slots
        super().__init__(shape, triton.cdiv(slots, 2 * dims) * dims)  # so that slabs are aligned
        self._mixed_heads, self._record = mixed_heads, FIELDS.value + self.blocks
        sizes = (
            *(heads.key, heads.value, heads.key_dim, heads.value_dim, heads.taps),
            *(mixed_heads, heads.convolved, heads.width, heads.line, self._dims),
            *(inputs_at, inputs, replays_at, self._replays, replay_slots),
            *(2 * self.part_lines, shape.part_bytes // 2, shape.parts, self._record),
        )
        self._sizes = _Sizes(*map(tl.constexpr, sizes))
        room = HEADER.value + shape.sequences * self._record + shape.tokens
        room += self._most_tiles(shape.tokens)
        self._plan = torch.zeros(room, dtype=torch.int32, device=ops.device)

    def copy(self, memory: Tensor, sources: Tensor, targets: Tensor) -> None:
        words, piece = memory.view(torch.int32), 4096
        parts, pool_size, size = words.shape
        grid = triton.cdiv(size, piece), len(sources), parts
        launch(_copy_kernel, grid, words, pool_size, sources, targets, size, piece)

    def plan(self, spans: StateSpans) -> None:
        counts = np.diff(spans.cu_seqlens)
        ends, first_tiles = spans.starts + counts, spans.bases // _TILE
        tiles = -(-ends // _TILE) - first_tiles
        origins = spans.cu_seqlens[:-1] - spans.starts, tiles.cumsum() - tiles - first_tiles
        records = np.column_stack(
            [*origins, spans.starts, ends, spans.bases, spans.commits, spans.blocks]
        )
        # Prompts come last in a step, and their scans should start first.
        places = HEADER.value + np.arange(len(counts))[::-1] * self._record
        header = [spans.cu_seqlens[-1], len(counts), tiles.sum(), 0]
        pieces = header, records[::-1].ravel(), places.repeat(counts), places.repeat(tiles)
        self._ops.upload(np.concatenate(pieces, dtype=np.int32), self._plan)

    def __call__(self, x: Tensor, memory: Tensor, layer: int, weights: DeltaWeights) -> Tensor:
        heads, sizes, dims = self.heads, self._sizes, self._dims
        tokens, tiles = len(x), self._most_tiles(len(x))
        mixed = x.new_empty(tiles, self._mixed_heads, _TILE, dims)
        squares = x.new_empty(tiles, heads.value, 2, _TILE, _TILE)
        scales = x.new_empty(tiles, heads.value, 3, _TILE, dtype=torch.float32)
        result = x.new_empty(tokens, heads.value * heads.value_dim)
        state = self._plan, memory.view(x.dtype), memory.shape[1], 2 * layer * self.layer_lines
        head_block, slab = max(1024 // dims, 1), min(_SCAN["SLAB"], dims)
        by_token = tokens, triton.cdiv(self._mixed_heads, head_block)
        by_slab = heads.value * dims // slab, min(tokens, self.shape.sequences)
        decays = weights.decay_rates, weights.decay_biases

        launch(_convolve_kernel, by_token, *state, x, mixed, weights.convolution, sizes, head_block)
        tiled = mixed, squares, scales
        launch(_tile_kernel, (tiles * heads.value,), *state, x, *tiled, *decays, sizes, num_warps=1)
        options = _SCAN | {"SLAB": slab, "num_warps": slab // 16}
        options["IN_ONE_PART"] = heads.value_dim == dims and self.part_lines % slab == 0
        launch(_scan_kernel, by_slab, *state, *tiled, result, sizes, **options)
        gain = weights.norm, weights.eps
        launch(_finish_kernel, by_token, *state, x, mixed, result, *gain, sizes, head_block)
        return result

    def _most_tiles(self, tokens: int) -> int:
        """Each sequence may bring a full ring, and leave most of its last tile empty."""
        extra = self._replays + _TILE - 1
        return (tokens + min(tokens, self.shape.sequences) * extra) // _TILE
