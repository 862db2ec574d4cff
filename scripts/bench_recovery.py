#!/usr/bin/env python3
"""Run a workload twice, kill the worker during the second run, and compare the tokens."""

import argparse
import asyncio
import json
import shlex
import sys
import time
from typing import Any

from serving import TAILRACE, Server, open_session, running, stream_tokens

from tailrace.bench.workloads import WORKLOADS


async def run(
    server: Server, bodies: list[dict[str, Any]], clients: int, kill_after: int | None
) -> tuple[list[list[int]], float]:
    """Returns each request's tokens, and the longest that any stream waited between two."""
    outputs: list[list[int]] = [[] for _ in bodies]
    queue, seen, pause = iter(zip(bodies, outputs, strict=True)), 0, 0.0

    async def client() -> None:
        nonlocal seen, pause
        for body, output in queue:
            last = None
            async for token in stream_tokens(session, body | {"cache_salt": str(kill_after)}):
                now, seen = time.monotonic(), seen + 1
                pause, last = max(pause, now - (last or now)), now
                output.append(token)
                if seen == kill_after:
                    server.workers[0].kill()

    async with open_session(server) as session:
        await asyncio.gather(*(client() for _ in range(clients)))
    return outputs, pause


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--workload", choices=WORKLOADS, default="chat")
    parser.add_argument("--flags", default="", help="more flags for the server")
    args = parser.parse_args()
    workload = WORKLOADS[args.workload]
    shared = {"temperature": workload.temperature, "top_p": workload.top_p, "ignore_eos": True}
    bodies = [
        shared | {"prompt": job.prompt, "max_tokens": job.max_tokens, "seed": seed}
        for seed, job in enumerate(workload.jobs())
    ]
    with running([*TAILRACE, args.model, *shlex.split(args.flags)]) as server:
        wanted, _ = asyncio.run(run(server, bodies, workload.clients, None))
        tokens = sum(map(len, wanted))
        got, pause = asyncio.run(run(server, bodies, workload.clients, tokens // 2))
    changed = sum(a != b for a, b in zip(got, wanted, strict=True))
    figures = {"streams": len(got), "tokens": tokens, "changed_streams": changed}
    print(
        json.dumps(
            figures | {"pause_s": round(pause, 1), "ready_s": round(server.ready_seconds, 1)}
        )
    )
    sys.exit(changed > 0)


if __name__ == "__main__":
    main()
