"""The GPU's attention, once a window has left some blocks to other sequences."""

import numpy as np
import pytest
import torch

from tailrace.models.batch import pack
from tailrace.ops.base import Heads, Limits, Scoring
from tailrace.ops.cuda import CudaOps
from tests.models.test_kernels import CHIP, DEVICE, randn

HEADS, PAGES = Heads(4, 1, 16), 27
ENDS = 1690, 1400, 1700  # of three sequences with the same text, which decode side by side


@pytest.mark.parametrize("window", [70, 700, 1100])
def test_blocks_before_the_window_are_not_needed(window):
    ops, scoring = CudaOps(DEVICE, torch.float16, CHIP), Scoring(0.25, window)
    cache = randn(PAGES + 1, 2, 1, 64, 16, dtype=ops.dtype)
    queries = randn(len(ENDS), 64, dtype=ops.dtype)
    whole = np.tile(np.arange(PAGES, dtype=np.int32), (len(ENDS), 1))
    freed = whole.copy()
    for table, end in zip(freed, ENDS, strict=True):
        table[: (end - window) // 64] = PAGES

    def attend(tables, declared, split_tokens, ends=ENDS):
        chunks = np.array([[at, end - 1, 1] for at, end in enumerate(ends)], np.int32).T
        spans = pack(*chunks, tables, 64, declared).spans
        attention = ops.attention(HEADS, Limits(len(ENDS), len(ENDS), 64 * PAGES))
        attention.limits = Limits(len(ENDS), split_tokens, 64 * PAGES)
        attention.plan(spans)
        own = queries[: len(ends)]
        result = torch.full_like(own, torch.nan, dtype=torch.float32)
        positions = torch.from_numpy(spans.positions).to(DEVICE)
        return attention.attend_into(result, own, cache, positions, scoring)

    wanted = attend(whole, 0, 3)
    assert wanted.isfinite().all()
    for split_tokens, ends in (3, ENDS), (1, ENDS), (1, ENDS[:1]):
        # The interpreter's dot rounds a row by its place in the tile.
        error = (attend(freed, window, split_tokens, ends) - wanted[: len(ends)]).abs().max()
        assert error <= (0 if wanted.is_cuda else 1e-5)
