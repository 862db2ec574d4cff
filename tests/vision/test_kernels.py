"""Attention in which an image's tokens see each other, on each back end against plain torch."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tailrace.models.batch import pack
from tailrace.ops.base import Heads, Limits, Scoring
from tests.models.test_gemma_kernels import ops  # noqa: F401
from tests.models.test_kernels import DEVICE, assert_close, randn

HEADS, LENGTH = Heads(2, 1, 16), 600


@pytest.mark.parametrize("window", [0, 40])
@pytest.mark.parametrize(("start", "image"), [(440, range(470, 560)), (594, range(500, 600))])
def test_tokens_see_to_the_end_of_their_image(ops, window, start, image):  # noqa: F811
    size, blocks = ops.block_size, -(-LENGTH // ops.block_size)
    qkv, everything = randn(LENGTH, 4 * 16, dtype=ops.dtype), torch.arange(LENGTH, device=DEVICE)
    cache = qkv.new_zeros(blocks, 2, 1, size, 16)
    queries = ops.rotate_and_cache(qkv.clone(), cache, everything.int(), everything.int())[start:]
    chunk = np.array([[0], [start], [LENGTH - start]], np.int32)
    spans = pack(*chunk, np.arange(blocks, dtype=np.int32)[None], size, window).spans
    last_keys = np.where(np.isin(spans.positions, image), image[-1], spans.positions)
    attention = ops.attention(HEADS, Limits(LENGTH, 8, LENGTH))
    attention.plan(replace(spans, last_keys=last_keys.astype(np.int32)))
    got = attention(queries.clone(), cache, everything[start:].int(), Scoring(0.25, window))

    seen = everything <= torch.tensor(last_keys, device=DEVICE)[:, None]
    seen &= everything > everything[start:, None] - (window or LENGTH)
    keys, values = qkv[:, 32:].float().chunk(2, 1)
    scores = queries.float().view(-1, 2, 16) @ keys.T * 0.25
    wanted = scores.masked_fill(~seen[:, None], -torch.inf).softmax(2) @ values
    assert_close(got, wanted.flatten(1), ops.dtype)
