"""Lets Triton's interpreter run the few PTX instructions that unpack weights."""

import re
from types import SimpleNamespace

import numpy as np
import torch
from triton.runtime import interpreter


def _prmt(a, b, selector):
    source, result = a | b << 32, 0
    for place in range(4):
        pick = selector >> 4 * place & 15
        assert not np.any(pick & 8), "a selector's top bit would spread the sign"
        result = result | (source >> 8 * pick & 255) << 8 * place
    return result


def _lop3(a, b, c, table):
    result = 0
    for row in range(8):
        if table >> row & 1:
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (
                c if row & 1 else ~c
            )
    return result


def _fma(dtype):
    def fma(*operands):
        words = (torch.tensor(np.array(w, np.uint32))[..., None] for w in operands)
        a, b, c = (w.view(dtype).double() for w in words)
        return (a * b + c).to(dtype).view(torch.uint32)[..., 0].numpy().astype(np.uint64)

    return fma


INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "or.b32": lambda a, b: a | b,
    "and.b32": lambda a, b: a & b,
    "shl.b32": lambda a, b: a << b,
    "shr.u32": lambda a, b: a >> b,
    "prmt.b32": _prmt,
    "lop3.b32": _lop3,
    "fma.rn.f16x2": _fma(torch.float16),
    "fma.rn.bf16x2": _fma(torch.bfloat16),
}


def run(program, output_count, inputs):
    """Arrays of 32-bit values in, the bits of the output operands out."""
    words = [np.ascontiguousarray(array).view(np.uint32).astype(np.uint64) for array in inputs]
    registers = {f"${output_count + index}": word for index, word in enumerate(words)}
    registers["%ctaid.z"] = np.uint64(0)
    for line in program.strip("{}\n").split(";")[:-1]:
        name, *operands = re.split(r"[\s,{}]+", line.strip())
        if "{" in line:
            low, high, source = operands
            registers[low], registers[high] = registers[source] & 0xFFFF, registers[source] >> 16
        elif name != ".reg":
            values = [
                np.uint64(int(o, 0)) if o[0].isdigit() else registers[o] for o in operands[1:]
            ]
            registers[operands[0]] = INSTRUCTIONS[name](*values) & 0xFFFFFFFF
    return [registers[f"${index}"] for index in range(output_count)]


def install(monkeypatch):
    def create_inline_asm(self, program, constraints, values, types, pure, pack):
        results = []
        for bits, kind in zip(
            run(program, len(types), [v.data for v in values]), types, strict=True
        ):
            dtype = np.dtype(interpreter._get_np_dtype(kind.scalar))
            data = bits.astype(f"u{dtype.itemsize}").view(dtype)
            results.append(interpreter.TensorHandle(data, kind.scalar))
        return SimpleNamespace(get_result=results.__getitem__)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_inline_asm", create_inline_asm)
