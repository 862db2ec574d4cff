"""The small kernels between matmuls. Each works on one token at a time, in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..base import Activation, Norm
from .e4m3 import encode
from .launch import admit_next, await_inputs, launch


@triton.jit
def _norm_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    inner: tl.tensor,
    y: tl.tensor,
    eps: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    admit_next(EARLY)
    columns = tl.arange(0, BLOCK)
    inside, cells = columns < WIDTH, tl.program_id(0).to(tl.int64) * STRIDE + columns
    gain = tl.load(weight + columns, inside).to(tl.float32)
    if inner is not None:
        inner_gain = tl.load(inner + columns, inside, 0.0).to(tl.float32)
    await_inputs()
    values = tl.load(x + cells, inside, 0.0).to(tl.float32)
    if residual is not None:
        earlier = tl.load(residual + cells, inside, 0.0).to(tl.float32)
        if inner is not None:
            values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * inner_gain
            values = (values + earlier) * scale
        else:
            values += earlier
        total = values.to(x.dtype.element_ty)
        tl.store(residual + cells, total, inside)
        values = total.to(tl.float32)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * gain
    if bias is not None:
        values += tl.load(bias + columns, inside).to(tl.float32)
    tl.store(y + cells, values, inside)


def norm(
    x: Tensor, residual: Tensor | None, norm: Norm, early: bool, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """x may be some columns of a wider tensor only if it is `out` too."""
    y, block = torch.empty_like(x) if out is None else out, triton.next_power_of_2(x.shape[1])
    warps = min(max(block // 512, 1), 16)
    launch(
        _norm_kernel,
        (len(x),),
        x,
        residual,
        norm.weight,
        norm.bias,
        norm.inner,
        y,
        norm.eps,
        None if norm.inner is None else norm.scale,
        x.shape[1],
        x.shape[1] if out is None else out.stride(0),
        block,
        early,
        num_warps=warps,
    )
    return y, x if residual is None else residual


@triton.jit
def activated(values: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "silu":
        return values * tl.sigmoid(values)
    elif KIND == "gelu":
        return values * (0.5 + 0.5 * tl.erf(values * 0.7071067811865476))
    elif KIND == "gelu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2z)
        return values * tl.sigmoid(1.5957691216057308 * values * (1 + 0.044715 * values * values))
    else:
        return tl.maximum(values, 0.0, tl.PropagateNan.ALL)


@triton.jit
def _activation_kernel(
    x: tl.tensor,
    y: tl.tensor,
    WIDTH: tl.constexpr,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside, source = columns < WIDTH, x + row * (WIDTH * (1 + GATED)) + columns
    values = activated(tl.load(source, inside).to(tl.float32), KIND)
    if GATED:
        values *= tl.load(source + WIDTH, inside).to(tl.float32)
    tl.store(y + row * WIDTH + columns, values, inside)


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    width, block = x.shape[1] // (1 + gated), 1024
    y = x.new_empty(len(x), width)
    grid = (len(x) * triton.cdiv(width, block),)
    launch(_activation_kernel, grid, x, y, width, activation, gated, block)
    return y


@triton.jit
def _head_gain(
    q_gain: tl.tensor, k_gain: tl.tensor, is_query: tl.tensor, dims: tl.tensor, live: tl.tensor
) -> tl.tensor:
    for_queries, for_keys = tl.load(q_gain + dims, live, 0.0), tl.load(k_gain + dims, live, 0.0)
    return tl.where(is_query, for_queries, for_keys).to(tl.float32)


@triton.jit
def _rotate_kernel(
    qkv: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rope: tl.tensor,
    q_gain: tl.tensor,
    k_gain: tl.tensor,
    eps: tl.tensor,
    query_gains: tl.tensor,
    cache_scales: tl.tensor,
    GAP: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    PAGE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    admit_next(EARLY)
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK))[:, None]
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    is_query, is_value = heads < HEADS, heads >= HEADS + KV_HEADS
    live = (heads < HEADS + 2 * KV_HEADS) & (dims < DIM)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * DIM + dims
    if GAP != 0:  # between one token's columns and the next's
        source += token * GAP
    slot = tl.load(slots + token).to(tl.int64)
    if rope is not None:
        # Dimension d turns with d + PAIRS. Two masked loads stay vectorized; one gather would not.
        first, second = dims < PAIRS, (dims >= PAIRS) & (dims < 2 * PAIRS)
        angles = rope + tl.load(positions + token).to(tl.int64) * (2 * PAIRS) + dims
        cos = tl.where(second, tl.load(angles - PAIRS, second), tl.load(angles, first, 1.0))
        sin = tl.where(second, tl.load(angles, second), tl.load(angles + PAIRS, first, 0.0))
    await_inputs()
    stored = tl.load(source, live, 0.0).to(tl.float32)
    x = stored
    if q_gain is not None:
        shrink = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
        x *= shrink * _head_gain(q_gain, k_gain, is_query, dims, dims < DIM)
        if VALUE_NORM:
            stored *= shrink
    if rope is not None:
        ahead = tl.load(source + PAIRS, live & first, 0.0).to(tl.float32)
        behind = tl.load(source - PAIRS, live & second, 0.0).to(tl.float32)
        if q_gain is not None:
            ahead *= shrink * _head_gain(q_gain, k_gain, is_query, dims + PAIRS, first)
            behind *= shrink * _head_gain(q_gain, k_gain, is_query, dims - PAIRS, second)
        x = x * cos + (behind - ahead) * sin
    if query_gains is not None:
        x = tl.where(is_query, x * tl.load(query_gains + tl.load(positions + token)), x)
    result = tl.where(is_value, stored, x).to(qkv.dtype.element_ty)
    tl.store(queries + (token * HEADS + heads) * DIM + dims, result, live & is_query)

    page = slot // PAGE * (2 * KV_HEADS) + heads - HEADS
    if cache_scales is None:
        finite = tl.where(tl.abs(result.to(tl.float32)) < float("inf"), result, 0.0)
        cached = live & (tl.where(is_query, -1, slot) >= 0)
        tl.store(cache + (page * PAGE + slot % PAGE) * DIM + dims, finite, cached)
    elif (slot >= 0) & ((tl.program_id(1) + 1) * HEAD_BLOCK > HEADS):
        is_cached = ~is_query & (heads < HEADS + 2 * KV_HEADS)
        scales = tl.load(cache_scales + heads - HEADS, is_cached, 1.0)
        codes = encode(tl.div_rn(tl.where(is_value, stored, x), scales))
        target, place = cache + page * (PAGE * DIM), slot % PAGE
        tl.store(target + place * DIM + dims, codes, live & ~is_query & ~is_value)
        tl.store(target + dims * PAGE + place, codes, live & is_value)  # as attention/fp8.py reads


def rotate_and_cache(
    qkv: Tensor,
    cache: Tensor,
    positions: Tensor,
    slots: Tensor,
    rope: Tensor | None,
    qk_norms: tuple[Norm, Norm] | None,
    early: bool,
    value_norm: bool = False,
    query_gains: Tensor | None = None,
    cache_scales: Tensor | None = None,
) -> Tensor:
    _, _, kv_heads, page, dim = cache.shape
    all_heads, dim_block = qkv.shape[1] // dim, triton.next_power_of_2(dim)
    heads, head_block = all_heads - 2 * kv_heads, min(16, 2048 // dim_block)
    queries = qkv.new_empty(len(qkv), heads * dim)
    gains = (qk_norms[0].weight, qk_norms[1].weight, qk_norms[0].eps) if qk_norms else (None,) * 3
    if cache_scales is not None:
        cache, cache_scales = cache.view(torch.uint8), cache_scales if kv_heads else None
    launch(
        _rotate_kernel,
        (len(qkv), triton.cdiv(all_heads, head_block)),
        qkv,
        queries,
        cache if kv_heads else queries,  # an empty view has no address
        positions,
        slots,
        rope,
        *gains,
        query_gains,
        cache_scales,
        GAP=qkv.stride(0) - qkv.shape[1],
        VALUE_NORM=value_norm,
        HEADS=heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        PAIRS=0 if rope is None else rope.shape[1] // 2,
        PAGE=page,
        HEAD_BLOCK=head_block,
        DIM_BLOCK=dim_block,
        EARLY=early,
    )
    return queries
