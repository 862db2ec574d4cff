"""Conversions of FP8 E4M3 codes, which are kept as bytes: Triton has no such type on Ampere."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from .. import quantized

FP8_MAX = tl.constexpr(quantized.FP8_MAX)


@triton.jit
def encode(x: tl.tensor) -> tl.tensor:
    """The nearest code to each float32. It saturates, and NaN becomes zero."""
    x = tl.where(x == x, x, 0.0)
    size = tl.minimum(tl.abs(x), FP8_MAX)
    bits = size.to(tl.int32, bitcast=True)
    normal = (bits - (120 << 23) + 0x7FFFF + ((bits >> 20) & 1)) >> 20
    subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 0xF  # the sum's last place is 2**-9
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(size < 2.0**-6, subnormal, normal) | sign).to(tl.uint8)


@triton.jit
def decode(codes: tl.tensor) -> tl.tensor:
    """As float16, which holds each of them exactly."""
    if cuda_capability_geq(8, 9):
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:  # in float16's places, the same bits are worth a 256th
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4080
        return bits.to(tl.float16, bitcast=True) * 256
