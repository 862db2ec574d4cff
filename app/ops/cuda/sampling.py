"""Sampling and logprobs without a sort. One program reads one row, a few times over."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import protocol
from .. import base
from .launch import await_inputs, launch

NO_TOKEN, LOWEST_LOGPROB = tl.constexpr(protocol.NO_TOKEN), tl.constexpr(base.LOWEST_LOGPROB)
DRAW_FIELDS = tl.constexpr(base.DRAW.itemsize // 4)
_LIKELY = tl.constexpr(0.5)  # from this top-p on, drawing again is cheaper than finding the cutoff
INF, FINITE = tl.constexpr(float("inf")), tl.constexpr(-3.4e38)


@triton.jit
def _load(row: tl.tensor, ids: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(row + ids, ids < SIZE, -INF).to(tl.float32)


@triton.jit
def _first_best(values: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, ids, 2**30))


@triton.jit
def _best_after(
    row: tl.tensor, bound: "Any", bound_id: "Any", SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The next token by falling logit, then rising id. NaN counts as infinity."""
    best, best_ids = tl.full((BLOCK,), -INF, tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in tl.range(0, SIZE, BLOCK, loop_unroll_factor=2):
        ids = start + tl.arange(0, BLOCK)
        x = _load(row, ids, SIZE)
        x = tl.where(x == x, x, INF)
        better = ((x < bound) | ((x == bound) & (ids > bound_id))) & (x > best)
        best, best_ids = tl.where(better, x, best), tl.where(better, ids, best_ids)
    logit, token = _first_best(best, best_ids)
    return logit, token


@triton.jit
def _weigh(x: tl.tensor, softmax: "Any") -> tuple[tl.tensor, tl.tensor]:
    """Whether each token is still in, and its weight."""
    peak, inv_temp, floor = softmax
    kept = x >= floor
    return kept, tl.where(kept, tl.exp((x - peak) * inv_temp), 0.0)


@triton.jit
def _mean_logit(
    row: tl.tensor, softmax: "Any", SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    moment, mass = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, SIZE, BLOCK):
        x = _load(row, start + tl.arange(0, BLOCK), SIZE)
        kept, weights = _weigh(x, softmax)
        moment, mass = moment + tl.where(kept, x, 0.0) * weights, mass + weights
    return tl.sum(moment) / tl.sum(mass)


@triton.jit
def _split_at(
    row: tl.tensor,
    pivot: "Any",
    softmax: "Any",
    center: "Any",
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weight of the tokens whose merit reaches the pivot, and the merits on either side."""
    mass = tl.zeros((BLOCK,), tl.float32)
    above, below = tl.full((BLOCK,), INF, tl.float32), tl.full((BLOCK,), -INF, tl.float32)
    for start in tl.range(0, SIZE, BLOCK, loop_unroll_factor=2):
        x = _load(row, start + tl.arange(0, BLOCK), SIZE)
        kept, weights = _weigh(x, softmax)
        merit = tl.where(kept, x if center is None else -tl.abs(x - center), -INF)
        reaches = merit >= pivot
        mass += tl.where(reaches, 1.0 if COUNT else weights, 0.0)
        above = tl.minimum(above, tl.where(reaches, merit, INF))
        below = tl.maximum(below, tl.where(reaches, -INF, merit))
    return tl.sum(mass), tl.min(above), tl.max(below)


@triton.jit
def _cutoff(
    row: tl.tensor,
    target: tl.tensor,
    high: tl.tensor,
    softmax: "Any",
    center: "Any",
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest merit at which enough tokens remain: `target` of them, or that share by weight.

    Merit is the logit, or given a center, closeness to it. Each halving snaps to a merit that
    occurs, so 16-bit logits take about ten passes.
    """
    mass, low, _ = _split_at(row, FINITE, softmax, center, COUNT, SIZE, BLOCK)
    needed = target if COUNT else target * mass
    while low < high:
        pivot = 0.5 * low + 0.5 * high
        pivot = tl.where(pivot > low, pivot, high)
        mass, above, below = _split_at(row, pivot, softmax, center, COUNT, SIZE, BLOCK)
        enough = (mass >= needed) & (above < INF)
        low, high = tl.where(enough, above, low), tl.where(enough, high, below)
    return low


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _gumbel(draw: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """The same noise as the reference's."""
    position = tl.load(draw + 2).to(tl.uint32, bitcast=True)
    first = _scramble(_scramble(position) ^ tl.load(draw).to(tl.uint32, bitcast=True))
    second = _scramble(
        _scramble(position ^ 0xFFFFFFFF) ^ tl.load(draw + 1).to(tl.uint32, bitcast=True)
    )
    bits = _scramble(_scramble(ids.to(tl.uint32) + first) ^ second)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # Small u make the winners, and 1 - u would round them away.
    return -tl.log(tl.where(u < 2.0**-7, u * (1 + u * (0.5 + u / 3)), -tl.log(1 - u)))


@triton.jit
def _winner(
    row: tl.tensor,
    draw: tl.tensor,
    softmax: "Any",
    center: tl.tensor,
    closeness: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    peak, inv_temp, floor = softmax
    best, best_ids = tl.full((BLOCK,), -INF, tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, SIZE, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        x = _load(row, ids, SIZE)
        score = (x - peak) * inv_temp + _gumbel(draw, ids)
        better = (x >= floor) & (-tl.abs(x - center) >= closeness) & (score > best)
        best, best_ids = tl.where(better, score, best), tl.where(better, ids, best_ids)
    return _first_best(best, best_ids)[1]


@triton.jit
def _share_above(
    row: tl.tensor, logit: tl.tensor, softmax: "Any", SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The probability of the tokens with a higher logit, and the lowest of their logits."""
    mass, higher = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    lowest = tl.full((BLOCK,), INF, tl.float32)
    for start in tl.range(0, SIZE, BLOCK, loop_unroll_factor=2):
        x = _load(row, start + tl.arange(0, BLOCK), SIZE)
        _, weights = _weigh(x, softmax)
        mass, higher = mass + weights, higher + tl.where(x > logit, weights, 0.0)
        lowest = tl.minimum(lowest, tl.where(x > logit, x, INF))
    return tl.sum(higher) / tl.sum(mass), tl.min(lowest)


@triton.jit
def _sample_kernel(
    logits: tl.tensor,
    stride: tl.tensor,
    draws: tl.tensor,
    tokens: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    index = tl.program_id(0)
    row, draw = logits + index.to(tl.int64) * stride, draws + index * DRAW_FIELDS
    reals = draw.to(tl.pointer_type(tl.float32))
    temperature = tl.load(reals + 4)
    peak, token = _best_after(row, INF, -1, SIZE, BLOCK)
    if tl.abs(peak) == INF:
        token = tl.full((), NO_TOKEN, tl.int32)
    elif temperature > 0:
        top_k, top_p = tl.load(draw + 3).to(tl.float32), tl.load(reals + 5)
        min_p, typical_p = tl.load(reals + 6), tl.load(reals + 7)
        inv_temp, floor = 1 / temperature, tl.full((), FINITE, tl.float32)
        center, closeness = peak, tl.full((), -INF, tl.float32)
        if top_k > 0:
            floor = _cutoff(row, top_k, peak, (peak, inv_temp, floor), None, True, SIZE, BLOCK)
        population = peak, inv_temp, floor  # what top-p takes its share of
        if (top_p < 1) & ((typical_p < 1) | (top_p < _LIKELY)):
            floor = _cutoff(row, top_p, peak, population, None, False, SIZE, BLOCK)
            top_p = tl.full((), 1.0, tl.float32)
        if min_p > 0:
            floor = tl.maximum(floor, tl.minimum(peak, peak + temperature * tl.log(min_p)))
        if typical_p < 1:  # a token's surprise is nearest the entropy when its logit is the mean
            softmax, nearest = (peak, inv_temp, floor), tl.zeros((), tl.float32)
            center = _mean_logit(row, softmax, SIZE, BLOCK)
            closeness = _cutoff(row, typical_p, nearest, softmax, center, False, SIZE, BLOCK)
        drawing = tl.full((), True, tl.int1)
        while drawing:
            token = _winner(row, draw, (peak, inv_temp, floor), center, closeness, SIZE, BLOCK)
            drawing = top_p < 1
            if drawing:  # a winner inside the nucleus would have won among the nucleus alone
                logit = tl.load(row + token).to(tl.float32)
                likelier, floor = _share_above(row, logit, population, SIZE, BLOCK)
                drawing = (likelier >= top_p) & (logit < peak)
    tl.store(tokens + index, token)


@triton.jit
def _truncate_kernel(
    scores: tl.tensor, draws: tl.tensor, tokens: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    await_inputs()
    index = tl.program_id(0)
    row, draw = scores + index.to(tl.int64) * SIZE, draws + index * DRAW_FIELDS
    reals = draw.to(tl.pointer_type(tl.float32))
    peak, _ = _best_after(row, INF, -1, SIZE, BLOCK)
    if tl.abs(peak) < INF:
        temperature, top_k = tl.load(reals + 4), tl.load(draw + 3).to(tl.float32)
        top_p, min_p, typical_p = tl.load(reals + 5), tl.load(reals + 6), tl.load(reals + 7)
        inv_temp, floor = 1 / temperature, tl.full((), FINITE, tl.float32)
        center, closeness = peak, tl.full((), -INF, tl.float32)
        if top_k > 0:
            floor = _cutoff(row, top_k, peak, (peak, inv_temp, floor), None, True, SIZE, BLOCK)
        if top_p < 1:
            floor = _cutoff(row, top_p, peak, (peak, inv_temp, floor), None, False, SIZE, BLOCK)
        if min_p > 0:
            floor = tl.maximum(floor, tl.minimum(peak, peak + temperature * tl.log(min_p)))
        if typical_p < 1:
            softmax, nearest = (peak, inv_temp, floor), tl.zeros((), tl.float32)
            center = _mean_logit(row, softmax, SIZE, BLOCK)
            closeness = _cutoff(row, typical_p, nearest, softmax, center, False, SIZE, BLOCK)
        # The draw summed in another order, so at the very edge it may have kept one token more.
        drawn = tl.load(tokens + index)
        for start in range(0, SIZE, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            x = _load(row, ids, SIZE)
            kept = ((x >= floor) & (-tl.abs(x - center) >= closeness)) | (ids == drawn)
            score = tl.maximum((x - peak) * inv_temp, LOWEST_LOGPROB)
            tl.store(row + ids, tl.where(kept, score, LOWEST_LOGPROB), ids < SIZE)


@triton.jit(do_not_specialize=["top"])
def _logprobs_kernel(
    logits: tl.tensor,
    tokens: tl.tensor,
    values: tl.tensor,
    top_ids: tl.tensor,
    top: tl.tensor,
    SIZE: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * SIZE
    peak, _ = _best_after(row, INF, -1, SIZE, BLOCK)
    own = tl.load(row + tl.load(tokens + index)).to(tl.float32)
    mass, likelier = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, SIZE, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        logits_here = _load(row, ids, SIZE)
        mass += tl.exp(logits_here - peak)
        likelier += ((logits_here > own) & (ids < LIMIT)).to(tl.int32)
    normalizer = tl.log(tl.sum(mass))
    tl.store(top_ids + index * (top + 1), tl.sum(likelier) + 1)
    x, token = tl.full((), INF, tl.float32), tl.full((), -1, tl.int32)
    for column in range(top + 1):
        if column == 0:
            logit = own
        else:
            x, token = _best_after(row, x, token, LIMIT, BLOCK)
            tl.store(top_ids + index * (top + 1) + column, token)
            logit = x
        logprob = logit - peak - normalizer
        finite = tl.where(logprob > LOWEST_LOGPROB, logprob, LOWEST_LOGPROB)
        tl.store(values + index * (top + 1) + column, finite)


def _launch_shape(size: int) -> dict[str, int]:
    block = min(8192, max(256, triton.next_power_of_2(size)))
    return {"BLOCK": block, "num_warps": block // 256}


def sample(logits: Tensor, draws: Tensor) -> Tensor:
    rows, size = logits.shape
    tokens = logits.new_empty(rows, dtype=torch.int32)
    launch(
        _sample_kernel,
        (rows,),
        logits,
        logits.stride(0),
        draws,
        tokens,
        size,
        **_launch_shape(size),
    )
    return tokens


def truncate(scores: Tensor, draws: Tensor, tokens: Tensor) -> None:
    rows, size = scores.shape
    launch(_truncate_kernel, (rows,), scores, draws, tokens, size, **_launch_shape(size))


def logprobs(logits: Tensor, tokens: Tensor, top: int, limit: int) -> tuple[Tensor, Tensor]:
    rows, size = logits.shape
    values = logits.new_empty(rows, 1 + top, dtype=torch.float32)
    ids = logits.new_empty(rows, 1 + top, dtype=torch.int32)
    launch(
        _logprobs_kernel,
        (rows,),
        logits.contiguous(),
        tokens,
        values,
        ids,
        top,
        size,
        limit,
        **_launch_shape(size),
    )
    return values, ids
