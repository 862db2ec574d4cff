"""Runs the front process's plans on a model. Nothing here waits for the device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..ops.base import Ints, Limits, Ops
from ..protocol import Drafter, Progress, StepPlan, StepResult
from .graphs import Buckets
from .rows import Rows
from .sampler import SCORING_ROWS, Sampler


@dataclass(frozen=True)
class Forward:
    """A step whose forward pass has been launched."""

    plan: StepPlan
    hidden: Tensor
    bounds: Ints  # chunk i's rows of `hidden`; if it is not scored, only the last need be there


class Runner(ABC):
    """The half of a step that all kinds of model share: from hidden states to a result."""

    block_bytes: int
    reuses_prefixes = True
    decoder_start: int | None = None
    drafter: Drafter | None = None

    def __init__(
        self, ops: Ops, limits: Limits, head: Callable[[Tensor], Tensor], tokenizer_size: int
    ) -> None:
        self.ops, self.limits, self.tokenizer_size = ops, limits, tokenizer_size
        self.table = Rows(ops, limits, tokenizer_size)
        self.draw_sizes = Buckets(max(limits.sequences, SCORING_ROWS), ops.pads_rows)
        self.row_counts = self.draw_sizes.sizes  # the heights that its products see
        self._sampler = Sampler(head, ops, self.table, self.draw_sizes, tokenizer_size)

    @abstractmethod
    def allocate_cache(self, num_blocks: int) -> None:
        """Until this is called there is one block, which is enough for a trial step."""

    @abstractmethod
    def capture_graphs(self, report: Callable[[Progress], None]) -> None: ...

    @abstractmethod
    def forward(self, plan: StepPlan) -> Forward: ...

    def sample(self, step: Forward, masks: dict[int, bytes]) -> Callable[[], StepResult]:
        """Launch the step's draws. Returns a function that waits for the result."""
        plan, hidden, sampler = step.plan, step.hidden, self._sampler
        scores = []
        for chunk in plan.scored:
            row, start = plan.rows[chunk], plan.starts[chunk]
            end = min(start + plan.counts[chunk] + 1, self.table.prompt_lens[row])
            scores.append(sampler.score(hidden, int(step.bounds[chunk]), row, start + 1, end))
        tokens, reported, logprobs = None, list[int](), None
        if plan.sampled:
            tokens, reported, logprobs = sampler.sample(hidden, *self._draws(step), masks)
        done = torch.cuda.current_stream().record_event() if hidden.is_cuda else None

        def result() -> StepResult:
            if done:
                done.synchronize()
            return StepResult(
                [] if tokens is None else tokens.tolist(),
                dict(zip(reported, logprobs.read(), strict=True)) if logprobs else {},
                [[entry for piece in pieces for entry in piece.read()] for pieces in scores],
            )

        return result

    def _draws(self, step: Forward) -> tuple[Ints, Ints, Ints]:
        """For each token to draw: its row of `hidden`, its row of the table, and its position."""
        plan, chunks = step.plan, np.array(step.plan.sampled)
        rows, starts, counts = np.array([plan.rows, plan.starts, plan.counts], np.int32)[:, chunks]
        return step.bounds[chunks + 1] - 1, rows, starts + counts
