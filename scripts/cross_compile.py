#!/usr/bin/env python3
"""Compile a model's Triton kernels for other GPUs, and check that they could run. Needs no GPU.

A kernel must fit the chip's shared and tensor memory. The kernels that share one job must also use
the same tensor core instructions, or a token's bits could depend on its batch.
"""

import argparse
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from tailrace.ops.base import DRAW, FP8, Heads, Limits, Norm, ScoreBias, Scoring, Spans
from tailrace.ops.cuda import CudaOps
from tailrace.ops.cuda.chip import Chip
from tailrace.ops.cuda.moe.routing import route
from tailrace.ops.experts import ExpertMatrices, Router, Routing
from tailrace.ops.lora import Targets
from tailrace.ops.quantized import Kind, Quantized, even_groups
from tailrace.ops.recurrent import DeltaHeads, DeltaWeights, StateShape

# By compute capability: the SMs of a typical card, and the shared memory that a block can have.
CARDS = {
    80: (108, 163 * 1024),  # A100
    86: (82, 99 * 1024),  # RTX 3090
    89: (128, 99 * 1024),  # RTX 4090
    90: (132, 227 * 1024),  # H100
    100: (148, 227 * 1024),  # B200
    120: (170, 99 * 1024),  # RTX 5090
}
TENSOR_MEMORY_COLUMNS = 512
TOKEN_COUNTS = (1, 16, 32, 64, 128, 256, 512, 1024, 8192)
HIDDEN, OUTPUTS = 4096, (4096, 28672)

empty = partial(torch.empty, device="meta")


def dense(ops: CudaOps) -> None:
    linear = ops.linear(empty(OUTPUTS[1], HIDDEN, dtype=ops.dtype), None)
    for tokens in TOKEN_COUNTS:
        for layer in linear, ops.activated(linear, "silu", gated=True):
            layer(empty(tokens, HIDDEN, dtype=ops.dtype))


