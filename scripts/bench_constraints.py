"""Measures how much constrained requests slow the other requests in their batch.

Each round times the same free streams twice: beside neighbours that are free too, and beside as
many that are held to a JSON schema. All write the same number of tokens, so only the masks differ.

    python scripts/bench_constraints.py http://127.0.0.1:8000
"""

import argparse
import asyncio
import statistics
import time
from typing import Any

import aiohttp

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["admin", "editor", "reader"]},
        "hobbies": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["name", "age", "role", "hobbies"],
    "additionalProperties": False,
}
ENDLESS_LIST = {"structured_outputs": {"json": {"type": "array", "items": PERSON, "minItems": 999}}}


async def seconds_per_token(session: aiohttp.ClientSession, body: dict[str, Any]) -> float:
    async with session.post("/v1/completions", json=body) as response:
        response.raise_for_status()
        head = await response.content.readuntil(b"data:")
        first = time.perf_counter()
        events = head + await response.content.read()
    if b'"finish_reason":"length"' not in events:
        raise SystemExit(f"A stream ended early: {events[-300:]!r}")
    return (time.perf_counter() - first) / (body["max_tokens"] - 1)


async def time_free_streams(
    session: aiohttp.ClientSession, settings: argparse.Namespace, neighbour: dict[str, Any]
) -> float:
    shared = {
        "prompt": "A list of people, in JSON:",
        "max_tokens": settings.tokens,
        "ignore_eos": True,
        "stream": True,
    }
    kinds = [{}] * settings.free + [neighbour] * settings.neighbours
    bodies = [shared | kind | {"seed": seed} for seed, kind in enumerate(kinds)]
    times = await asyncio.gather(*(seconds_per_token(session, body) for body in bodies))
    return statistics.median(times[: settings.free])


async def main(settings: argparse.Namespace) -> None:
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(settings.url, connector=connector) as session:
        await time_free_streams(session, settings, ENDLESS_LIST)  # to warm up
        ratios = []
        for number in range(settings.rounds):
            order = [("free", {}), ("constrained", ENDLESS_LIST)][:: (-1) ** number]
            took = {name: await time_free_streams(session, settings, kind) for name, kind in order}
            ratios.append(took["constrained"] / took["free"] - 1)
            print(*(f"beside {name}: {1000 * took[name]:.2f} ms a token." for name in sorted(took)))
    median = statistics.median(ratios)
    print(f"Slowdown: median {median:+.1%}, from {min(ratios):+.1%} to {max(ratios):+.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("url")
    for name, default in {"free": 8, "neighbours": 8, "tokens": 64, "rounds": 7}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    asyncio.run(main(parser.parse_args()))
