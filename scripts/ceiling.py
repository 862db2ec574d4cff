#!/usr/bin/env python3
"""The tokens/s of a workload if each part ran at the card's limit, in turn, with no overlap."""

import argparse
from dataclasses import dataclass, replace

from tailrace.bench.workloads import WORKLOADS, Workload


@dataclass(frozen=True)
class Shape:
    layers: int
    query_width: int
    kv_width: int
    dense_weights: int  # of a layer on average
    head_weights: int
    expert_weights: int = 0  # of one expert
    expert_bits: float = 16
    top_k: int = 0
    window: int = 0
    windowed_layers: int = 0
    recurrent_layers: int = 0
    state_bytes: int = 0  # of a recurrent layer, which a decoding step reads
    dense_bits: float = 16


_MIXERS = (3 * (12352 + 4096) + 10240 + 4096) // 4  # Qwen3.5: three DeltaNets, then attention
SHAPES = {
    "8b": Shape(32, 4096, 1024, (6144 + 4096 + 3 * 14336) * 4096, 128256 * 4096),
    "moe": Shape(48, 4096, 512, (5120 + 4096 + 128) * 2048, 151936 * 2048, 3 * 768 * 2048, 16, 8),
    "oss": Shape(
        24, 4096, 512, (5120 + 4096 + 32) * 2880, 201088 * 2880, 3 * 2880**2, 4.25, 4, 128, 12
    ),
    "gemma": Shape(
        48,
        4096,
        2048,
        (8192 + 4096 + 3 * 15360) * 3840,
        262208 * 3840,
        window=1024,
        windowed_layers=40,
    ),
    "hybrid": Shape(
        32,
        4096,
        1024,
        (_MIXERS + 3 * 12288) * 4096,
        248320 * 4096,
        recurrent_layers=24,
        state_bytes=2**21,
    ),
    "hybrid-moe-20": Shape(
        20,
        4096,
        512,
        (_MIXERS - 256 + 3 * 512 + 256) * 2048,
        248320 * 2048,
        3 * 512 * 2048,
        16,
        8,
        recurrent_layers=15,
        state_bytes=2**21,
    ),
}


def ceiling(
    shape: Shape, workload: Workload, bytes_per_s: float, flops: float, experts_read: float = 0
) -> float:
    """A shared prefix is computed once, and read once a step."""
    jobs, shared = workload.jobs(), workload.shared_prefix
    outputs = sum(job.max_tokens for job in jobs)
    steps, dense = outputs / workload.clients, shape.layers * shape.dense_weights
    active = dense + shape.layers * shape.top_k * shape.expert_weights

    def keys(length: float) -> float:
        """In all layers together."""
        full_layers = shape.layers - shape.windowed_layers - shape.recurrent_layers
        return full_layers * length + shape.windowed_layers * min(length, shape.window)

    spans = [(0, shared), *((shared, len(job.prompt)) for job in jobs)]
    prompts = sum(
        2 * (b - a) * (active + 2 * keys((a + b) / 2) * shape.query_width) for a, b in spans
    )
    experts = shape.layers * experts_read * shape.expert_weights * shape.expert_bits / 8
    step = max(
        (dense * shape.dense_bits / 8 + 2 * shape.head_weights + experts) / bytes_per_s,
        2 * (active + shape.head_weights) * workload.clients / flops,
    )
    own_keys = sum(j.max_tokens * keys(len(j.prompt) - shared + j.max_tokens / 2) for j in jobs)
    reads = (own_keys + steps * keys(shared)) * 4 * shape.kv_width / bytes_per_s
    reads += outputs * shape.recurrent_layers * shape.state_bytes / bytes_per_s
    return outputs / (prompts / flops + steps * step + reads)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--clients", type=int, help="as for compare_servers.py")
    parser.add_argument("--experts", type=float, default=0, help="that a decoding layer reads")
    parser.add_argument("--bits", type=float, help="of a quantized weight, with its scale")
    parser.add_argument("--terabytes-per-s", type=float, default=4.3, help="3.05 for an H100")
    parser.add_argument("--teraflops", type=float, default=690, help="sustained, in bf16")
    args = parser.parse_args()
    workload, rates = WORKLOADS[args.workload], (args.terabytes_per_s * 1e12, args.teraflops * 1e12)
    if args.clients:
        workload = replace(workload, clients=args.clients, requests=max(2 * args.clients, 8))
    shape = SHAPES[args.shape]
    if args.bits:
        shape = replace(shape, dense_bits=args.bits, expert_bits=args.bits)
    print(round(ceiling(shape, workload, *rates, args.experts)))
