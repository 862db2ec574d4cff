"""Index arithmetic over runs of consecutive items."""

import numpy as np

from .base import Ints


def unroll(lengths: Ints) -> tuple[Ints, Ints]:
    """For every item of every run: which run it is in, and its place there."""
    runs = np.arange(len(lengths), dtype=np.int32).repeat(lengths)
    starts = lengths.cumsum(dtype=np.int32) - lengths
    return runs, np.arange(len(runs), dtype=np.int32) - starts[runs]


def cut_into_tiles(starts: Ints, lengths: Ints, size: int) -> tuple[Ints, Ints, Ints]:
    """Cut each run into tiles of at most `size`. Returns each tile's run, start and length."""
    runs, places = unroll(-(-lengths // size))
    offsets = places * np.int32(size)
    return runs, starts[runs] + offsets, np.minimum(lengths[runs] - offsets, size)
