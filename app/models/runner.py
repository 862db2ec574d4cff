"""Runs the front process's plans on a model. Nothing here waits for the device."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..kv_cache.storage import CacheLayout
from ..protocol import Progress, StepPlan, StepResult
from .batch import Batch, pack
from .decoder import Decoder
from .graphs import Buckets, Pass
from .ops.base import Ints, Limits, Ops
from .rows import Rows
from .sampler import SCORING_ROWS, Sampler


@dataclass(frozen=True)
class Forward:
    """A step whose forward pass has been launched."""

    plan: StepPlan
    hidden: Tensor
    rows: Ints
    lengths: Ints  # tokens of each sequence so far
    cu_seqlens: Ints


class Runner:
    def __init__(self, model: Decoder, ops: Ops, limits: Limits, tokenizer_size: int) -> None:
        self.ops, self.limits = ops, limits
        self.layout = CacheLayout(
            model.cached_layers, model.heads.kv, ops.block_size, model.heads.dim, ops.dtype
        )
        self.cache = self.layout.allocate(1, ops.device)
        self._model = model
        self._table = Rows(ops, limits)
        self._attention = ops.attention(model.heads, limits)
        steps = Buckets(limits.tokens, ops.uses_graphs)
        draws = Buckets(max(limits.sequences, SCORING_ROWS), ops.uses_graphs)
        ops.prepare(sorted({*steps.sizes, *draws.sizes}))
        self._pass = Pass(self._run_model, ops, steps, self._table.tokens, limits.tokens)
        self._sampler = Sampler(model.logits, ops, self._table, draws, tokenizer_size)

    def capture_graphs(self, report: Callable[[Progress], None]) -> None:
        self._pass.capture(self._model.width, report)

    def forward(self, plan: StepPlan) -> Forward:
        self._table.update(plan)
        rows, starts, counts = np.array([plan.rows, plan.starts, plan.counts], np.int32)
        packing = pack(rows, starts, counts, self._table.block_tables, self.ops.block_size)
        self._attention.plan(packing.spans)
        return Forward(plan, self._pass(packing), rows, starts + counts, packing.spans.cu_seqlens)

    def sample(self, step: Forward, masks: dict[int, bytes]) -> Callable[[], StepResult]:
        """Launch the step's draws. Returns a function that waits for the result."""
        plan, hidden, sampler = step.plan, step.hidden, self._sampler
        scores = []
        for chunk in plan.scored:
            row, start = plan.rows[chunk], plan.starts[chunk]
            end = min(step.lengths[chunk] + 1, self._table.prompt_lens[row])
            scores.append(sampler.score(hidden, int(step.cu_seqlens[chunk]), row, start + 1, end))
        tokens, reported, logprobs = None, list[int](), None
        if plan.sampled:
            chunks = np.array(plan.sampled)
            tokens, reported, logprobs = sampler.sample(
                hidden,
                step.cu_seqlens[chunks + 1] - 1,
                step.rows[chunks],
                step.lengths[chunks],
                masks,
            )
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

    def _run_model(self, token_ids: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
        return self._model(Batch(token_ids, positions, slots, self._attention, self.cache))