def quantized(kind: Kind, group_size: int, ops: CudaOps, rounds_inputs: bool = False) -> None:
    for outputs in OUTPUTS:
        codes, scales = empty(outputs, HIDDEN).byte(), empty(outputs, HIDDEN // group_size)
        groups = even_groups(HIDDEN, group_size, torch.device("cpu"))
        matrix = Quantized(kind, codes, scales, scales.byte(), groups, rounds_inputs)
        linear = ops.quantized_linear(matrix, None)
        for tokens in TOKEN_COUNTS:
            linear(empty(tokens, HIDDEN, dtype=ops.dtype))


def attention(
    dim: int, ops: CudaOps, biased: bool = False, cap: float = 0.0, ahead: bool = False
) -> None:
    heads, tokens = Heads(32, 8, dim), 64
    scoring = Scoring(0.1, 100, ScoreBias("table", empty(32, 257))) if biased else Scoring(0.1)
    if cap:
        scoring = Scoring(0.1, 100, soft_cap=cap)
    queries = empty(tokens, heads.query * dim, dtype=ops.dtype)
    cache = empty(16, 2, heads.kv, ops.block_size, dim, dtype=ops.dtype)
    attend = ops.attention(heads, Limits(tokens, tokens, 4096))
    if ahead:
        positions, tables = np.arange(tokens, dtype=np.int32), np.zeros((1, 1), np.int32)
        attend.plan(
            Spans(np.array([0, tokens]), positions, np.array([tokens]), tables, 0, positions)
        )
    attend(queries, cache, empty(tokens).int(), scoring)


def fp8_attention(dim: int, ops: CudaOps) -> None:
    ops.cache_dtype, ints, scales = FP8, empty(64).int(), empty(2, 8)
    qkv, cache = empty(64, 48 * dim, dtype=ops.dtype), empty(16, 2, 8, 64, dim, dtype=FP8)
    queries = ops.rotate_and_cache(qkv, cache, ints, ints, empty(4096, dim), cache_scales=scales)
    attend = ops.attention(Heads(32, 8, dim), Limits(64, 64, 4096))
    attend(queries, cache, ints, Scoring(0.1, cache_scales=scales))


def latent_attention(ops: CudaOps) -> None:
    heads, ints = Heads(16, 1, 576, latent=512), empty(64).int()
    x, cache = (empty(64, *shape, dtype=ops.dtype) for shape in ((16, 192), (1, 1, 64, 576)))
    absorbed = ops.per_head_linear(x.new_empty(16, 512, 128))(x[:, :, :128])
    norm, kv = Norm(x.new_empty(512), None, 1e-6), x.new_empty(64, 576)
    queries = ops.rotate_and_cache_latent(
        absorbed, x[:, :, 128:], kv, cache, ints, ints, empty(4096, 64), norm, True
    )
    ops.attention(heads, Limits(64, 64, 4096))(queries, cache, ints, Scoring(0.1))


def experts(kind: Kind | None, ops: CudaOps) -> None:
    def matrices(outputs: int, inputs: int) -> ExpertMatrices:
        if not kind:
            return ExpertMatrices(empty(32, outputs, inputs, dtype=ops.dtype))
        codes, scales = empty(outputs, inputs).byte(), empty(outputs, inputs // 32)
        groups = even_groups(inputs, 32, torch.device("cpu"))
        return ExpertMatrices([Quantized(kind, codes, scales, scales.byte(), groups)] * 32)

    router = Router(Routing(top_k=4), empty(32, HIDDEN, dtype=ops.dtype))
    layer = ops.experts(router, matrices(1536, HIDDEN), matrices(HIDDEN, 768), "silu")
    for tokens in TOKEN_COUNTS:
        layer(empty(tokens, HIDDEN, dtype=ops.dtype), None)


def lora(ops: CudaOps) -> None:
    (adapters := ops.lora()).allocate(8, 2**26, 224, 64)
    y, modules = empty(64, 6144, dtype=ops.dtype), empty(3, 3).int()
    for inputs, rank, alignment in (HIDDEN, 16, 16), (14336, 256, 16), (4544, 5, 1):
        x = empty(64, inputs, dtype=ops.dtype)
        adapters.add(x, y, Targets(modules, inputs, rank, HIDDEN, alignment, lookup=False))
    adapters.add(empty(64).int(), y, Targets(modules[:1], 128256, 16, HIDDEN, 16, lookup=True))
    adapters.add(x, y, Targets(modules, 128, 16, 512, 16, lookup=False, input_step=128))


def delta(ops: CudaOps) -> None:
    heads, memory = DeltaHeads(16, 32, 128, 128, 4), empty(8, 64, 2**18).byte()
    recurrence = ops.recurrence(StateShape(heads, 24, 4, 64, 64, 8, 2**18))
    weights = DeltaWeights(empty(4, heads.convolved), empty(32), empty(32), empty(128), 1e-6)
    recurrence(empty(64, heads.width, dtype=ops.dtype), memory, 1, weights)


def small_kernels(ops: CudaOps) -> None:
    x, ints = empty(16, HIDDEN, dtype=ops.dtype), empty(16).int()
    norm, logits = Norm(x[0], None, 1e-5), empty(16, 128256, dtype=ops.dtype)
    cache = empty(16, 2, 8, ops.block_size, 128, dtype=ops.dtype)
    ops.take(x, ints)
    ops.put_tokens(ints, ints, ints, 1000)
    ops.norm(x, x, norm)
    ops.activate(x, "silu", gated=True)
    ops.rotate_and_cache(x, cache, ints, ints, empty(4096, 128), (norm, norm))
    ops.sample(logits, empty(16, len(DRAW)).int())
    ops.logprobs(logits, ints, 5, 128000)


def small_variants(ops: CudaOps) -> None:
    """Those of Gemma, Olmo, Ministral and Qwen3.5."""
    x, ints = empty(16, 3 * HIDDEN, dtype=ops.dtype), empty(16).int()
    part, whole = x[:, :HIDDEN], empty(16, HIDDEN, dtype=ops.dtype)
    norm, cache = Norm(empty(HIDDEN), None, 1e-6), empty(16, 2, 2, 64, 512, dtype=ops.dtype)
    for scale in 1.0, 0.5:
        ops.norm(whole, whole, Norm(norm.weight, None, 1e-6, norm.weight, scale))
    ops.norm_in_place(part, norm)
    ops.gate(whole, part)
    ops.gated_sum(whole[:1])(whole, whole, whole)
    ops.soft_cap(part, 30.0)
    for written in cache, cache[:, :, :0]:
        rope, gains = empty(4096, 128), empty(4096)
        ops.rotate_and_cache(part, written, ints, ints, rope, (norm, norm), True, gains)
    ops.rotate_and_cache(whole, cache, ints, ints)
    route(whole, Router(Routing(top_k=4), whole, gains=empty(16)), ints)


JOBS: dict[str, Callable[[CudaOps], None]] = {
    "dense": dense,
    "int4": partial(quantized, "int4", 128),
    "nf4": partial(quantized, "nf4", 64),
    "int8": partial(quantized, "int8", 32),  # the most bytes for each weight
    "fp8": partial(quantized, "fp8", HIDDEN, rounds_inputs=True),
    **{f"attention-{dim}": partial(attention, dim) for dim in (64, 128, 256, 512)},
    **{f"capped-attention-{dim}": partial(attention, dim, cap=50.0) for dim in (128, 256)},
    **{f"biased-attention-{dim}": partial(attention, dim, biased=True) for dim in (64, 128, 256)},
    **{f"image-attention-{dim}": partial(attention, dim, ahead=True) for dim in (128, 256)},
    **{f"fp8-attention-{dim}": partial(fp8_attention, dim) for dim in (64, 128, 256, 512)},
    "latent-attention": latent_attention,
    "experts": partial(experts, None),
    **{f"experts-{kind}": partial(experts, kind) for kind in ("mxfp4", "int8")},
    "lora": lora,
    "delta": delta,
    "small": small_kernels,
    "small-variants": small_variants,
}
# Every token passes through each kernel of these, so only the forms of one kernel must agree.
STAGED = "delta", "experts", "latent-attention"


def compile_job(job: str, capability: int, dtype: torch.dtype) -> list[Any]:
    """Every launch becomes a compilation, for a driver that only names its target."""
    driver, run, kernels = mock.Mock(), triton.JITFunction.run, {}
    driver.get_current_device.return_value = capability  # Triton keeps kernels by device
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)

    def compile_only(function: Any, *args: Any, **options: Any) -> None:
        kernel = run(function, *args, **options | {"warmup": True})
        kernels[kernel.hash] = kernel

    chip = Chip.with_capability(capability // 10, *CARDS[capability])
    with mock.patch.object(triton.JITFunction, "run", compile_only):
        JOBS[job](CudaOps(torch.device("meta"), dtype, chip))
    return list(kernels.values())


def arithmetic(kernel: Any) -> str:
    """Its tensor core instructions, and how many neighbouring inputs a thread gives them."""
    instructions = re.findall(r"\b(wgmma\.mma_async|tcgen05\.mma|mma\.sync)\b", kernel.asm["ptx"])
    widths = re.findall(r"kWidth = \d+", kernel.asm["ttgir"])
    return ", ".join(sorted({*instructions, *widths}))


def check(job: str, capability: int, dtype: torch.dtype) -> bool:
    kernels, passed = compile_job(job, capability, dtype), True
    for kernel in kernels:
        needs = kernel.metadata
        fits = needs.shared <= CARDS[capability][1]
        fits &= (needs.tmem_size or 0) <= TENSOR_MEMORY_COLUMNS
        passed &= fits
        print(
            f"sm_{capability} {job} {kernel.name}: {needs.num_stages} stages, {needs.shared} bytes,"
            f" {'fits' if fits else 'TOO LARGE'}; {arithmetic(kernel)}",
            flush=True,
        )
    sums = defaultdict[str, set[str]](set)
    for kernel in kernels:
        sums[kernel.name if job.startswith(STAGED) else job].add(arithmetic(kernel))
    # On Hopper, the GPU tests show that wgmma and mma agree.
    if capability != 90 and any(len(ways - {""}) > 1 for ways in sums.values()):
        print(f"sm_{capability} {job}: ITS KERNELS MAY SUM DIFFERENTLY")
        return False
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chips", nargs="+", type=int, choices=CARDS, default=list(CARDS))
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    asked = parser.parse_args()
    dtype = getattr(torch, asked.dtype)
    results = [check(job, capability, dtype) for capability in asked.chips for job in asked.jobs]
    sys.exit(not all(results))
