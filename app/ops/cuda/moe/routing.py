"""Picks each token's experts, and lists each expert's tokens.

A pair is one of a token's experts, and is numbered token * top_k + rank. An expert lists its pairs
in whatever order they arrive, since a row's place in a matmul changes none of its bits.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...experts import Router
from ..launch import admit_next, await_inputs, launch
from ..matmul.dense import FEW_TOKENS

# The router is so small that one pass over its inputs would be all latency. So it is summed in
# fixed segments, side by side.
_SEGMENT, _EXPERT_TILE = 256, 64
COUNT_STRIDE = tl.constexpr(32)  # atomic additions to one cache line would wait for each other
TAKEN = tl.constexpr(-(2**31))  # below every score's key


@dataclass(frozen=True)
class Routes:
    counts: Tensor  # [expert]
    pairs: Tensor  # [expert, token]; the first `counts` of each are valid
    weights: Tensor  # float32 [token, top_k]


@triton.jit(do_not_specialize=["tokens"])
def _router_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    parts: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SEGMENT: tl.constexpr,
) -> None:
    m, segment = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(2)
    n = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    k = segment * SEGMENT + tl.arange(0, SEGMENT)
    is_expert, live = (n < EXPERTS)[:, None], (m < tokens)[None, :]
    left = tl.load(
        weight + n[:, None] * INPUTS + k[None, :], is_expert & (k < INPUTS)[None, :], 0.0
    )
    await_inputs()
    if tl.program_id(0) + segment == 0:
        tl.store(counts + n * COUNT_STRIDE, 0, n < EXPERTS)
    rows = m.to(tl.int64)[None, :]
    right = tl.load(x + rows * INPUTS + k[:, None], live & (k < INPUTS)[:, None], 0.0)
    cells = (rows * tl.num_programs(2) + segment) * EXPERTS + n[:, None]
    tl.store(parts + cells, tl.dot(left, right), is_expert & live)


@triton.jit
def _in_order(scores: tl.tensor) -> tl.tensor:
    """Integers that compare as the scores do, since a warp finds their maximum in one step."""
    bits = (scores + 0.0).to(tl.int32, bitcast=True)  # -0 becomes 0
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _first_best(keys: tl.tensor) -> tl.tensor:
    index = tl.arange(0, keys.shape[0])
    return tl.min(tl.where(keys == tl.max(keys), index, keys.shape[0]))


@triton.jit
def _in_top_groups(
    scores: tl.tensor, GROUPS: tl.constexpr, SIZE: tl.constexpr, TOP: tl.constexpr
) -> tl.tensor:
    index = tl.arange(0, scores.shape[0])
    totals = tl.full(scores.shape, TAKEN, tl.int32)
    for group in tl.static_range(GROUPS):
        own = tl.where(index // SIZE == group, scores, -float("inf"))
        second = tl.max(tl.where(index == _first_best(_in_order(own)), -float("inf"), own))
        totals = tl.where(index // SIZE == group, _in_order(tl.max(own) + second), totals)
    for _ in tl.static_range(TOP):
        totals = tl.where(index // SIZE == _first_best(totals) // SIZE, TAKEN, totals)
    return totals == TAKEN


@triton.jit
def _top_k_kernel(
    parts: tl.tensor,
    bias: tl.tensor,
    choice_bias: tl.tensor,
    gains: tl.tensor,
    slots: tl.tensor,
    counts: tl.tensor,
    pairs: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    SEGMENTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    admit_next(True)
    token, experts = tl.program_id(0), tl.arange(0, BLOCK)
    inside = experts < EXPERTS
    logits = (
        tl.zeros((BLOCK,), tl.float32) if bias is None else tl.load(bias + experts, inside, 0.0)
    )
    routed = inside if slots is None else tl.load(slots + token + 0 * experts, inside, -1) >= 0
    await_inputs()
    for segment in tl.static_range(SEGMENTS):
        start = (token.to(tl.int64) * SEGMENTS + segment) * EXPERTS
        logits += tl.load(parts + start + experts, inside, 0.0)
    if SIGMOID:
        shares = tl.sigmoid(logits)
        scores = shares if choice_bias is None else shares + tl.load(choice_bias + experts, inside)
    else:
        scores = logits
        shares = tl.exp(logits - tl.max(tl.where(inside, logits, -float("inf"))))
    scores = tl.where(inside & (scores == scores), scores, -float("inf"))  # NaN has no rank
    if TOP_GROUPS < GROUPS:
        inside &= _in_top_groups(scores, GROUPS, EXPERTS // GROUPS, TOP_GROUPS)
    keys, ranks = tl.where(inside, _in_order(scores), TAKEN), tl.full((BLOCK,), TOP_K, tl.int32)
    for rank in tl.static_range(TOP_K):
        is_best = experts == _first_best(keys)
        keys, ranks = tl.where(is_best, TAKEN, keys), tl.where(is_best, rank, ranks)
    chosen, pair = routed & (ranks < TOP_K), token * TOP_K + ranks
    places = tl.atomic_add(counts + experts * COUNT_STRIDE, 1, chosen, sem="relaxed")
    if NORMALIZE:
        shares /= tl.sum(tl.where(chosen, shares, 0.0)) + 1e-20
    elif not SIGMOID:
        shares /= tl.sum(tl.where(experts < EXPERTS, shares, 0.0))
    if gains is not None:
        shares *= tl.load(gains + experts, experts < EXPERTS, 0.0)
    tl.store(weights + pair, shares * scale, chosen)
    tl.store(pairs + experts * tl.num_programs(0) + places, pair, chosen)


def router_rows(tokens: int) -> int:
    return FEW_TOKENS if tokens <= 256 else 64


def route(x: Tensor, router: Router, slots: Tensor | None) -> Routes:
    (tokens, inputs), experts, routing = x.shape, len(router.weight), router.routing
    segments, rows = triton.cdiv(inputs, _SEGMENT), router_rows(tokens)
    parts = x.new_empty(tokens, segments, experts, dtype=torch.float32)
    routes = Routes(
        x.new_empty(experts, COUNT_STRIDE.value, dtype=torch.int32)[:, 0],
        x.new_empty(experts, tokens, dtype=torch.int32),
        x.new_empty(tokens, routing.top_k, dtype=torch.float32),
    )
    launch(
        _router_kernel,
        (triton.cdiv(tokens, rows), triton.cdiv(experts, _EXPERT_TILE), segments),
        *(x, router.weight, parts, routes.counts, tokens),
        *(experts, inputs, rows, _EXPERT_TILE, _SEGMENT),
    )
    block = triton.next_power_of_2(experts)
    launch(
        _top_k_kernel,
        (tokens,),
        *(parts, router.bias, router.choice_bias, router.gains, slots),
        *(routes.counts, routes.pairs, routes.weights, float(routing.scale)),
        *(experts, segments, routing.top_k, routing.scores == "sigmoid", routing.normalize),
        *(routing.groups, routing.top_groups, block),
        num_warps=1,
    )
    return routes
