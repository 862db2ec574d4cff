"""An embedding that is packed like any other matrix, so that a tied head shares its memory."""

import torch
from torch import Tensor

from ....sharding.group import Group
from ....sharding.layers import Linear, ParallelVocabulary
from .linear import DenseProduct


class PackedVocabulary(ParallelVocabulary):
    def __init__(
        self, group: Group, size: int, table: DenseProduct, head: Linear, dtype: torch.dtype
    ) -> None:
        super().__init__(group, size, table.panels, head)
        self._table, self._dtype = table, dtype

    def embed(self, token_ids: Tensor) -> Tensor:
        return self._group.sum(self._table.rows(token_ids - self._rows.start, self._dtype))
