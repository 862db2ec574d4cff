"""Flash attention over the paged cache. One Triton kernel runs the jobs of `plan.py`."""

from typing import Any

import triton
import triton.language as tl
from triton.tools.ragged_tma import load_ragged

from ..e4m3 import decode
from ..gating import tanh
from ..launch import admit_next, await_inputs
from . import plan as layout

PAGE, SEGMENT = tl.constexpr(layout.PAGE), tl.constexpr(layout.SEGMENT)
HEADER, JOB_FIELDS = tl.constexpr(layout.HEADER), tl.constexpr(layout.JOB_FIELDS)
SMALL_TILE = tl.constexpr(16)  # of large heads, on chips with little shared memory
LOG2_E = tl.constexpr(1.4426950408889634)
FLOAT16_MAX = tl.constexpr(65504.0)

# A running softmax, in base 2: each row's highest score, sum of weights and weighted values.
# Triton tries to compile the names in annotations, so those that are not its own are quoted.
State = tuple[tl.tensor, tl.tensor, tl.tensor]


@triton.jit
def _empty(ROWS: tl.constexpr, DIMS: tl.constexpr) -> "State":
    peak = tl.full((ROWS,), -1e30, tl.float32)
    return peak, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, DIMS), tl.float32)


@triton.jit
def _merge(state: "State", following: "State") -> "State":
    """Merging with an empty state changes no bit."""
    peak, mass, total = state
    next_peak, next_mass, next_total = following
    top = tl.maximum(peak, next_peak)
    old, new = tl.exp2(peak - top), tl.exp2(next_peak - top)
    total = tl.fma(total, old[:, None], next_total * new[:, None])
    return top, tl.fma(mass, old, next_mass * new), total


@triton.jit
def _output(state: "State", sinks: tl.tensor, heads: tl.tensor) -> tl.tensor:
    peak, mass, total = state
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks + heads) * LOG2_E - peak)
    return total / mass[:, None]


