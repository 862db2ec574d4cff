#!/usr/bin/env python3
"""Time a model's steps at a long context on a GPU, with the usual cache and with an FP8 one.

The cache is filled with random keys and values, so no prompt has to be computed first.
"""

import argparse
import gc
import statistics

import torch

from tailrace.config import EngineSettings
from tailrace.protocol import Admission, Sampling, Start, StepPlan
from tailrace.worker.runner import Runner
from tailrace.worker.startup import load_runner


def milliseconds(runner: Runner, plan: StepPlan, steps: int) -> float:
    """The median over steps that follow each other with no gap, as a server's do."""
    events = []
    for _ in range(steps + 2):
        runner.sample(runner.forward(plan), {})
        events.append(torch.cuda.Event(enable_timing=True))
        events[-1].record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events[1:], events[2:]))


@torch.inference_mode()
def measure(args: argparse.Namespace, cache_dtype: str) -> dict[str, float]:
    length, most = args.context, max(args.sequences)
    sizes = {"max_model_len": length + 1, "kv_cache_tokens": most * (length + 64)}
    sizes |= {"max_num_seqs": most, "max_num_batched_tokens": args.chunk}
    settings = EngineSettings.from_options(sizes | {"kv_cache_dtype": cache_dtype})
    runner, ready = load_runner(Start(args.model, settings, 2**30, 0, ""), lambda _: None)
    layers = runner._model.cache
    sample = torch.randn_like(layers[0], dtype=runner.ops.dtype).to(layers[0].dtype)
    for layer in layers:
        layer.copy_(sample)

    blocks = torch.randperm(ready.num_blocks)[: most * -(-length // ready.block_size)].chunk(most)
    prompts = torch.randint(ready.vocab_size, (most, length)).tolist()
    admissions = [Admission(at, prompt, length, Sampling()) for at, prompt in enumerate(prompts)]
    tables = [(at, 0, 0, own.tolist()) for at, own in enumerate(blocks)]
    runner.forward(StepPlan(admissions, tables, [0], [0], [1]))
    times = {}
    for count in args.sequences:
        seqs = list(range(count))
        plan = StepPlan([], [], seqs, [length - 1] * count, [1] * count, sampled=seqs)
        times[f"decoding {count}"] = milliseconds(runner, plan, 20)
    for start in 0, length - args.chunk:
        plan = StepPlan([], [], [0], [start], [args.chunk], sampled=[0])
        times[f"{args.chunk} prompt tokens after {start}"] = milliseconds(runner, plan, 3)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, whose layers all see their whole context")
    parser.add_argument("--context", type=int, default=32768)
    parser.add_argument("--sequences", nargs="+", type=int, default=[1, 4, 8, 16])
    parser.add_argument("--chunk", type=int, default=2048, help="tokens of a prefill step")
    args = parser.parse_args()
    usual = measure(args, "auto")
    gc.collect()
    torch.cuda.empty_cache()
    for step, fp8 in measure(args, "fp8").items():
        print(f"{step}: {usual[step]:.2f} ms, with FP8 {fp8:.2f} ms, {usual[step] / fp8:.2f}x")


if __name__ == "__main__":
    main()
