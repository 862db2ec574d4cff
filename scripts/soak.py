#!/usr/bin/env python3
"""Mix load, disconnects, bad input and worker kills, and check that nothing breaks or leaks.

It uses all that the model can serve: each API, images, and any adapters in --flags.
"""

import argparse
import asyncio
import contextlib
import json
import random
import shlex
import sys
import time
from collections import Counter

import aiohttp
from prometheus_client.parser import text_string_to_metric_families
from serving import TAILRACE, Server, is_healthy, open_session, running
from soak_cases import BAD_REQUESTS, Case, make_cases

CLIENTS, CASES = 24, 60
MAX_SANDBOXES = 4  # the processes in which the server checks grammars
SETTLING_SECONDS = 60  # for the last disconnects to be noticed
ALLOWED_GROWTH_MIB = 16  # of the front process, over the second half of the run


class Soak:
    def __init__(self, server: Server, seed: int, seconds: float) -> None:
        self.server, self.seed, self.seconds = server, seed, seconds
        self.counts = Counter(kills=0, completed=0, disconnected=0, refused=0, wrong=0)
        self.cases: list[Case] = []

    async def run(self) -> dict[str, float]:
        front, rng = self.server.process, random.Random(self.seed)
        await asyncio.sleep(0.5)  # for the health check's connection to close
        descriptors = self.descriptors()
        async with open_session(self.server) as session:
            self.cases = await make_cases(session, rng, CASES)
            self.end = time.monotonic() + self.seconds
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.kill_workers(rng))
                for index in range(CLIENTS):
                    tasks.create_task(self.client(session, random.Random(f"{self.seed} {index}")))
                await asyncio.sleep(self.seconds / 2)
                halfway = front.memory_info().rss
        deadline = time.monotonic() + SETTLING_SECONDS
        while has_leaks(end := await self.ending(descriptors)):
            if time.monotonic() > deadline:
                break
            await asyncio.sleep(0.1)
        rss = front.memory_info().rss
        sizes = {"front_mib": rss, "growth_mib": rss - halfway}
        return dict(self.counts) | end | {name: round(n / 2**20, 1) for name, n in sizes.items()}

    async def ending(self, first_descriptors: int) -> dict[str, float]:
        descriptors, metrics = self.descriptors(), await self.metrics()
        return {
            "restarts": metrics["worker_restarts"],
            "preemptions": metrics["num_preemptions"],
            "leaked_cache_share": metrics["kv_cache_usage_perc"],
            "leaked_sequences": metrics["num_requests_running"] + metrics["num_requests_waiting"],
            "leaked_requests": metrics["num_requests_open"],
            "leaked_descriptors": descriptors - first_descriptors,
        }

    async def metrics(self) -> dict[str, float]:
        async with open_session(self.server) as session, session.get("/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return {f.name.removeprefix("tailrace:"): f.samples[0].value for f in families}

    def descriptors(self) -> int:
        front = self.server.process
        # Each is kept, with two pipes.
        sandboxes = sum("tailrace.text.sandbox" in child.cmdline() for child in front.children())
        return int(front.num_fds()) - 2 * min(sandboxes, MAX_SANDBOXES)

    async def client(self, session: aiohttp.ClientSession, rng: random.Random) -> None:
        while time.monotonic() < self.end:
            if rng.random() < 0.15:
                path, body = rng.choice(BAD_REQUESTS)
                async with session.post(path, data=body) as response:
                    self.counts["refused" if response.status == 400 else "wrong"] += 1
                continue
            case, got, leaves = rng.choice(self.cases), [], rng.random() < 0.25
            # Some leave in mid-stream, and some while they wait or their images are decoded.
            most = rng.randint(1, len(case.wanted)) if leaves else None
            patience = rng.uniform(0, 0.1) if leaves and rng.random() < 0.5 else None
            with contextlib.suppress(TimeoutError) if leaves else contextlib.nullcontext():
                parts = case.answer(session)
                async with asyncio.timeout(patience), contextlib.aclosing(parts):
                    async for part in parts:
                        got.append(part)
                        if len(got) == most:
                            break
            if got != case.wanted[: len(got) if leaves else None]:
                print(f"A wrong answer to {case.body}: {got}", file=sys.stderr)
                self.counts["wrong"] += 1
            else:
                self.counts.update(["disconnected"] if leaves else ["completed", *case.kinds])

    async def kill_workers(self, rng: random.Random) -> None:
        while time.monotonic() + (delay := rng.uniform(2, min(30, self.seconds / 4))) < self.end:
            await asyncio.sleep(delay)
            rng.choice(self.server.workers).kill()
            self.counts["kills"] += 1
            while not await self.has_recovered():  # noqa: ASYNC110
                await asyncio.sleep(0.2)

    async def has_recovered(self) -> bool:
        """A server is healthy, too, before it has noticed the loss."""
        noticed = (await self.metrics())["worker_restarts"] >= self.counts["kills"]
        return noticed and await asyncio.to_thread(is_healthy, self.server.url)


def has_leaks(report: dict[str, float]) -> bool:
    return any(value > 0 for name, value in report.items() if name.startswith("leaked"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--flags", default="", help="more flags for the server")
    args = parser.parse_args()
    small_cache = "--kv-cache-tokens", "1024"  # so that there is preemption too
    with running([*TAILRACE, args.model, *small_cache, *shlex.split(args.flags)]) as server:
        report = asyncio.run(Soak(server, args.seed, args.seconds).run())
    print(json.dumps(report))
    grew = report["growth_mib"] > ALLOWED_GROWTH_MIB
    sys.exit(bool(report["wrong"] or has_leaks(report) or grew or not report["completed"]))


if __name__ == "__main__":
    main()
