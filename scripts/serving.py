"""What the scripts that start a server have in common."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any

import aiohttp
import psutil

TAILRACE = [sys.executable, "-m", "tailrace", "serve"]

# The servers have sessions of their own, so a script that is told to stop must unwind to end them.
signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process
    ready_seconds: float

    @property
    def workers(self) -> list[psutil.Process]:
        return list(filter(_is_worker, self.process.children(recursive=True)))


def _is_worker(process: psutil.Process) -> bool:
    try:
        return process.name() == "tailrace-worker" and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


@contextlib.contextmanager
def running(command: list[str]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, began = f"http://127.0.0.1:{port}", time.monotonic()
    process = subprocess.Popen(
        [*command, "--host", "127.0.0.1", "--port", str(port)],
        env=os.environ | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"},
        stdout=sys.stderr,
        start_new_session=True,
    )
    try:
        while not is_healthy(url):
            if process.poll() is not None:
                sys.exit(f"{shlex.join(command)} exited with status {process.returncode}.")
            time.sleep(0.1)
        yield Server(url, psutil.Process(process.pid), time.monotonic() - began)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        if shutil.which("nvidia-smi"):
            time.sleep(2)  # for the driver to take back its memory


def is_healthy(url: str) -> bool:
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True
    return False


def open_session(server: Server) -> aiohttp.ClientSession:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(sock_read=120)
    return aiohttp.ClientSession(server.url, connector=connector, timeout=timeout)


async def stream_tokens(session: aiohttp.ClientSession, body: dict[str, Any]) -> AsyncIterator[int]:
    """Raises unless the stream is accepted, holds no error and ends properly."""
    body = body | {"stream": True, "return_token_ids": True}
    async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
        async for line in response.content:
            if line.startswith(b"data: [DONE]"):
                return
            if line.startswith(b"data: "):
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise RuntimeError(event["error"])
                for token in event["choices"][0]["token_ids"]:
                    yield token
    raise RuntimeError("A stream ended without [DONE].")
