#!/usr/bin/env python3
"""Start Tailrace and vLLM in turn on one checkpoint, and run the same workloads against each."""

import argparse
import asyncio
import dataclasses
import json
import shlex
import sys

from serving import TAILRACE, running

from tailrace.bench.client import measure
from tailrace.bench.workloads import GPU_WORKLOADS, WORKLOADS

COMMANDS = {
    "tailrace": TAILRACE,
    "vllm": [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--servers", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=GPU_WORKLOADS)
    parser.add_argument("--flags", default="", help="more flags for the servers")
    args = parser.parse_args()
    for name in args.servers:
        with running([*COMMANDS[name], args.model, *shlex.split(args.flags)]) as server:
            print(json.dumps({"server": name, "ready_s": round(server.ready_seconds, 1)}))
            for result in asyncio.run(measure(server.url, args.workloads, None, None)):
                print(json.dumps({"server": name} | dataclasses.asdict(result)), flush=True)


if __name__ == "__main__":
    main()
