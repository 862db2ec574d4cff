"""What comes before latent attention: the norm of the latent, the rotation, and the cache write."""

import triton
import triton.language as tl
from torch import Tensor

from ...base import Norm
from ..launch import await_inputs, launch


@triton.jit
def _rotated(
    source: tl.tensor,
    angles: tl.tensor,
    dims: tl.tensor,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    live = dims < 2 * PAIRS
    pair, is_second = (dims // 2, dims % 2 == 1) if INTERLEAVED else (dims % PAIRS, dims >= PAIRS)
    first = tl.load(source + (2 * pair if INTERLEAVED else pair), live).to(tl.float32)
    second = tl.load(source + (2 * pair + 1 if INTERLEAVED else pair + PAIRS), live).to(tl.float32)
    cos, sin = tl.load(angles + pair, live), tl.load(angles + PAIRS + pair, live)
    return tl.where(is_second, second * cos + first * sin, first * cos - second * sin)


@triton.jit
def _store_finite(target: tl.tensor, values: tl.tensor, live: tl.tensor) -> None:
    stored = values.to(target.dtype.element_ty)
    tl.store(target, tl.where(tl.abs(stored.to(tl.float32)) < float("inf"), stored, 0.0), live)


@triton.jit
def _latent_kernel(
    absorbed: tl.tensor,
    queries: tl.tensor,
    kv: tl.tensor,
    result: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rope: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    KV_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    LATENT_BLOCK: tl.constexpr,
    ROTARY_BLOCK: tl.constexpr,
) -> None:
    """A program for each head of a token, and one more for its key."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dims, rotary = tl.arange(0, LATENT_BLOCK), tl.arange(0, ROTARY_BLOCK)
    inside, turns = dims < LATENT, rotary < 2 * PAIRS
    angles = rope + tl.load(positions + token).to(tl.int64) * (2 * PAIRS)
    slot = tl.load(slots + token).to(tl.int64)
    await_inputs()
    if head < HEADS:
        target = result + (token * HEADS + head) * (LATENT + 2 * PAIRS)
        latent = tl.load(absorbed + (token * HEADS + head) * LATENT + dims, inside)
        tl.store(target + dims, latent, inside)
        query = queries + token * TOKEN_STRIDE + head * HEAD_STRIDE
        turned = _rotated(query, angles, rotary, PAIRS, INTERLEAVED)
        tl.store(target + LATENT + rotary, turned, turns)
    elif slot >= 0:
        key, entry = kv + token * KV_STRIDE, cache + slot * (LATENT + 2 * PAIRS)
        x = tl.load(key + dims, inside, 0.0).to(tl.float32)
        x *= tl.rsqrt(tl.sum(x * x) / LATENT + eps) * tl.load(gain + dims, inside).to(tl.float32)
        _store_finite(entry + dims, x, inside)
        turned = _rotated(key + LATENT, angles, rotary, PAIRS, INTERLEAVED)
        _store_finite(entry + LATENT + rotary, turned, turns)


def rotate_and_cache_latent(
    absorbed: Tensor,
    queries: Tensor,
    kv: Tensor,
    cache: Tensor,
    positions: Tensor,
    slots: Tensor,
    rope: Tensor,
    norm: Norm,
    interleaved: bool,
) -> Tensor:
    (tokens, heads, rotary), latent = queries.shape, len(norm.weight)
    result = absorbed.new_empty(tokens, heads * (latent + rotary))
    launch(
        _latent_kernel,
        (tokens, heads + 1),
        *(absorbed, queries, kv, result, cache, positions, slots, rope, norm.weight, norm.eps),
        *(queries.stride(0), queries.stride(1), kv.stride(0), heads, latent, rotary // 2),
        *(interleaved, triton.next_power_of_2(latent), triton.next_power_of_2(rotary)),
        num_warps=2,
    )
    return result
