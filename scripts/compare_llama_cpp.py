#!/usr/bin/env python3
"""Run the CPU workloads against Tailrace and llama.cpp in turns, and print medians and ratios.

It also measures each server's start-up and memory, and how much of Tailrace's is its own.
"""

import argparse
import asyncio
import statistics
import subprocess
import sys
import time
from collections import defaultdict

import psutil
from serving import TAILRACE, running

from tailrace.bench.client import measure

WORKLOADS = ["cpu-single", "cpu-batch"]
# What the front process and a worker import.
MODULES = [
    "tailrace.main, tailrace.generation.launch, tailrace.api.http.server, huggingface_hub.hf_api",
    "tailrace.worker.startup",
]


def resident_mb(process: psutil.Process) -> float:
    """Without libraries' code, or the cache: the one mapping of a GiB or more, mostly unused."""
    parts = [part for part in process.memory_maps(grouped=False) if ".so" not in part.path]
    return sum(p.pss for p in parts if p.size < 2**30 - 2**23 or p.rss > p.size * 0.7) / 1e6


def imports_mb(modules: str) -> float:
    command = [sys.executable, "-c", f"import {modules}; print(flush=True); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout
        process.stdout.readline()
        size = resident_mb(psutil.Process(process.pid))
        process.communicate(b"\n")
    return size


def torch_import_seconds() -> float:
    began = time.monotonic()
    subprocess.run([sys.executable, "-c", "import os, torch; os._exit(0)"], check=True)
    return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("llama_server", help="the path of llama.cpp's server")
    parser.add_argument("gguf", help="the same model, converted")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    peer = [args.llama_server, "-m", args.gguf, "--parallel", "16", "--ctx-size", "16384"]
    commands = {"Tailrace": [*TAILRACE, args.model], "llama.cpp": peer}

    figures, libraries = defaultdict[str, list[float]](list), sum(map(imports_mb, MODULES))
    for _ in range(args.rounds):
        figures["import torch, s"].append(torch_import_seconds())
        for name, command in commands.items():
            with running(command) as server:
                results = asyncio.run(measure(server.url, WORKLOADS, [args.model], None))
                processes = [server.process, *server.process.children(recursive=True)]
                figures[f"ready {name}, s"].append(server.ready_seconds)
                figures[f"memory {name}, MB"].append(
                    sum(p.memory_full_info().pss for p in processes) / 1e6
                )
                if name == "Tailrace":
                    resident = sum(map(resident_mb, processes))
                    figures["Tailrace beyond cache and imports, MB"].append(resident - libraries)
            for workload, result in zip(WORKLOADS, results, strict=True):
                figures[f"{workload} {name}, tokens/s"].append(result.output_tokens_per_s)

    medians = {name: statistics.median(values) for name, values in figures.items()}
    for name, values in sorted(figures.items()):
        print(f"{name}: {medians[name]:.1f} ({min(values):.1f} to {max(values):.1f})")
    for figure, unit in [*((workload, "tokens/s") for workload in WORKLOADS), ("memory", "MB")]:
        ours, theirs = (medians[f"{figure} {name}, {unit}"] for name in commands)
        print(f"{figure} ratio: {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