@triton.jit
def _load_dims(
    rows: tl.tensor, live: "Any", FIRST: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    dims = tl.arange(0, BLOCK)[None, :]
    return tl.load(rows[:, None] + FIRST + dims, live & (dims < COUNT), 0.0)


@triton.jit
def _load_page(
    cache: "Any",
    page: tl.tensor,
    left: "Any",
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
    HAS_TMA: tl.constexpr,
) -> tl.tensor:
    """If it is known how many tokens are `left`, the rest of the page is not read."""
    if left is not None:
        return load_ragged(cache, page * PAGE, left, [0, 0])
    elif HAS_TMA:
        return cache.load([page * PAGE, 0])
    else:
        dims = tl.arange(0, DIMS)[None, :]
        cells = tl.arange(0, PAGE)[:, None] * DIM + dims
        return tl.load(cache + page.to(tl.int64) * (PAGE * DIM) + cells, dims < DIM, 0.0)


@triton.jit
def _load_transposed_page(
    cache: "Any", page: tl.tensor, DIM: tl.constexpr, DIMS: tl.constexpr, HAS_TMA: tl.constexpr
) -> tl.tensor:
    if HAS_TMA:  # the rows past DIM are another page's, and their sums are dropped
        return cache.load([page * DIM, 0])
    else:
        dims = tl.arange(0, DIMS)[:, None]
        cells = dims * PAGE + tl.arange(0, PAGE)[None, :]
        return tl.load(cache + page.to(tl.int64) * (PAGE * DIM) + cells, dims < DIM, 0)


@triton.jit
def _swap_pairs(x: tl.tensor) -> tl.tensor:
    """Exchanges bits 1 and 4 of the column index. A thread holds both, so nothing moves."""
    pairs = x.reshape(x.shape[0], x.shape[1] // 32, 2, 4, 2, 2)
    return pairs.permute(0, 1, 4, 3, 2, 5).reshape(x.shape)


@triton.jit
def _dot_codes(x: tl.tensor, codes: tl.tensor, total: "Any", NARROW: tl.constexpr) -> tl.tensor:
    """`total + x @ codes.T`, summed 16 neighbouring columns at a time in either build.

    For bytes widened in registers, Triton gives one instruction the even pairs of 32 columns and
    the next one the odd pairs. So the first 16 columns go to the even pairs.
    """
    if NARROW:
        x, codes = _swap_pairs(x), _swap_pairs(codes)
    return tl.dot(x, decode(codes.T), total)


@triton.jit
def _with_scale(state: "State", value_scale: "Any") -> "State":
    """Of an FP8 cache. Each segment gets it before it is merged, wherever that happens."""
    peak, mass, total = state
    if value_scale is not None:
        total *= value_scale
    return peak, mass, total


@triton.jit
def _score_bias(rows: "Any", keys: tl.tensor, scoring: "Any", BIAS: tl.constexpr) -> tl.tensor:
    _, _, heads, positions, _, _ = rows
    scale, _, _, bias, reach = scoring
    distance = keys[None, :] - positions[:, None]
    if BIAS == "alibi":
        return tl.load(bias + heads)[:, None] * distance.to(tl.float32)
    elif BIAS == "falcon":
        product = _round_to_bf16(tl.load(bias + heads))[:, None] * _round_to_bf16(keys)[None, :]
        return _round_to_bf16(product) * scale
    else:
        column = tl.minimum(tl.maximum(distance, -reach), reach) + reach
        return tl.load(bias + heads[:, None] * (2 * reach + 1) + column)


@triton.jit
def _round_to_bf16(x: tl.tensor) -> tl.tensor:
    bits = x.to(tl.float32).to(tl.int32, bitcast=True)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def _add_page(
    state: "State",
    rows: "Any",
    pages: "Any",
    scoring: "Any",
    start: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    BIAS: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    HAS_TMA: tl.constexpr,
    NARROW: tl.constexpr,
) -> "State":
    peak, mass, total = state
    q, q_rotary, _, positions, last_keys, seen_by_all = rows
    cache, value_pages, table, kv_head, high = pages
    left = high - start if NARROW and value_pages is None else None
    _, scale, window, _, _ = scoring
    if ROTARY:  # latent attention: the latent is most of the key, and all of the value
        block = tl.load(table + start // PAGE).to(tl.int64)
        entries = cache + (block * PAGE + tl.arange(0, PAGE)) * (DIM + ROTARY)
        values = _load_dims(entries, True, 0, DIM, q.shape[1])
        scores = tl.dot(q_rotary, _load_dims(entries, True, DIM, ROTARY, q_rotary.shape[1]).T)
        scores = tl.dot(q, values.T, scores)
    else:
        page = tl.load(table + start // PAGE) * (2 * KV_HEADS) + kv_head
        stored = _load_page(cache, page, left, DIM, q.shape[1], HAS_TMA)
        if value_pages is not None:
            scores = _dot_codes(q, stored, None, NARROW)
        else:
            scores = tl.dot(q, stored.T)
    keys, factor = start + tl.arange(0, PAGE), scale * LOG2_E
    if SOFT_CAP is not None:
        scores, factor = tanh(scores * (scale / SOFT_CAP)), SOFT_CAP * LOG2_E
    if BIAS is not None:
        scores, factor = scores * scale + _score_bias(rows, keys, scoring, BIAS), LOG2_E
    if start + PAGE > seen_by_all:
        scores = tl.where(keys[None, :] <= last_keys[:, None], scores, -float("inf"))
    if window is not None:
        scores = tl.where(keys[None, :] > (positions - window)[:, None], scores, -float("inf"))
    top = tl.maximum(peak, tl.max(scores, 1) * factor)
    weights, decay = tl.exp2(tl.fma(scores, factor, -top[:, None])), tl.exp2(peak - top)
    if value_pages is not None:
        values = _load_transposed_page(value_pages, page + KV_HEADS, DIM, q.shape[1], HAS_TMA)
    elif not ROTARY:
        values = _load_page(cache, page + KV_HEADS, left, DIM, q.shape[1], HAS_TMA)
    elif q.shape[0] == SMALL_TILE:  # with no room to keep the page, it is read again
        dims = tl.arange(0, q.shape[1])[None, :]
        values = tl.load(entries[:, None] + dims, dims < DIM, 0.0, cache_modifier=".cg")
    if value_pages is not None:
        total = _dot_codes(weights.to(q.dtype), values, total * decay[:, None], NARROW)
    else:
        total = tl.dot(weights.to(q.dtype), values, total * decay[:, None])
    return top, tl.fma(mass, decay, tl.sum(weights, 1)), total


@triton.jit
def attention_kernel(
    queries: tl.tensor,
    cache: "Any",
    value_pages: "Any",
    cache_scales: tl.tensor,
    token_positions: tl.tensor,
    token_last_keys: tl.tensor,
    plan: tl.tensor,
    tickets: tl.tensor,
    result: tl.tensor,
    part_totals: tl.tensor,
    part_stats: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    bias: tl.tensor,
    reach: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
    ROTARY: tl.constexpr,
    ROTARY_DIMS: tl.constexpr,
    CAUSAL: tl.constexpr,
    BIAS: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    HAS_TMA: tl.constexpr,
    NARROW: tl.constexpr,
    TILE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A fixed number of programs take jobs in turn, so one CUDA graph serves every plan.

    Only an FP8 cache has `value_pages`, another view of it, and `cache_scales`.
    """
    admit_next(EARLY)
    turn, turns = tl.program_id(0), tl.load(plan + 2 * NARROW) * KV_HEADS
    jobs = plan + tl.load(plan + 2 * NARROW + 1)
    dims = tl.arange(0, DIMS)[None, :]
    while turn < turns:
        job, kv_head = jobs + turn // KV_HEADS * JOB_FIELDS, turn % KV_HEADS
        first, count, table = tl.load(job), tl.load(job + 1), plan + tl.load(job + 2)
        low, high, split = tl.load(job + 3), tl.load(job + 4), tl.load(job + 5)
        live, flat = tl.arange(0, TILE) < count, first + tl.arange(0, TILE)
        tokens, heads = flat // GROUP, kv_head * GROUP + flat % GROUP
        positions = tl.load(token_positions + tokens, live, 0)
        last_keys = positions if CAUSAL else tl.full((TILE,), -1, tl.int32) + high
        if token_last_keys is not None:
            last_keys = tl.load(token_last_keys + tokens, live, 0)
        cells = (tokens * (KV_HEADS * GROUP) + heads)[:, None] * DIM + dims
        seen_by_all = tl.load(token_positions + first // GROUP) + 1 if CAUSAL else high
        await_inputs()
        if ROTARY:
            starts = queries + (tokens * GROUP + heads).to(tl.int64) * (DIM + ROTARY)
            q = _load_dims(starts, live[:, None], 0, DIM, DIMS)
            q_rotary = _load_dims(starts, live[:, None], DIM, ROTARY, ROTARY_DIMS)
        else:
            q = tl.load(queries + cells, live[:, None] & (dims < DIM), 0.0)
            q_rotary = q
        dot_scale, value_scale = scale, None
        if cache_scales is not None:
            q = tl.clamp(q.to(tl.float32), -FLOAT16_MAX, FLOAT16_MAX, tl.PropagateNan.ALL)
            q = q.to(tl.float16)
            dot_scale *= tl.load(cache_scales + kv_head)
            value_scale = tl.load(cache_scales + KV_HEADS + kv_head)

        start = low
        if window is not None:
            earliest = tl.min(tl.where(live, positions, 2**30)) - window + 1
            start = tl.maximum(low, earliest) // PAGE * PAGE
        rows = q, q_rotary, heads, positions, last_keys, seen_by_all
        pages = (cache, value_pages, table, kv_head, high)
        scoring = (scale, dot_scale, window, bias, reach)
        state, part = _empty(TILE, DIMS), _empty(TILE, DIMS)
        for at in range(start, high, PAGE):  # one loop, so that loads run ahead across segments
            if not NARROW and at // SEGMENT * SEGMENT == at:
                state, part = _merge(state, _with_scale(part, value_scale)), _empty(TILE, DIMS)
            part = _add_page(
                part, rows, pages, scoring, at,
                KV_HEADS, DIM, ROTARY, BIAS, SOFT_CAP, HAS_TMA, NARROW,
            )  # fmt: skip

        part = _with_scale(part, value_scale)
        peak, mass, total = part if NARROW else _merge(state, part)
        if split:
            parts = tl.load(plan + HEADER + tokens, live, 0) + (split - 1)
            slots = parts * (KV_HEADS * GROUP) + heads
            tl.store(part_stats + 2 * slots, peak, live)
            tl.store(part_stats + 2 * slots + 1, mass, live)
            tl.store(part_totals + slots[:, None] * DIMS + dims, total, live[:, None])
        else:
            output = _output((peak, mass, total), sinks, heads)
            tl.store(result + cells, output, live[:, None] & (dims < DIM))
        turn = tl.num_programs(0)
        if turn < turns:
            turn += tl.atomic_add(tickets + NARROW, 1, sem="relaxed")
    if tl.program_id(0) == 0:  # even if there was no job
        await_inputs()


@triton.jit
def _merge_parts(
    tensors: "Any",
    first: tl.tensor,
    end: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    """The order is fixed, but the loads of `AT_ONCE` parts can wait for memory together."""
    result, part_totals, part_stats, sinks = tensors
    heads = tl.minimum(tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK), HEADS - 1)
    dims, state = tl.arange(0, DIMS)[None, :], _empty(HEAD_BLOCK, DIMS)
    for start in range(first, end, AT_ONCE):
        parts = ()
        for step in tl.static_range(AT_ONCE):
            slots = (start + step) * HEADS + heads
            live = slots < end * HEADS
            peak = tl.load(part_stats + 2 * slots, live, -1e30)
            mass = tl.load(part_stats + 2 * slots + 1, live, 0.0)
            total = tl.load(part_totals + slots[:, None] * DIMS + dims, live[:, None], 0.0)
            parts += ((peak, mass, total),)  # type: ignore[assignment]
        for step in tl.static_range(AT_ONCE):
            state = _merge(state, parts[step])
    cells = (tl.program_id(0) * HEADS + heads)[:, None] * DIM + dims
    tl.store(result + cells, _output(state, sinks, heads), dims < DIM)


@triton.jit
def merge_kernel(
    plan: tl.tensor,
    tickets: tl.tensor,
    result: tl.tensor,
    part_totals: tl.tensor,
    part_stats: tl.tensor,
    sinks: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIMS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program takes a block of one token's heads, or one head if the grid has room for that."""
    admit_next(EARLY)
    token = tl.program_id(0)
    first, end = tl.load(plan + HEADER + token), tl.load(plan + HEADER + token + 1)
    await_inputs()
    if token + tl.program_id(1) == 0:
        tl.store(tickets + tl.arange(0, 2), 0)  # for the next layer
    if first < end:
        tensors = result, part_totals, part_stats, sinks
        alone: tl.constexpr = max(1, min(16, 2048 // DIMS))  # parts that fit in the registers
        in_blocks: tl.constexpr = max(1, min(8, 2560 // (DIMS * HEAD_BLOCK)))
        if tl.num_programs(1) == HEADS:
            _merge_parts(tensors, first, end, HEADS, DIM, DIMS, 1, alone)
        else:
            _merge_parts(tensors, first, end, HEADS, DIM, DIMS, HEAD_BLOCK, in_blocks)
