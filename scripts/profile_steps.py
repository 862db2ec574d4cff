#!/usr/bin/env python3
"""Time a model's steps on the GPU, with no server: the kernels, and the experts that are read."""

import argparse
import random
import time
from collections import Counter
from unittest import mock

import torch
from torch import Tensor

from tailrace.config import EngineSettings
from tailrace.kv_cache.manager import CacheManager
from tailrace.ops.cuda.moe import layer, routing
from tailrace.protocol import NO_ADAPTER, Ready, Start, StepPlan
from tailrace.scheduler.scheduler import Scheduler
from tailrace.scheduler.sequence import Sequence
from tailrace.worker.runner import Runner
from tailrace.worker.startup import load_runner

# Sequences, and the prompt tokens of each. The last is timed as a prefill.
CASES = (1, 128), (4, 1024), (16, 1024), (64, 1024), (128, 128), (256, 128), (1, 8192)


def last_step(runner: Runner, ready: Ready, adapters: int, sequences: int, length: int) -> StepPlan:
    """Run random prompts to their eighth token. A plan can be run again as often as wanted."""
    cache = CacheManager(ready.num_blocks, ready.block_size, False, ready.cache_groups)
    scheduler = Scheduler(cache, sequences, ready.token_budget, max_adapters=adapters)
    for at in range(sequences):
        prompt = random.choices(range(1000, 30000), k=length)
        scheduler.add(Sequence(prompt, 1000, adapter=at % adapters if adapters else NO_ADAPTER))
    while step := scheduler.schedule():
        list(scheduler.update(runner.sample(runner.forward(step.plan), {})()))
        if length == ready.token_budget or step.plan.starts[-1] == length + 7:
            return step.plan
    raise AssertionError


def experts_read(runner: Runner, plan: StepPlan) -> float:
    used: list[Tensor] = []

    def route(*arguments: object) -> routing.Routes:
        routes = routing.route(*arguments)
        used.append(routes.counts.count_nonzero())
        return routes

    with mock.patch.object(layer, "route", route):
        runner.forward(plan)
    return float(torch.stack(used).float().mean()) if used else 0


def run(runner: Runner, plan: StepPlan, steps: int) -> float:
    began = time.perf_counter()
    for _ in range(steps):
        result = runner.sample(runner.forward(plan), {})
    result()
    return (time.perf_counter() - began) / steps


@torch.inference_mode()
def main(folder: str, adapters: list[str]) -> None:
    began, count = time.monotonic(), len(adapters)
    settings = EngineSettings(
        enforce_eager=True, gpu_memory_utilization=0.8, language_model_only=True
    )
    start = Start(folder, settings, 2**30, 0, "", {path: path for path in adapters})
    runner, ready = load_runner(start, lambda _: None)
    print(f"Loaded {ready.weight_bytes / 2**30:.1f} GiB in {time.monotonic() - began:.1f} s")
    experts = {case: experts_read(runner, last_step(runner, ready, count, *case)) for case in CASES}
    runner.capture_graphs(lambda _: None)
    for case in CASES:
        plan, times = last_step(runner, ready, count, *case), Counter[str]()
        seconds = run(runner, plan, 3 if case[1] > 1024 else 20)
        print(f"{case}: {seconds * 1000:.2f} ms a step, {experts[case]:.1f} experts a layer")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            run(runner, plan, 1)
        # Kernels overlap, so each is charged from the end of the one before it.
        kernels = [event for event in profile.events() if event.device_type.name == "CUDA"]
        ended = min(kernel.time_range.start for kernel in kernels)
        for kernel in sorted(kernels, key=lambda kernel: kernel.time_range.end):
            times[kernel.name[:24]] += kernel.time_range.end - max(ended, kernel.time_range.start)
            ended = kernel.time_range.end
        print("  us:", ", ".join(f"{name} {us:.0f}" for name, us in times.most_common(12)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument(
        "--adapters", nargs="+", default=[], help="which the sequences take in turn"
    )
    main(**vars(parser.parse_args()))
