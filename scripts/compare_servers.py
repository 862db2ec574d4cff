#!/usr/bin/env python3
"""Start Tailrace and vLLM in turn on one checkpoint, and run the same workloads against each.

A server's first start has empty compile caches. It is restarted for `batch`, on which vLLM gets
four API servers, unless --one-start is given. Prints a line of JSON for each start and each run.
"""

import argparse
import asyncio
import dataclasses
import json
import os
import shlex
import sys
import tempfile

from serving import TAILRACE, running

from tailrace.bench.client import measure
from tailrace.bench.workloads import GPU_WORKLOADS, WORKLOADS

COMMANDS = {
    "tailrace": TAILRACE,
    "vllm": [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve"],
}
BATCH_FLAGS = {"tailrace": [], "vllm": ["--api-server-count", "4"]}
CACHES = "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT"


def add_warm_ups(workloads: list[str]) -> list[str]:
    """Short forms of the workloads, since vLLM compiles kernels as it first meets a shape."""
    for name in workloads:
        full = WORKLOADS[name]
        requests = min(full.requests, full.clients * 5 // 4 + 2)
        WORKLOADS[f"warm-{name}"] = dataclasses.replace(full, requests=requests, output=(4, 32))
    return [f"warm-{name}" for name in dict.fromkeys(workloads)]


def run(
    name: str, start: str, arguments: list[str], workloads: list[str], models: list[str] | None
) -> None:
    with running([*COMMANDS[name], *arguments]) as server:
        ready = {"server": name, "start": start, "ready_s": round(server.ready_seconds, 1)}
        print(json.dumps(ready), flush=True)
        if name == "vllm":
            asyncio.run(measure(server.url, add_warm_ups(workloads), models, None))
        for workload in workloads:
            (result,) = asyncio.run(measure(server.url, [workload], models, None))
            print(json.dumps({"server": name} | dataclasses.asdict(result)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--servers", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=GPU_WORKLOADS)
    parser.add_argument("--repeats", type=int, default=1, help="runs of each workload")
    parser.add_argument("--flags", default="", help="more flags for the servers")
    parser.add_argument("--vllm-flags", default="", help="more flags for vLLM alone")
    parser.add_argument("--clients", nargs="+", type=int, default=[], help="more runs of chat")
    parser.add_argument("--models", nargs="+", help="adapters that the requests take turns among")
    parser.add_argument("--one-start", action="store_true", help="do not restart for batch")
    parser.add_argument("--caches", help="a folder that keeps the compile caches between runs")
    args = parser.parse_args()
    for count in args.clients:
        sizes = {"clients": count, "requests": max(2 * count, 8)}
        WORKLOADS[f"chat-{count}"] = dataclasses.replace(WORKLOADS["chat"], **sizes)
    workloads = [*args.workloads, *(f"chat-{count}" for count in args.clients)] * args.repeats
    later = [] if args.one_start else [each for each in workloads if each == "batch"]
    for name in args.servers:
        own = args.vllm_flags if name == "vllm" else ""
        arguments = [args.model, *shlex.split(f"{args.flags} {own}")]
        with tempfile.TemporaryDirectory() as empty:
            os.environ |= {variable: f"{args.caches or empty}/{variable}" for variable in CACHES}
            run(
                name,
                "first",
                arguments,
                [each for each in workloads if each not in later],
                args.models,
            )
            if later:
                run(name, "restart", arguments + BATCH_FLAGS[name], later, args.models)


if __name__ == "__main__":
    main()
