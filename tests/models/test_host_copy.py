"""Weights are copied on the host as torch would copy them, in pieces and on several threads."""

import pytest
import torch

from tailrace.ops import host_copy as module
from tailrace.ops.host_copy import host_copy

CUTS = {
    "whole": lambda stored: stored,
    "one expert": lambda stored: stored[:1],
    "columns": lambda stored: stored[:, :, 3:20],
    "every other row": lambda stored: stored[:, 1::2],
    "transposed": lambda stored: stored.mT,
    "scalars": lambda stored: stored[:, 0, 0],
    "no rows": lambda stored: stored[:, :0],
}


@pytest.mark.parametrize("cut", CUTS)
def test_copies_and_stacks(cut, monkeypatch):
    monkeypatch.setattr(module, "_PIECE_BYTES", 24)
    monkeypatch.setattr(module, "copy_threads", lambda: 3)
    for dtype in torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.float64:
        stored = CUTS[cut](torch.randn(5, 7, 33).to(dtype))
        for kept in dtype, torch.float16:
            for source in stored, list(stored):
                pairs = torch.zeros(len(stored), 2, *stored.shape[1:], dtype=kept)
                host_copy(source, pairs[:, 1])
                assert torch.equal(pairs[:, 1].double(), stored.to(kept).double())
                assert not pairs[:, 0].double().any()
