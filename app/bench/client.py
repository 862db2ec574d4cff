"""Sends a workload to a server. It does little for each token, so as not to be the bottleneck."""

import asyncio
import contextlib
import itertools
import json
import re
import time
from collections.abc import Callable
from dataclasses import dataclass

import aiohttp

from ..errors import TailraceError, excerpt
from ..progress import ProgressDisplay
from .report import Result, Timing, summarize
from .workloads import WORKLOADS, Job, Workload

_RECONNECTIONS = max(w.clients for w in WORKLOADS.values())  # each uses up one dead connection
_DROPPED = (
    aiohttp.ClientOSError,
    aiohttp.ClientConnectionResetError,
    aiohttp.ServerDisconnectedError,
)


class BenchError(TailraceError):
    """The server could not complete a workload."""

    def __init__(self, message: str) -> None:
        super().__init__(re.sub(r"://[^/\s]*@", "://", message))  # a URL may hold a password


async def measure(
    url: str, names: list[str], models: list[str] | None, api_key: str | None
) -> list[Result]:
    """Requests take turns among the `models`."""
    base = url.rstrip("/").removesuffix("/completions").removesuffix("/v1")
    base = base if "://" in base else f"http://{base}"
    try:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=600),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        ) as session:
            client = _Client(session, base, models or [await _first_model(session, base)])
            with ProgressDisplay() as display:
                return [await client.measure(name, display) for name in names]
    except (aiohttp.ClientError, TimeoutError) as error:
        raise BenchError(f"No answer from {base} ({error}); is the server running there?") from None


async def _first_model(session: aiohttp.ClientSession, base: str) -> str:
    async with session.get(f"{base}/v1/models") as response:
        await _check(response)
        try:
            return str(json.loads(await response.read())["data"][0]["id"])
        except (ValueError, LookupError, TypeError):
            raise BenchError(f"{base}/v1/models lists no model; name one with --model.") from None


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        answer = excerpt(await response.text(errors="replace"), 300)
        raise BenchError(f"{response.url} answered {response.status}: {answer}")


@dataclass(frozen=True)
class _Client:
    session: aiohttp.ClientSession
    base: str
    models: list[str]

    async def measure(self, name: str, display: ProgressDisplay) -> Result:
        workload = WORKLOADS[name]
        bodies = self._bodies(workload, workload.jobs())
        await self._run(workload, self._bodies(workload, workload.warm_up_jobs()), lambda _: None)
        display.show(name, 0, len(bodies))
        began = time.perf_counter()
        timings = await self._run(
            workload, bodies, lambda done: display.show(name, done, len(bodies))
        )
        return summarize(name, timings, time.perf_counter() - began)

    def _bodies(self, workload: Workload, jobs: list[Job]) -> list[bytes]:
        shared = {
            "temperature": workload.temperature,
            "top_p": workload.top_p,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        bodies = (
            shared | {"model": model, "prompt": job.prompt, "max_tokens": job.max_tokens}
            for job, model in zip(jobs, itertools.cycle(self.models))
        )
        return [json.dumps(body).encode() for body in bodies]

    async def _run(
        self, workload: Workload, bodies: list[bytes], on_done: Callable[[int], None]
    ) -> list[Timing]:
        queue, timings = iter(bodies), list[Timing]()

        async def work() -> None:
            for body in queue:
                timings.append(await self._request(body))
                on_done(len(timings))

        try:
            async with asyncio.TaskGroup() as clients:
                for _ in range(workload.clients):
                    clients.create_task(work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return timings

    async def _request(self, body: bytes) -> Timing:
        began, first, chunks = time.perf_counter(), 0.0, []
        async with await self._post(body) as response:
            await _check(response)
            async for chunk in response.content.iter_any():
                if not first and b"data:" in chunk:
                    first = time.perf_counter()
                chunks.append(chunk)
        return Timing(first - began, time.perf_counter() - began, _count_tokens(b"".join(chunks)))

    async def _post(self, body: bytes) -> aiohttp.ClientResponse:
        """Some servers drop a connection after a stream, just as it is being used again."""
        url, headers = f"{self.base}/v1/completions", {"Content-Type": "application/json"}
        for _ in range(_RECONNECTIONS):
            with contextlib.suppress(*_DROPPED):
                return await self.session.post(url, data=body, headers=headers)
        return await self.session.post(url, data=body, headers=headers)


def _count_tokens(stream: bytes) -> int:
    """From the usage chunk, since a server may put several tokens in one event."""
    for line in reversed(stream.splitlines()):
        if line.startswith(b"data:") and b"{" in line:
            last = json.loads(line.removeprefix(b"data:"))
            if last.get("usage") and not last.get("error"):
                return int(last["usage"]["completion_tokens"])
            raise BenchError(f"A stream ended without its usage: {excerpt(last, 300)}")
    raise BenchError("The server's answer was no event stream.")
