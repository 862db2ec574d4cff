#!/usr/bin/env python3
"""Time the matmuls of the 8B shape's layers in each format, `up` with its SiLU. Needs a GPU."""

import argparse

import torch
from triton.testing import do_bench_cudagraph

from tailrace.ops.cuda import CudaOps
from tailrace.ops.quantized import BITS, Quantized, even_groups

SHAPES = {"qkv": (6144, 4096), "out": (4096, 4096), "up": (28672, 4096), "down": (4096, 14336)}
GROUP_SIZES = {"bf16": 0, "int4": 128, "nf4": 64, "int8": 128, "fp8": 0}
LAYERS = 32
BYTES_IN_ROTATION = 2**28  # so that no weight is still in the cache when its turn comes
GPU = torch.device("cuda")


def random_linear(ops: CudaOps, kind: str, outputs: int, inputs: int) -> object:
    if kind == "bf16":
        return ops.linear(torch.randn(outputs, inputs, dtype=ops.dtype, device=GPU), None)
    size = GROUP_SIZES[kind] or inputs
    codes = torch.randint(2 ** BITS[kind] // 2 - 1, (outputs, inputs), device=GPU).byte()
    scales = torch.rand(outputs, inputs // size, device=GPU)
    groups = even_groups(inputs, size, GPU)
    matrix = Quantized(kind, codes, scales, scales.byte(), groups, rounds_inputs=kind == "fp8")
    return ops.quantized_linear(matrix, None)


def microseconds(kind: str, outputs: int, inputs: int, token_counts: list[int]) -> list[float]:
    ops = CudaOps(GPU, torch.bfloat16)
    copies = -(-BYTES_IN_ROTATION * 8 // (outputs * inputs * BITS.get(kind, 16)))
    linears = [random_linear(ops, kind, outputs, inputs) for _ in range(copies)]
    if (outputs, inputs) == SHAPES["up"]:
        linears = [ops.activated(linear, "silu", gated=True) for linear in linears]
    ops.prepare(token_counts)
    batches = (torch.randn(rows, inputs, dtype=ops.dtype, device=GPU) for rows in token_counts)
    return [
        1000 / copies * do_bench_cudagraph(lambda x=x: [p(x) for p in linears], rep=5)
        for x in batches
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=GROUP_SIZES, default=list(GROUP_SIZES))
    parser.add_argument(
        "--rows", nargs="+", type=int, default=[1, 16, 32, 64, 128, 256, 1024, 2048]
    )
    arguments = parser.parse_args()
    print(f"format  rows  microseconds: {', '.join(SHAPES)}; milliseconds for {LAYERS} layers")
    for kind in arguments.kinds:
        columns = [microseconds(kind, *shape, arguments.rows) for shape in SHAPES.values()]
        for rows, *times in zip(arguments.rows, *columns, strict=True):
            cells = "".join(f"{time:9.1f}" for time in times)
            print(f"{kind:6}{rows:6}{cells}{sum(times) * LAYERS / 1000:9.2f}", flush=True)
