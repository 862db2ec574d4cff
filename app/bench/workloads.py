"""The standard workloads: closed loops of streamed requests with random token ids as prompts."""

import random
from dataclasses import dataclass

# Inside every common vocabulary, and clear of the special tokens at either end.
_TOKEN_IDS = range(1000, 30000)


@dataclass(frozen=True)
class Job:
    prompt: list[int]
    max_tokens: int


@dataclass(frozen=True)
class Workload:
    clients: int
    requests: int
    prompt: tuple[int, int]  # the shortest and the longest
    output: tuple[int, int]
    shared_prefix: int = 0
    temperature: float = 0.0
    top_p: float = 1.0

    def jobs(self) -> list[Job]:
        """The same lengths every time, so runs compare; new tokens, so no cache can answer."""
        lengths, tokens = random.Random(0), random.Random()
        prefix = tokens.choices(_TOKEN_IDS, k=self.shared_prefix)
        return [
            Job(
                prefix + tokens.choices(_TOKEN_IDS, k=lengths.randint(*self.prompt)),
                lengths.randint(*self.output),
            )
            for _ in range(self.requests)
        ]

    def warm_up_jobs(self) -> list[Job]:
        """A short request from every client, to open the connections and reach every code path."""
        return [Job(random.choices(_TOKEN_IDS, k=32), 8) for _ in range(self.clients)]


WORKLOADS = {
    "single": Workload(1, 3, (128, 128), (256, 256)),
    "chat": Workload(64, 192, (512, 1536), (128, 384), temperature=0.8, top_p=0.95),
    "batch": Workload(256, 1024, (128, 128), (128, 128)),
    "long": Workload(16, 32, (8192, 8192), (128, 128)),
    "prefix": Workload(64, 256, (128, 128), (128, 128), shared_prefix=4096),
    "context": Workload(4, 8, (32768, 32768), (256, 256)),
    "cpu-single": Workload(1, 2, (64, 64), (96, 96)),
    "cpu-batch": Workload(16, 32, (64, 64), (48, 48)),
}
GPU_WORKLOADS = ["single", "chat", "batch", "long", "prefix"]  # `context` needs a longer model
