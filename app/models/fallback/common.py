"""What both ways of running a transformers model share."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import StartupError, first_line
from ...ops.base import Ints, Limits, Ops
from ...protocol import Admission, Progress, Sampling, StepPlan
from ...worker.runner import Runner

_MAX_STEP_TOKENS = 2048  # a step may hold logits for all of its tokens


class FallbackRunner(Runner):
    """The hidden states are the logits already, since many models change them after the head."""

    def __init__(self, model: Any, ops: Ops, limits: Limits, tokenizer_size: int) -> None:
        limits = replace(limits, tokens=min(limits.tokens, _MAX_STEP_TOKENS))
        super().__init__(ops, limits, lambda logits: logits, tokenizer_size)
        self.model = model
        self._picks_rows = "logits_to_keep" in inspect.signature(model.forward).parameters

    def capture_graphs(self, report: Callable[[Progress], None]) -> None:
        """transformers' code may wait for the device, which a graph cannot record."""

    def run_model(self, token_ids: Tensor, wanted: Ints, **inputs: Any) -> tuple[Tensor, Any]:
        """Returns the logits at the `wanted` indices, and the model's whole output."""
        indices = self.ops.upload(wanted.astype(np.int64))
        if self._picks_rows:
            inputs["logits_to_keep"] = indices
        output = self.model(input_ids=token_ids.long()[None], **inputs)
        return output.logits[0] if self._picks_rows else output.logits[0, indices], output

    def agrees_with_transformers(self) -> bool:
        """Run a few chunks and decodes of two sequences, and compare with a plain forward pass."""
        rows = list(range(min(2, self.limits.sequences)))
        length = min(9, self.limits.context)
        tokens = np.random.default_rng(0).integers(self.tokenizer_size, size=(len(rows), length))
        wanted = self.plain_logits(self.ops.upload(tokens))[:, -1].float()
        self.allocate_cache(len(rows))
        admissions = [Admission(row, tokens[row].tolist(), length, Sampling()) for row in rows]
        plan = StepPlan(admissions, [(row, 0, [row]) for row in rows])
        try:
            for start, end in ((0, length - 1), (length - 1, length)):
                plan.rows, plan.starts, plan.counts = (
                    rows,
                    [start] * len(rows),
                    [end - start] * len(rows),
                )
                got, plan = self.forward(plan).hidden.float(), StepPlan()
        except Exception:  # whatever the model's code objects to, there is a plainer way to run it
            return False
        error = (got - wanted).norm() / (wanted - wanted.mean(1, keepdim=True)).norm()
        return bool(error < max(1e-3, 16 * torch.finfo(self.ops.dtype).eps))

    def plain_logits(self, token_ids: Tensor) -> Tensor:
        try:
            logits: Tensor = self.model(input_ids=token_ids, use_cache=False).logits
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # often shipped code that was written for an older transformers
            raise StartupError(f"transformers cannot run this model: {first_line(error)}") from None
        return logits


def wanted_counts(plan: StepPlan) -> Ints:
    """How many of each chunk's last tokens need logits."""
    counts = np.ones(len(plan.counts), np.int32)
    counts[plan.scored] = np.array(plan.counts)[plan.scored]
    return counts
