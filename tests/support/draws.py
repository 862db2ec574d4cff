import numpy as np
import torch

from tailrace.ops.base import DRAW

FILTERS = [
    {"temperature": 0},
    {"temperature": 1.5},
    {"top_k": 5},
    {"top_p": 0.9, "temperature": 0.8},
    {"top_p": 0.5, "temperature": 3.0},
    {"top_p": 0.2},
    {"top_k": 30, "top_p": 0.6, "min_p": 0.05, "temperature": 2.0},
    {"min_p": 0.1},
    {"typical_p": 0.5},
    {"top_k": 20, "top_p": 0.8, "min_p": 0.02, "typical_p": 0.9, "temperature": 1.3},
]


def draws(count, **options):
    """Rows for `Ops.sample`: one key, at consecutive positions."""
    rows = np.zeros(count, DRAW)
    defaults = {"key_low": -5, "key_high": 77, "temperature": 1, "top_p": 1, "typical_p": 1}
    for name, value in (defaults | {"position": np.arange(count)} | options).items():
        rows[name] = value
    return torch.from_numpy(rows.view(np.int32).reshape(count, -1))
