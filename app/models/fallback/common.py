"""What both ways of running a transformers model share."""

import inspect
from typing import Any

import numpy as np
from torch import Tensor

from ...ops.base import Ints, Ops
from ..base import Model
from ..batch import Chunks


class TransformersModel(Model):
    """Its hidden states are the logits already, since many models change them after the head."""

    is_native = False

    def __init__(self, module: Any, ops: Ops) -> None:
        self._module, self._ops = module, ops
        self._picks_rows = "logits_to_keep" in inspect.signature(module.forward).parameters

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden

    def hidden_bounds(self, chunks: Chunks, cu_seqlens: Ints) -> Ints:
        return np.cumsum([0, *logit_counts(chunks)], dtype=np.int32)

    def _run(self, token_ids: Tensor, wanted: Ints, **inputs: Any) -> tuple[Tensor, Any]:
        """Returns the logits at the `wanted` indices, and the module's whole output."""
        indices = self._ops.upload(wanted.astype(np.int64))
        if self._picks_rows:
            inputs["logits_to_keep"] = indices
        output = self._module(input_ids=token_ids.long()[None], **inputs)
        return output.logits[0] if self._picks_rows else output.logits[0, indices], output


def logit_counts(chunks: Chunks) -> Ints:
    """How many of each chunk's last tokens need logits."""
    counts, scored = np.ones(len(chunks.counts), np.int32), list(chunks.scored)
    counts[scored] = np.array(chunks.counts)[scored]
    return counts
