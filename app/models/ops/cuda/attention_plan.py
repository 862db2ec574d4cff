"""Cuts a step's attention into jobs for the kernel, on the host.

A query row is one head of one token, within one KV head's group. A job is a tile of consecutive
rows and a range of keys. Keys are cut into segments at fixed positions, each summed from scratch
and merged in order, so any of these ways to compute a token gives the same bits:

- A prefill tile walks through all of its segments.
- A decoding token has a job for each segment, which run side by side and are merged afterwards.
- Neighbouring tokens that share a whole segment share its job, and so read its keys once.
"""

import numpy as np

from ..base import Ints, Limits, Spans
from ..tiles import cut_into_tiles, unroll

PAGE = 64
SEGMENT = 512
TILE = 64
MAX_PARTS = 4096  # segments that can await their merge; any further tokens walk instead
MAX_SPLIT_CHUNK = 8

# A plan is [job count, where the jobs start | part offsets | block tables | jobs]. Token t's
# segments are parts offsets[t] to offsets[t + 1]. A job is a row of JOB_FIELDS integers.
HEADER = 2
JOB_FIELDS = 7  # first row, rows, block table, low key, high key, keys that all rows see, split


def plan_capacity(limits: Limits, group: int) -> int:
    jobs = limits.tokens * group // TILE + limits.sequences + MAX_PARTS * (group // TILE + 1)
    tables = limits.sequences * -(-limits.context // PAGE)
    return HEADER + limits.sequences + 1 + tables + jobs * JOB_FIELDS


def plan_jobs(spans: Spans, group: int, causal: bool, split_tokens: int) -> Ints:
    """Only the first `split_tokens` tokens may be split; decoding tokens come first."""
    starts, counts = spans.cu_seqlens[:-1], np.diff(spans.cu_seqlens)
    seen = spans.positions + 1 if causal else spans.key_counts.repeat(counts)
    segments = -(-spans.key_counts // SEGMENT)
    split = (segments > 1) & (counts <= MAX_SPLIT_CHUNK) & (starts + counts <= split_tokens)
    split &= (segments * counts * split).cumsum() <= MAX_PARTS

    offsets = np.zeros(split_tokens + 1, np.int32)
    walkers = np.flatnonzero(~split)
    # A run of tokens with a range of keys: first token, tokens, sequence, low, high, split.
    runs = np.zeros((6, len(walkers)), np.int32)
    runs[:3], runs[4] = (starts[walkers], counts[walkers], walkers), spans.key_counts[walkers]
    if len(walkers) < len(split):
        owners = unroll(counts)[0][:split_tokens]
        parts = -(-seen[: len(owners)] // SEGMENT) * split[owners]
        offsets[1 : len(parts) + 1] = parts
        offsets = offsets.cumsum(dtype=np.int32)
        runs = np.hstack([runs, _segment_runs(parts, owners, seen, spans.block_tables)])

    run, first, rows = cut_into_tiles(runs[0] * group, runs[1] * group, TILE)
    _, _, seqs, low, high, is_split = runs[:, run]
    high = np.where(is_split, high, seen[(first + rows - 1) // group])
    clear = np.minimum(high, seen[first // group])
    tables_at = HEADER + len(offsets)
    tables = tables_at + seqs * spans.block_tables.shape[1]
    jobs = np.stack([first, rows, tables, low, high, clear, is_split], axis=1)
    longest_first = jobs[np.argsort(low - high, kind="stable")]
    header = [len(jobs), tables_at + spans.block_tables.size]
    pieces = header, offsets, spans.block_tables.ravel(), longest_first.ravel()
    return np.concatenate(pieces, dtype=np.int32)


def _segment_runs(parts: Ints, owners: Ints, seen: Ints, tables: Ints) -> Ints:
    segment, token = np.nonzero(np.arange(parts.max())[:, None] < parts)
    seq, low = owners[token], segment * SEGMENT
    high = np.minimum(seen[token], low + SEGMENT)
    # A full block stands for every token before it too, so it names a whole segment's keys.
    keys = np.where(high == low + SEGMENT, tables[seq, (high - 1) // PAGE], -1 - seq)
    begins = np.ones(len(token), bool)
    begins[1:] = (keys[1:] != keys[:-1]) | (np.diff(token) != 1) | (np.diff(segment) != 0)
    first = np.flatnonzero(begins)
    lengths = np.diff(first, append=len(token))
    columns = token[first], lengths, seq[first], low[first], high[first + lengths - 1]
    return np.stack([*columns, np.ones_like(first)], dtype=np.int32)
