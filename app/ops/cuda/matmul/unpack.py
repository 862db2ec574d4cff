"""PTX that turns eight packed codes into 16-bit weights, two to an instruction.

Operands: $0 to $7 are the weights; $8 and $9 hold the codes ($9 only if they have 8 bits); $10 has
the scale in its low half and the offset in its high half. `fma` does all arithmetic, since Ampere
has no other for bfloat16.
"""

from functools import cache

import torch
from torch import Tensor

from ...quantized import TABLES, Kind

# The smallest number whose last bit is worth 1: OR-ing an integer into it adds the two.
_MAGIC = {torch.float16: 1024.0, torch.bfloat16: 128.0}
_AND_OR = "0xea"  # lop3's truth table for a & b | c


def offsets(kind: Kind, zeros: Tensor, dtype: torch.dtype) -> Tensor:
    """What the PTX adds to an integer code, as it has decoded it, to subtract the zero."""
    return (128 if kind == "int8" else -_MAGIC[dtype]) - zeros.float()


def pack_cells(kind: Kind, codes: Tensor) -> Tensor:
    """[..., 8] codes to [..., 1 or 2] words, each code where the PTX looks for it."""
    if kind == "mxfp4":
        return _pack_mxfp4(codes)
    if kind in TABLES:
        packed = codes[..., 0::2] | codes[..., 1::2] << 4
    elif kind == "int4":
        packed = codes[..., [0, 4, 1, 5]] | codes[..., [2, 6, 3, 7]] << 4
    else:
        packed = codes[..., [0, 2, 1, 3, 4, 6, 5, 7]] ^ (0x80 if kind == "int8" else 0)
    return packed.contiguous().view(torch.int32)


@cache
def ptx(kind: Kind, dtype: torch.dtype) -> str:
    fma = "fma.rn.f16x2" if dtype == torch.float16 else "fma.rn.bf16x2"
    lines = [
        ".reg .b32 a, b, c, d, low, high, scale, offset, one, minus, zero, pair<4>",
        "prmt.b32 scale, $10, $10, 0x1010",
        "prmt.b32 offset, $10, $10, 0x3232",
        f"mov.b32 one, {_twice(1.0, dtype)}",
        f"mov.b32 minus, {_twice(-1.0, dtype)}",
        f"mov.b32 zero, {_twice(-0.0, dtype)}",
    ]
    if decode := {"int4": _int4, "int8": _int8, "fp8": _fp8, "mxfp4": _mxfp4}.get(kind):
        lines += [line for pair in range(4) for line in decode(pair, dtype, fma)]
    else:
        lines += _look_up(TABLES[kind], dtype)
    for pair in range(4):
        lines.append(f"{fma} a, pair{pair}, scale, zero")
        lines.append(f"mov.b32 {{${2 * pair}, ${2 * pair + 1}}}, a")
    return "{\n" + "".join(f"{line};\n" for line in lines) + "}"


def _int4(pair: int, dtype: torch.dtype, fma: str) -> list[str]:
    return [
        f"shr.u32 a, $8, {4 * pair}",
        f"lop3.b32 a, a, 0x000f000f, {_twice(_MAGIC[dtype], dtype)}, {_AND_OR}",
        f"{fma} pair{pair}, a, one, offset",
    ]


def _int8(pair: int, dtype: torch.dtype, fma: str) -> list[str]:
    """bfloat16 has room for only seven bits, so the sign bit is decoded apart and subtracted."""
    magic = _twice(_MAGIC[dtype], dtype)
    return [
        f"shr.u32 a, ${8 + pair // 2}, {8 * (pair % 2)}",
        f"lop3.b32 b, a, 0x00800080, {magic}, {_AND_OR}",
        f"lop3.b32 a, a, 0x007f007f, {magic}, {_AND_OR}",
        f"{fma} a, b, minus, a",
        f"{fma} pair{pair}, a, one, offset",
    ]


