#!/usr/bin/env python3
"""Time one gated DeltaNet layer of Qwen3.5-9B on the GPU, with each choice of its scan's shape."""

from collections import Counter
from unittest import mock

import numpy as np
import torch

from tailrace.ops.cuda import CudaOps, delta
from tailrace.ops.recurrent import DeltaHeads, DeltaWeights, Recurrence, StateShape, StateSpans

HEADS, LAYERS, PARTS, PART_BYTES = DeltaHeads(16, 32, 128, 128, 4), 8, 8, 2**18
CASES = (1, 1), (32, 1), (256, 1), (1, 1024), (1, 8192), (64, 128)  # sequences, and their tokens
SCANS = (64, 3, 168), (64, 3, 255), (64, 2, 168), (64, 1, 128), (128, 2, 255), (16, 2, 255)


def plan(recurrence: Recurrence, sequences: int, tokens: int) -> None:
    starts = 71 + np.arange(sequences) if tokens == 1 else np.full(sequences, 64)
    blocks = np.arange(sequences * recurrence.blocks).reshape(sequences, -1)
    bases, commits = (
        at // recurrence.stride * recurrence.stride for at in (starts, starts + tokens)
    )
    recurrence.plan(StateSpans(np.arange(sequences + 1) * tokens, starts, bases, commits, blocks))


def kernel_times(graph: torch.cuda.CUDAGraph) -> Counter[str]:
    """Kernels overlap, so each is charged from the end of the one before it."""
    graph.replay()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.replay()
        torch.cuda.synchronize()
    kernels = [event for event in profile.events() if event.device_type.name == "CUDA"]
    times, ended = Counter[str](), min(kernel.time_range.start for kernel in kernels)
    for kernel in sorted(kernels, key=lambda kernel: kernel.time_range.end):
        times[kernel.name], ended = (
            times[kernel.name] + kernel.time_range.end - ended,
            kernel.time_range.end,
        )
    return times


def main() -> None:
    torch.set_default_device("cuda")
    ops = CudaOps(torch.device("cuda"), torch.bfloat16)
    recurrence = ops.recurrence(StateShape(HEADS, LAYERS, 0, 256, 8192, PARTS, PART_BYTES))
    memory = torch.zeros(PARTS, 256 * recurrence.blocks, PART_BYTES, dtype=torch.uint8)
    weights = DeltaWeights(
        torch.randn(4, HEADS.convolved), *torch.rand(2, 32), torch.ones(128), 1e-6
    )
    for scan in SCANS:
        print(options := dict(zip(delta._SCAN, scan, strict=True)))
        for sequences, tokens in CASES:
            x, graph = (
                torch.randn(sequences * tokens, HEADS.width).bfloat16(),
                torch.cuda.CUDAGraph(),
            )
            plan(recurrence, sequences, tokens)
            with mock.patch.object(delta, "_SCAN", options):
                recurrence(x, memory, 0, weights)
                with torch.cuda.graph(graph):
                    for layer in range(LAYERS):
                        recurrence(x, memory, layer, weights)
            times = kernel_times(graph)
            each = ", ".join(f"{name} {us / LAYERS:.1f}" for name, us in times.items())
            print(f"  {sequences:3} x {tokens:4}: {times.total() / LAYERS:6.1f} us ({each})")


if __name__ == "__main__":
    main()
