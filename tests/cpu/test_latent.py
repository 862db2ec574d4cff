"""The kernels of latent attention, against float64."""

import numpy as np
import pytest
import torch

from tailrace.models.batch import pack
from tailrace.models.positions import Rope
from tailrace.ops.base import Heads, Limits, Norm, Scoring
from tests.cpu.test_kernels import assert_close, assert_ignores_batch_and_threads, randn


def test_a_matrix_for_each_head(tuned, dtype):
    weight, x = randn(5, 40, 22, dtype=dtype), randn(210, 5, 30, dtype=dtype)[:, :, 3:25]
    linear = tuned(dtype).per_head_linear(weight)
    wanted = torch.einsum("thi,hoi->tho", x.double(), weight.double())
    assert_close(linear(x), wanted.flatten(1).to(dtype))
    assert_ignores_batch_and_threads(tuned, linear, x)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("latent", "rotary"), [(512, 64), (22, 6)])
def test_rotation_and_cache_write(tuned, dtype, latent, rotary, interleaved):
    absorbed, queries = randn(4, 3, latent, dtype=dtype), randn(4, 3, 9 + rotary, dtype=dtype)
    queries, kv = queries[..., 9:], randn(4, 5 + latent + rotary, dtype=dtype)[:, 5:]
    kv[1, -1] = torch.inf
    positions, slots = torch.tensor([[0, 7, 99, 3], [0, 23, 47, -1]], dtype=torch.int32)
    rope = Rope(torch.rand(rotary // 2), 1.2).table(100, kv.device)
    norm = Norm(randn(latent, dtype=dtype), None, 1e-2)
    cache = torch.ones(3, 1, 1, 16, latent + rotary, dtype=dtype)

    def rotated(x):
        cos, sin = rope[positions, None].double().chunk(2, 2)
        a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, 2)
        turned = torch.stack([a * cos - b * sin, b * cos + a * sin], 3 if interleaved else 2)
        return turned.flatten(2)

    got = tuned(dtype).rotate_and_cache_latent(
        absorbed.flatten(1), queries, kv, cache, positions, slots, rope, norm, interleaved
    )
    assert_close(got, torch.cat([absorbed, rotated(queries)], 2).flatten(1).to(dtype))
    normed = torch.rms_norm(kv[:, :latent].double(), [latent], norm.weight.double(), norm.eps)
    entries = torch.cat([normed, rotated(kv[:, None, latent:])[:, 0]], 1).nan_to_num(0, 0, 0)
    wanted = torch.ones(48, latent + rotary, dtype=dtype)
    wanted[slots[:3]] = entries[:3].to(dtype)
    assert_close(cache.view(3, -1, 16).mT.flatten(0, 1), wanted)


@pytest.mark.parametrize("heads", [Heads(5, 1, 576, 512), Heads(20, 1, 28, 22)], ids=str)
def test_attention(tuned, dtype, heads):
    length, scoring = 544, Scoring(heads.dim**-0.5)
    keys, queries = (randn(length, n, heads.dim, dtype=dtype) for n in (1, heads.query))
    table = np.random.default_rng(0).permutation(length // 16).astype("i4")
    cache = torch.empty(length // 16, 1, 1, 16, heads.dim, dtype=dtype)
    cache.view(-1, heads.dim, 16)[table] = keys.view(-1, 16, heads.dim).mT

    def attend(start, count, threads):
        spans = pack(*np.array([[0], [start], [count]], np.int32), table[None], 16).spans
        attention = tuned(dtype, threads).attention(heads, Limits(count, 1, length))
        attention.plan(spans)
        chunk = queries[start : start + count].flatten(1)
        return attention(chunk, cache, torch.from_numpy(spans.positions), scoring)

    for start, count in ((0, 20), (245, 20), (505, 39)):
        scores = queries[start : start + count].double() @ keys[:, 0].double().T * scoring.scale
        unseen = torch.arange(length) > torch.arange(start, start + count)[:, None, None]
        weights = scores.masked_fill(unseen, -torch.inf).softmax(2)
        wanted, got = weights @ keys[:, 0, : heads.latent].double(), attend(start, count, 1)
        assert_close(got, wanted.flatten(1).to(dtype))
        for at, size, threads in ((0, 1, 1), (15, 1, 2), (9, 5, 5)):
            assert torch.equal(attend(start + at, size, threads), got[at : at + size])
