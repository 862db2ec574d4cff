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
TOKEN_BOUNDS = tuple(float(digit * 10**power) for power in range(6) for digit in (1, 2, 5))


class Histogram:
    def __init__(self, bounds: tuple[float, ...] = LATENCY_BOUNDS) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # the last is for all that is larger
        self.total = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.total += value * times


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
    queue_time: Histogram = field(default_factory=Histogram)
    first_token: Histogram = field(default_factory=Histogram)
    between_tokens: Histogram = field(default_factory=Histogram)
    end_to_end: Histogram = field(default_factory=Histogram)
    prefill_time: Histogram = field(default_factory=Histogram)
    decode_time: Histogram = field(default_factory=Histogram)
    time_per_token: Histogram = field(default_factory=Histogram)
    prompt_length: Histogram = field(default_factory=lambda: Histogram(TOKEN_BOUNDS))
    output_length: Histogram = field(default_factory=lambda: Histogram(TOKEN_BOUNDS))
    # The API counts these two, since the engine knows only sequences.
    open_requests: int = 0
    longest_output: Histogram = field(default_factory=lambda: Histogram(TOKEN_BOUNDS))
