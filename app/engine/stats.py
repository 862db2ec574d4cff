"""What the engine counts. Plain numbers, because they are updated for every token."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

# fmt: off
LATENCY_BOUNDS = (
    0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75,
    1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0, 160.0, 640.0,
)
# fmt: on


class Latencies:
    """A histogram of seconds over LATENCY_BOUNDS, with a last bucket for the rest."""

    def __init__(self) -> None:
        self.counts = [0] * (len(LATENCY_BOUNDS) + 1)
        self.total = 0.0

    def observe(self, seconds: float, times: int = 1) -> None:
        self.counts[bisect_left(LATENCY_BOUNDS, seconds)] += times
        self.total += seconds * times


@dataclass
class Stats:
    prompt_tokens: int = 0
    generation_tokens: int = 0
    restarts: int = 0
    prefix_queries: int = 0
    prefix_hits: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    finished: Counter[str] = field(default_factory=lambda: Counter(stop=0, length=0))
    queue_time: Latencies = field(default_factory=Latencies)
    first_token: Latencies = field(default_factory=Latencies)
    between_tokens: Latencies = field(default_factory=Latencies)
    end_to_end: Latencies = field(default_factory=Latencies)