def _fp8(pair: int, dtype: torch.dtype, fma: str) -> list[str]:
    """Move the sign and the rest into place, then make up for the other exponent bias."""
    shift, factor = (1, 2.0**8) if dtype == torch.float16 else (4, 2.0**120)
    return [
        f"shl.b32 a, ${8 + pair // 2}, {8 * (1 - pair % 2)}",
        "and.b32 b, a, 0x7f007f00",
        f"shr.u32 b, b, {shift}",
        f"lop3.b32 a, a, 0x80008000, b, {_AND_OR}",
        f"mov.b32 b, {_twice(factor, dtype)}",
        f"{fma} pair{pair}, a, b, zero",
    ]


def _pack_mxfp4(codes: Tensor) -> Tensor:
    """Three of a half word's four codes are one shift away from their places in a bfloat16."""
    sign, size = codes.short() >> 3, codes.short() & 7
    last = sign[..., 6:] << 14 | (size[..., 6:] & 4) << 11 | (size[..., 6:] & 3) << 10
    for pair in range(3):
        own = slice(2 * pair, 2 * pair + 2)
        last |= sign[..., own] << 15 - 3 * pair | size[..., own] << 6 - 3 * pair
    return last.contiguous().view(torch.int32)


def _mxfp4(pair: int, dtype: torch.dtype, fma: str) -> list[str]:
    """Move the bits into place, then make up for the other exponent bias."""
    lines = [f"shl.b32 a, $8, {3 * pair}", "and.b32 a, a, 0x81c081c0"]
    if pair == 3:
        lines = ["shl.b32 a, $8, 1", "and.b32 a, a, 0x80008000"]
        for shift, mask in (5, "0x01000100"), (4, "0x00c000c0"):
            lines += [f"shr.u32 b, $8, {shift}", f"lop3.b32 a, b, {mask}, a, {_AND_OR}"]
    if dtype == torch.float16:
        lines += ["and.b32 b, a, 0x01c001c0", "shl.b32 b, b, 3"]
        lines.append(f"lop3.b32 a, a, 0x80008000, b, {_AND_OR}")
    factor = _twice(2.0**14 if dtype == torch.float16 else 2.0**126, dtype)
    return [*lines, f"mov.b32 b, {factor}", f"{fma} pair{pair}, a, b, zero"]


def _look_up(table: list[float], dtype: torch.dtype) -> list[str]:
    """`prmt` picks four bytes out of eight; a code's top bit then chooses between two picks."""
    entries = torch.tensor(table, dtype=dtype).view(torch.uint8).view(16, 2)
    low, high = entries.T.contiguous().view(torch.uint32).tolist()
    lines = [
        ".reg .b32 low<4>, high<4>",
        "mov.b32 a, %ctaid.z",  # always zero; the compiler would reload constants at every use
        *(f"or.b32 low{at}, a, {low[at]:#x}; or.b32 high{at}, a, {high[at]:#x}" for at in range(4)),
        "and.b32 c, $8, 0x77777777",
        "shr.u32 d, $8, 1",
        f"lop3.b32 d, d, 0x44444444, 0x32103210, {_AND_OR}",
    ]
    for pair in (0, 2):
        if pair:
            lines += ["shr.u32 c, c, 16", "shr.u32 d, d, 16"]
        for name in ("low", "high"):
            lines += [
                f"prmt.b32 a, {name}0, {name}1, c",
                f"prmt.b32 b, {name}2, {name}3, c",
                f"prmt.b32 {name}, a, b, d",
            ]
        lines.append(f"prmt.b32 pair{pair}, low, high, 0x5140")
        lines.append(f"prmt.b32 pair{pair + 1}, low, high, 0x7362")
    return lines


def _twice(value: float, dtype: torch.dtype) -> str:
    return hex(int(torch.tensor([value, value], dtype=dtype).view(torch.uint32).item()))
