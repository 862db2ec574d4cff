"""The calls that a step makes of flash-attn: the package's own, or else a plain stand-in's."""

import importlib.util
import sys
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from tailrace.models.batch import pack
from tailrace.ops.base import Heads, Limits
from tailrace.ops.reference import ReferenceOps
from tests.models.test_kernels import CHIP, DEVICE, ON_GPU, randn, scoring_of

REAL = ON_GPU and bool(importlib.util.find_spec("flash_attn"))
DTYPE = torch.bfloat16 if REAL else torch.float32


def one_sequence(q, cache, count, table, softmax_scale, causal, window_size, alibi_slopes, softcap):
    """As the package documents it: the last query lines up with the last key."""
    group = q.shape[1] // cache[0].shape[2]
    k, v = (part[table].flatten(0, 1)[:count].repeat_interleave(group, 1) for part in cache)
    keys, rows = torch.arange(count, device=DEVICE), torch.arange(len(q), device=DEVICE)
    distance = (rows + count - len(q))[:, None] - keys
    scores = torch.einsum("qhd,khd->hqk", q, k) * softmax_scale
    if alibi_slopes is not None:
        scores -= alibi_slopes[:, None, None] * distance.abs()
    hidden = (causal & (distance < 0)) | ((window_size[0] >= 0) & (distance > window_size[0]))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(2), v)


def with_kvcache(q, k, v, cache_seqlens, block_table, **options):
    each = zip(q, cache_seqlens.tolist(), block_table, strict=True)
    return torch.stack([one_sequence(row, (k, v), *keys, **options) for row, *keys in each])


def varlen(q, k, v, query_bounds, key_bounds, most_queries, most_keys, block_table, **options):
    result = torch.full_like(q, torch.nan)
    each = zip(pairwise(query_bounds), key_bounds.diff().tolist(), block_table, strict=True)
    for (start, end), count, table in each:
        assert end - start <= most_queries
        assert count <= most_keys
        assert count or start == end  # the package would write outside its sums
        result[start:end] = one_sequence(q[start:end], (k, v), count, table, **options)
    return result


@pytest.fixture
def ops(monkeypatch):
    if not REAL:
        stand_in = {"flash_attn_with_kvcache": with_kvcache, "flash_attn_varlen_func": varlen}
        monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(**stand_in))
    yield importlib.import_module("tailrace.ops.cuda.flash").FlashOps(DEVICE, DTYPE, CHIP)
    del sys.modules["tailrace.ops.cuda.flash"]


STEPS = {  # by padded token count; a chunk is (sequence, start, count)
    4: [[(0, 700, 1)], [(1, 0, 3), (2, 255, 1)]],
    16: [[(seq, 300 + seq, 1) for seq in range(10)], [(3, 250, 9)], [(0, 9, 8), (1, 500, 5)]],
    256: [
        [(0, 600, 1), (1, 30, 4), (2, 200, 130), (3, 511, 1), (4, 0, 65)],
        [(seq, seq, 1) for seq in range(9)] + [(9, 513, 193)],
        [(5, 3, 200)],
    ],
}


@pytest.mark.parametrize("kind", ["plain", "window", "alibi", "both ways"])
def test_one_recording_serves_every_step_of_its_token_count(ops, kind):
    torch.manual_seed(0)
    heads, limits, reference = Heads(4, 2, 128), Limits(256, 10, 768), ReferenceOps(DEVICE, DTYPE)
    reference.block_size = 64
    tables = np.random.default_rng(0).permutation(30).reshape(10, 3).astype(np.int32)
    cache, scoring = randn(30, 2, 2, 256, 128, dtype=DTYPE), scoring_of(kind, heads)
    small_blocks = cache.unflatten(3, (4, 64)).movedim(3, 1).flatten(0, 1)
    small_tables = (tables[:, :, None] * 4 + np.arange(4, dtype=np.int32)).reshape(10, -1)
    flash, exact = (each.attention(heads, limits, kind != "both ways") for each in (ops, reference))
    for size, steps in STEPS.items():
        queries = randn(size, 512, dtype=DTYPE)
        if REAL:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                got = flash(queries, cache, None, scoring)
        for chunks in steps:
            columns = np.array(chunks, np.int32).T
            flash.plan(pack(*columns, tables, 256).spans)
            exact.plan(pack(*columns, small_tables, 64).spans)
            if REAL:
                graph.replay()
            else:
                got = flash(queries, cache, None, scoring)
            wanted = exact(queries.float(), small_blocks, None, scoring)
            tolerance = 0.03 if REAL else 1e-4
            torch.testing.assert_close(got[: len(wanted)].float(), wanted, atol=tolerance, rtol=0)
