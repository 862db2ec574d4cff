"""Attention over an FP8 cache. Its codes are widened to float16 on their way to the tensor cores.

A page of values is [dim, token], since shared memory cannot transpose bytes as it is read.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...base import Heads, Limits, Ops, Scoring
from ..chip import Chip
from .paged import PagedAttention
from .plan import PAGE


class Fp8Attention(PagedAttention):
    def __init__(
        self, ops: Ops, heads: Heads, limits: Limits, causal: bool, chip: Chip, early: bool
    ) -> None:
        chip = replace(chip, has_tma=chip.has_tma and heads.dim % 16 == 0)  # its rows' alignment
        super().__init__(ops, heads, limits, causal, chip, early)
        self._has_narrow &= self._dims >= 32  # it reorders 32 dims at a time
        # A wide program widens each page through shared memory, and a narrow one in registers.
        # So narrow ones pay as soon as the wide ones would need a second turn.
        self._enough_narrow = self._wide[0] // heads.kv
        self._narrow = self._narrow[0], self._narrow[1] | {"num_stages": 3}

    def _launches_narrow(self, tokens: int) -> bool:
        return self._has_narrow

    def _pages(self, cache: Tensor, scoring: Scoring, narrow: bool) -> tuple[Any, ...]:
        codes = cache.view(torch.uint8)
        keys: Any = codes.view(-1, self.heads.dim)
        values: Any = codes.view(-1, PAGE)
        if self._has_tma:
            keys = TensorDescriptor.from_tensor(keys, [PAGE, self._dims])
            values = TensorDescriptor.from_tensor(values, [self._dims, PAGE])
        return keys, values, scoring.cache_scales
