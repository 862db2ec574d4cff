"""Runs the front process's plans on a model. Nothing here waits for the device."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..kv_cache.groups import group_layers, pool_size
from ..models.base import Model
from ..models.batch import Chunks
from ..models.t5 import T5
from ..ops.base import Ints, Limits, Ops
from ..protocol import Drafter, Progress, StepPlan, StepResult
from .encoder import Encoder
from .graphs import Buckets
from .paged_model import PagedModel
from .sampler import SCORED_TOKENS, Draws, Sampler
from .speculation.draft_model import DraftModel
from .speculation.proposer import Drafted, NgramProposer, Proposer
from .speculation.verifier import Verifier
from .tables import SequenceTable


@dataclass(frozen=True)
class Forward:
    """A step whose forward pass has been launched."""

    plan: StepPlan
    hidden: Tensor
    bounds: Ints  # of each chunk's hidden states
    drafted: list[Drafted]


class Runner:
    def __init__(
        self,
        model: Model,
        ops: Ops,
        limits: Limits,
        tokenizer_size: int,
        drafter: Drafter | None = None,
        draft_model: Model | None = None,
    ) -> None:
        """With a `drafter`, drafts come from the `draft_model` or else from the plans."""
        self.ops, self.limits, self.tokenizer_size = ops, limits, tokenizer_size
        self.drafter = drafter
        # A draft model shares the block tables, and may have to catch up from any position.
        windows = [
            layer.window if layer.window < limits.context and not draft_model else 0
            for layer in model.cached_layers
        ]
        grouping = group_layers(windows, cross=model.has_encoder)
        self.cache_groups = tuple(grouping.groups)
        self.reuses_prefixes = bool(windows) and not model.has_encoder
        self.table = table = SequenceTable(ops, limits, tokenizer_size, len(grouping.groups))
        # Attention takes its fast path for one decoding token a sequence, and drafts are more.
        drafts = drafter.max_tokens if drafter else 0
        wide = replace(limits, sequences=max(limits.sequences, drafts))
        self._model = PagedModel(model, ops, wide, table, grouping)
        draws = Buckets(max(limits.sequences, SCORED_TOKENS), ops.pads_rows)
        self._sampler = Sampler(model.logits, ops, table, draws, tokenizer_size)
        self.token_counts = sorted({*self._model.buckets.sizes, *draws.sizes})  # that matmuls see

        self.encoder = None
        if isinstance(model, T5):
            self.encoder = Encoder(model, self._model, ops, limits, table)
        self._proposer: Proposer | None = None
        if draft_model:
            self._proposer = DraftModel(draft_model, ops, wide, table, draws, tokenizer_size)
        elif drafter:
            self._proposer = NgramProposer(table)
        self._verifier = self._proposer and Verifier(self._proposer, self._model, ops, table)

    @property
    def block_bytes(self) -> int:
        """Of one block for every layer."""
        draft = self._proposer.block_bytes if self._proposer else 0
        return pool_size(self.cache_groups, self._model.block_bytes + draft)

    def allocate_cache(self, num_blocks: int) -> None:
        blocks = pool_size(self.cache_groups, num_blocks)
        self._model.allocate_cache(blocks)
        if self._proposer:
            self._proposer.allocate_cache(blocks)

    def capture_graphs(self, report: Callable[[Progress], None]) -> None:
        if self._model.model.is_native:  # other code may wait for the device
            self._sampler.capture(self._model.capture_graphs(report, "Capturing CUDA graphs"))
        if self.encoder:
            self.encoder.capture_graphs(report)
        if self._proposer:
            self._proposer.capture_graphs(report)

    def forward(self, plan: StepPlan) -> Forward:
        self.table.update(plan)
        if self._verifier:
            plan, drafted, step = self._verifier.prepare(plan)
        else:
            chunks = Chunks(plan.seq_indices, plan.starts, plan.counts, plan.scored)
            drafted, step = [], self._model.prepare(chunks)
        if self.encoder:
            self.encoder.run(plan, step)
        bounds = self._model.model.hidden_bounds(step.chunks, step.packings[0].spans.cu_seqlens)
        return Forward(plan, self._model.run(step), bounds, drafted)

    def sample(self, step: Forward, masks: dict[int, bytes]) -> Callable[[], StepResult]:
        """Launch the step's draws. Returns a function that waits for the result."""
        plan, chunks = step.plan, np.array(step.plan.sampled, np.int32)
        columns = np.array([plan.seq_indices, plan.starts, plan.counts], np.int32)[:, chunks]
        draws = Draws(step.bounds[chunks + 1] - 1, columns[0], columns[1] + columns[2], masks)
        if self._verifier and step.drafted:
            return self._verifier.verify(step.drafted, draws, lambda each: self._draw(step, each))
        return self._draw(step, draws)

    def _draw(self, step: Forward, draws: Draws) -> Callable[[], StepResult]:
        plan, hidden, sampler = step.plan, step.hidden, self._sampler
        scores = []
        for chunk in plan.scored:
            seq_index, start = plan.seq_indices[chunk], plan.starts[chunk]
            end = min(start + plan.counts[chunk] + 1, self.table.prompt_lens[seq_index])
            scores.append(sampler.score(hidden, int(step.bounds[chunk]), seq_index, start + 1, end))
        tokens, reported, logprobs = None, list[int](), None
        if plan.sampled:
            tokens, reported, logprobs = sampler.sample(hidden, draws)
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
