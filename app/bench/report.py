"""Turns request timings into the figures that `tailrace bench` prints."""

from dataclasses import dataclass

import numpy as np
from rich import box
from rich.table import Table


@dataclass(frozen=True)
class Timing:
    first_token: float  # seconds after the request was sent
    end: float
    tokens: int


@dataclass(frozen=True)
class Result:
    workload: str
    requests: int
    output_tokens: int
    seconds: float
    output_tokens_per_s: float
    ttft_median_ms: float
    ttft_p99_ms: float
    tpot_median_ms: float
    tpot_p99_ms: float


def summarize(workload: str, timings: list[Timing], seconds: float) -> Result:
    tokens = sum(timing.tokens for timing in timings)
    ttft = [timing.first_token for timing in timings]
    tpot = [(timing.end - timing.first_token) / max(timing.tokens - 1, 1) for timing in timings]
    milliseconds = (1000 * np.percentile([ttft, tpot], [50, 99], axis=1)).T.ravel().round(3)
    rate = round(tokens / seconds, 2)
    return Result(workload, len(timings), tokens, round(seconds, 3), rate, *milliseconds.tolist())


def table(results: list[Result]) -> Table:
    shown = Table("Workload", box=box.SIMPLE_HEAD, caption="TPOT is time per output token.")
    for title in ("Output\ntokens/s", "TTFT ms\nmedian", "\np99", "TPOT ms\nmedian", "\np99"):
        shown.add_column(title, justify="right")
    for r in results:
        first_token = f"{r.ttft_median_ms:,.1f}", f"{r.ttft_p99_ms:,.1f}"
        per_token = f"{r.tpot_median_ms:,.2f}", f"{r.tpot_p99_ms:,.2f}"
        shown.add_row(r.workload, f"{r.output_tokens_per_s:,.1f}", *first_token, *per_token)
    return shown
