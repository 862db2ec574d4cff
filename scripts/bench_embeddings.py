"""Embed texts of mixed lengths over HTTP, and with sentence-transformers in this process.

    python scripts/bench_embeddings.py sentence-transformers/all-MiniLM-L6-v2
    python scripts/bench_embeddings.py google-bert/bert-base-uncased --device cuda --vllm vllm

Both tokenize within the time. sentence-transformers gets all texts at once, so that it can sort
them by length, and runs with each of the batch sizes. CPU time includes the client's.
"""

import argparse
import asyncio
import base64
import random
import shlex
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from sentence_transformers import SentenceTransformer
from serving import TAILRACE, Server, open_session, running

TEXTS_PER_REQUEST, CLIENTS = 64, 8


def mixed_texts(model: SentenceTransformer, count: int) -> list[str]:
    """From a query's few words to the whole context, with every order of magnitude as likely."""
    draw, room = random.Random(0), model.max_seq_length - 8
    pages = sorted(Path(__file__).parents[1].glob("docs/*.md"))
    words = [word for page in pages for word in page.read_text().split() if word.isalpha()]
    texts = []
    for _ in range(count):
        tokens, start = round(4 * (room / 4) ** draw.random()), draw.randrange(len(words) - room)
        text = " ".join(words[start : start + tokens])
        spans = model.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        texts.append(text[: spans["offset_mapping"][tokens - 1][1]])
    return texts


async def embed(server: Server, model: str, texts: list[str]) -> np.ndarray:
    turns = asyncio.Semaphore(CLIENTS)

    async def request(start: int) -> list[np.ndarray]:
        batch = texts[start : start + TEXTS_PER_REQUEST]
        body = {"model": model, "input": batch, "encoding_format": "base64"}
        async with turns, session.post("/v1/embeddings", json=body, raise_for_status=True) as reply:
            data = (await reply.json())["data"]
        return [np.frombuffer(base64.b64decode(each["embedding"]), np.float32) for each in data]

    async with open_session(server) as session:
        batches = await asyncio.gather(*map(request, range(0, len(texts), TEXTS_PER_REQUEST)))
    return np.stack([vector for batch in batches for vector in batch])


def cpu_seconds() -> float:
    own = psutil.Process()
    return sum(sum(each.cpu_times()[:2]) for each in (own, *own.children(recursive=True)))


def measure(name: str, run: Callable[[list[str]], np.ndarray], texts: list[str]) -> np.ndarray:
    run([text.swapcase()[::-1][:200] for text in texts[:64]])  # to warm up, with other prefixes
    began, cpu_before = time.monotonic(), cpu_seconds()
    vectors = run(texts)
    seconds, cpu = time.monotonic() - began, cpu_seconds() - cpu_before
    print(f"{name}: {len(texts) / seconds:.1f} texts/s, {seconds:.2f} s, {cpu:.2f} s of CPU")
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--texts", type=int, default=2000)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--vllm", help="the command that runs vLLM, to measure that too")
    arguments = parser.parse_args()

    half = {"dtype": "float16"} if arguments.device == "cuda" else {}
    reference = SentenceTransformer(arguments.model, device=arguments.device, model_kwargs=half)
    texts = mixed_texts(reference, arguments.texts)
    lengths = [len(ids) for ids in reference.tokenizer(texts)["input_ids"]]
    print(f"{len(texts)} texts of {min(lengths)} to {max(lengths)} tokens, {sum(lengths)} in all")
    for size in arguments.batch_sizes:
        name = f"sentence-transformers, batches of {size}"
        wanted = measure(name, partial(reference.encode, batch_size=size), texts)

    commands = {"Tailrace": [*TAILRACE, arguments.model, "--device", arguments.device]}
    if arguments.vllm:
        commands["vLLM"] = [*shlex.split(arguments.vllm), "serve", arguments.model]
    for name, command in commands.items():
        with running([*command, "--served-model-name", "bench"]) as server:
            got = measure(name, lambda some: asyncio.run(embed(server, "bench", some)), texts)
        print(f"  largest difference from sentence-transformers: {np.abs(got - wanted).max():.1e}")


if __name__ == "__main__":
    main()
