#!/usr/bin/env python3
"""Time the tiles that the grouped matmuls could use, for each token count. Prints the best."""

import argparse
import itertools
from collections.abc import Callable
from dataclasses import astuple
from functools import partial

import torch

from tailrace.ops.cuda import CudaOps
from tailrace.ops.cuda.launch import compile_only
from tailrace.ops.cuda.matmul.dense import Tile
from tailrace.ops.cuda.moe.layer import ExpertLayer
from tailrace.ops.cuda.moe.routing import route
from tailrace.ops.experts import ExpertMatrices, Router, Routing
from tailrace.ops.quantized import BITS, Quantized, even_groups

GPU, DTYPE = torch.device("cuda"), torch.bfloat16
SHAPES = {"moe": (128, 8, 2048, 768), "oss": (32, 4, 2880, 2880)}  # experts, top-k, hidden, inner
TOKEN_COUNTS = 1, 4, 16, 64, 128, 256, 512, 1024, 2048, 8192
DENSE = [
    *(Tile(16, 64, 128, stages, 4) for stages in (3, 5, 8)),
    *(Tile(16, 64, 256, 3, 4), Tile(16, 32, 256, 4, 2), Tile(16, 128, 128, 3, 4)),
    *(Tile(32, 64, 128, 3, 4), Tile(32, 128, 64, 4, 4), Tile(32, 128, 128, 3, 8)),
    *(Tile(64, 64, 64, 4, 4), Tile(64, 128, 64, 3, 4), Tile(64, 128, 64, 4, 4)),
    *(Tile(64, 256, 64, 4, 8), Tile(128, 128, 64, 3, 4), Tile(128, 128, 64, 3, 8)),
    *(Tile(128, 256, 64, 3, 8), Tile(128, 256, 64, 4, 8), Tile(256, 128, 64, 4, 8)),
]
PACKED = [
    Tile(rows, outputs, 128, stages, warps)
    for rows, outputs, stages, warps in [
        *((16, 64, 3, 4), (16, 64, 5, 4), (16, 128, 3, 8), (32, 64, 3, 4), (32, 128, 3, 4)),
        *((32, 128, 3, 8), (64, 64, 3, 4), (64, 128, 3, 4), (64, 128, 3, 8), (128, 64, 3, 4)),
        *((128, 128, 3, 8), (256, 128, 3, 8)),
    ]
]


def random_layer(shape: str, kind: str) -> tuple[ExpertLayer, Router]:
    count, top_k, hidden, inner = SHAPES[shape]

    def matrices(outputs: int, inputs: int) -> ExpertMatrices:
        if kind == "bf16":
            return ExpertMatrices(torch.randn(count, outputs, inputs, dtype=DTYPE, device=GPU) / 50)
        size = 32 if kind == "mxfp4" else 128
        codes = torch.randint(min(2 ** BITS[kind], 120), (outputs, inputs), device=GPU).byte()
        scales = torch.full((outputs, -(-inputs // size)), 2**-8, device=GPU)
        matrix = Quantized(kind, codes, scales, scales.byte(), even_groups(inputs, size, GPU))
        return ExpertMatrices([matrix] * count)

    router = Router(Routing(top_k=top_k), torch.randn(count, hidden, dtype=DTYPE, device=GPU) / 50)
    parts = matrices(2 * inner, hidden), matrices(hidden, inner)
    return CudaOps(GPU, DTYPE).experts(router, *parts, "silu"), router


def microseconds(calls: list[Callable[[], object]]) -> float:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for call in calls:
        call()
    graph.capture_end()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()
    start.record()
    for _ in range(3):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1000 / 3 / len(calls)


def sweep(shape: str, kind: str, timed: bool) -> None:
    (layer, router), tiles = random_layer(shape, kind), DENSE if kind == "bf16" else PACKED
    experts, top_k, hidden, inner = SHAPES[shape]
    random = partial(torch.randn, dtype=DTYPE, device=GPU)
    matmuls = {"gate_up": (layer._gate_up, 1, hidden), "down": (layer._down, top_k, inner)}
    with compile_only():
        for tokens in TOKEN_COUNTS:
            layer(random(tokens, hidden))
        routes = route(random(1, hidden), router, None)
        for (matmul, rows, width), tile in itertools.product(matmuls.values(), tiles):
            matmul(random(rows, width), routes, tile)
    for tokens in TOKEN_COUNTS * timed:
        inputs = [random(tokens, hidden) for _ in range(16 if tokens <= 16 else 4)]
        routes = [route(x, router, None) for x in inputs]
        whole = microseconds([partial(layer, x) for x in inputs])
        routing = microseconds([partial(route, x, router, None) for x in inputs])
        used = int(routes[0].counts.count_nonzero())
        print(
            f"{shape} {kind} {tokens} tokens, {used} experts: {whole:.1f} us, routing {routing:.1f}"
        )
        load = tokens * top_k / experts
        suitable = [t for t in tiles if min(load / 2, 64) <= t.rows <= max(8 * load, 16)]
        for name, (matmul, rows, width) in matmuls.items():
            x = random(tokens * rows, width)
            times = {t: microseconds([partial(matmul, x, r, t) for r in routes]) for t in suitable}
            best = sorted(times, key=times.__getitem__)
            print(f"  {name}:", *(f"{astuple(t)} {times[t]:.1f}" for t in best[:6]), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", help="such as moe:bf16, moe:int4 or oss:mxfp4")
    parser.add_argument("--compile-only", action="store_true", help="just fill Triton's cache")
    asked = parser.parse_args()
    torch.cuda.set_stream(torch.cuda.Stream())
    for case in asked.cases:
        sweep(*case.split(":"), timed=not asked.compile_only)
