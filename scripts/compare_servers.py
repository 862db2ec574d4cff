#!/usr/bin/env python3
"""Start Tailrace and vLLM in turn on one checkpoint, and run the same workloads against each."""

import argparse
import asyncio
import contextlib
import dataclasses
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator

from tailrace.bench.client import measure
from tailrace.bench.workloads import GPU_WORKLOADS, WORKLOADS

COMMANDS = {
    "tailrace": [sys.executable, "-m", "tailrace", "serve"],
    "vllm": [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model"],
}


@contextlib.contextmanager
def running(command: list[str]) -> Iterator[tuple[str, float]]:
    """Yield the server's URL and the seconds that it took to be ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, began = f"http://127.0.0.1:{port}", time.monotonic()
    process = subprocess.Popen(
        [*command, "--host", "127.0.0.1", "--port", str(port)],
        env=os.environ | {"VLLM_NO_USAGE_STATS": "1"},
        stdout=sys.stderr,
        start_new_session=True,
    )
    try:
        while not is_healthy(url):
            if process.poll() is not None:
                sys.exit(f"{shlex.join(command)} exited with status {process.returncode}.")
            time.sleep(0.1)
        yield url, time.monotonic() - began
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        time.sleep(2)  # for the driver to take back its memory


def is_healthy(url: str) -> bool:
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--servers", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=GPU_WORKLOADS)
    parser.add_argument("--flags", default="", help="more flags for the servers")
    args = parser.parse_args()
    for server in args.servers:
        with running([*COMMANDS[server], args.model, *shlex.split(args.flags)]) as (url, seconds):
            print(json.dumps({"server": server, "ready_s": round(seconds, 1)}), flush=True)
            for result in asyncio.run(measure(url, args.workloads, None, None)):
                print(json.dumps({"server": server} | dataclasses.asdict(result)), flush=True)


if __name__ == "__main__":
    main()
