"""Cuts a step's attention into jobs for the kernel, on the host.

A query row is one head of one token, within one KV head's group. A job is a tile of consecutive
rows and a range of keys. Keys are cut into segments at fixed positions, each summed from scratch
and merged in order, so any of these ways to compute a token gives the same bits:

- A prefill tile walks through all of its segments.
- A decoding token has a job for each segment, which run side by side and are merged afterwards.
- Neighbouring tokens that share a whole segment share its job, and so read its keys once.
- Segments that a window has left are skipped, since their sums would be empty.

Most decoding jobs have a few rows and one segment. Where there are many such narrow jobs, they go
in a list of their own, for programs with a quarter of the rows.
"""

from bisect import bisect_right

import numpy as np

from ...base import Ints, Limits, Spans
from ...tiles import cut_into_tiles, unroll

PAGE = 64
SEGMENT = 512
TILE = 64
NARROW_TILE = 16
MAX_PARTS = 4096  # segments that can await their merge; any further tokens walk instead
MAX_SPLIT_CHUNK = 8

# A plan is [count, start of the wide jobs, and the narrow | part offsets | block tables | jobs].
# Token t's segments are parts offsets[t] to offsets[t + 1]. A job is a row of JOB_FIELDS integers.
HEADER = 4
JOB_FIELDS = 6  # first row, rows, block table, low key, high key, 0 or its part from 1 on


def plan_capacity(limits: Limits, group: int, tile: int) -> int:
    jobs = limits.tokens * group // tile + limits.sequences + MAX_PARTS * (group // tile + 1)
    tables = limits.sequences * -(-limits.context // PAGE)
    return HEADER + limits.sequences + 1 + tables + jobs * JOB_FIELDS


def plan_jobs(
    spans: Spans, group: int, tile: int, causal: bool, split_tokens: int, narrow_from: int | None
) -> Ints:
    """Only the first `split_tokens` tokens may be split; decoding tokens come first.

    Narrow jobs get their own list if there are `narrow_from` or more.
    """
    counts = spans.cu_seqlens[1:] - spans.cu_seqlens[:-1]
    seen = spans.causal_limits + 1 if causal else spans.key_counts.repeat(counts)
    if len(counts) == 1 and len(seen) <= min(MAX_SPLIT_CHUNK, split_tokens):
        offsets, runs = _lone_runs(seen.tolist(), spans.window, split_tokens)
    else:
        offsets, runs = _runs(spans, counts, seen, split_tokens)
    jobs, tables_at = runs * np.array([group, group, 1, 1, 1, 1], np.int32), HEADER + len(offsets)
    if jobs[:, 1].max() > tile:
        run, first, rows = cut_into_tiles(jobs[:, 0], jobs[:, 1], tile)
        jobs = jobs[run]
        jobs[:, 0], jobs[:, 1] = first, rows
        jobs[:, 4] = np.where(jobs[:, 5], jobs[:, 4], seen[(first + rows - 1) // group])
    jobs[:, 2] = tables_at + jobs[:, 2] * spans.block_tables.shape[1]

    keys, narrow = jobs[:, 4] - jobs[:, 3], 0
    if narrow_from is not None:
        is_narrow = (jobs[:, 1] <= NARROW_TILE) & (keys <= SEGMENT)
        if (found := int(is_narrow.sum())) >= narrow_from:
            keys, narrow = keys - is_narrow * SEGMENT, found  # which sorts them last
    jobs_at, wide = tables_at + spans.block_tables.size, len(jobs) - narrow
    header = [wide, jobs_at, narrow, jobs_at + wide * JOB_FIELDS]
    longest_first = jobs[(-keys).argsort(kind="stable")]
    pieces = header, offsets, spans.block_tables.ravel(), longest_first.ravel()
    return np.concatenate(pieces, dtype=np.int32)


def _lone_runs(seen: list[int], window: int, split_tokens: int) -> tuple[Ints, Ints]:
    """As `_runs`, for one sequence that decodes, in a tenth of the time.

    The device waits for these plans between a verdict on drafts and the next step.
    """
    skipped = max(seen[-1] - len(seen) - window + 1, 0) // SEGMENT if window else 0
    lows, offsets = (
        range(skipped * SEGMENT, seen[-1], SEGMENT),
        np.zeros(split_tokens + 1, np.int32),
    )
    if not 1 < len(lows) <= MAX_PARTS // len(seen):
        return offsets, np.array([(0, len(seen), 0, lows[0], seen[-1], 0)], np.int32)
    offsets[1 : len(seen) + 1] = [-(-keys // SEGMENT) - skipped for keys in seen]
    runs = [
        (first, len(seen) - first, 0, low, min(low + SEGMENT, seen[-1]), part)
        for part, low in enumerate(lows, 1)
        for first in [bisect_right(seen, low)]
    ]
    return offsets.cumsum(dtype=np.int32), np.array(runs, np.int32)


def _runs(spans: Spans, counts: Ints, seen: Ints, split_tokens: int) -> tuple[Ints, Ints]:
    """The part offsets, and runs of tokens: first token, tokens, sequence, low, high, split."""
    starts, offsets = spans.cu_seqlens[:-1], np.zeros(split_tokens + 1, np.int32)
    whole = np.zeros((len(counts), JOB_FIELDS), np.int32)
    whole[:, 0], whole[:, 1], whole[:, 2] = starts, counts, np.arange(len(counts))
    whole[:, 4] = spans.key_counts
    if spans.key_counts.max() <= SEGMENT:
        return offsets, whole
    segments, window = -(-spans.key_counts // SEGMENT), spans.window
    skipped = np.zeros_like(segments)
    if window:
        skipped = np.maximum(spans.key_counts - counts - window + 1, 0) // SEGMENT
        whole[:, 3], segments = skipped * SEGMENT, segments - skipped
    split = (segments > 1) & (counts <= MAX_SPLIT_CHUNK) & (starts + counts <= split_tokens)
    split &= (segments * counts * split).cumsum() <= MAX_PARTS
    if not split.any():
        return offsets, whole
    owners = unroll(counts)[0][:split_tokens]
    firsts = skipped[owners]
    parts = (-(-seen[: len(owners)] // SEGMENT) - firsts) * split[owners]
    offsets[1 : len(parts) + 1] = parts
    pieces = _segment_runs(firsts, parts, owners, seen, spans)
    return offsets.cumsum(dtype=np.int32), np.concatenate([whole[~split], pieces])


def _segment_runs(firsts: Ints, parts: Ints, owners: Ints, seen: Ints, spans: Spans) -> Ints:
    part, token = np.nonzero(np.arange(parts.max())[:, None] < parts)
    segment = firsts[token] + part
    seq, low = owners[token], segment * SEGMENT
    high = np.minimum(seen[token], low + SEGMENT)
    # A full block stands for every token before it too, so it names a whole segment's keys.
    is_whole = high == low + SEGMENT
    if spans.window:  # a job reads through its first token's table, which must have them all
        is_whole &= low >= seen[token] - spans.window
    keys = np.where(is_whole, spans.block_tables[seq, (high - 1) // PAGE], -1 - seq)
    begins = np.ones(len(token), bool)
    begins[1:] = (keys[1:] != keys[:-1]) | (np.diff(token) != 1) | (np.diff(part) != 0)
    if spans.window:
        begins[1:] |= np.diff(segment) != 0
    first = np.flatnonzero(begins)
    lengths = np.diff(first, append=len(token))
    columns = token[first], lengths, seq[first], low[first], high[first + lengths - 1]
    return np.stack([*columns, part[first] + 1], axis=1, dtype=np.int32)
