"""Runs the front process's plans on a model. Nothing here waits for the device."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..kv_cache.groups import Grouping, group_layers, pool_size
from ..models.base import Model
from ..models.batch import Chunks
from ..models.heads.base import TappedDecoder
from ..models.t5 import T5
from ..ops.base import Ints, Limits, Ops
from ..protocol import MAX_DRAFTS, CacheGroup, Drafter, Progress, Proposed, StepPlan, StepResult
from ..sharding.group import Group
from .adapters import Adapters
from .encoder import Encoder
from .graphs import Buckets
from .images import Images
from .paged_model import PagedModel
from .sampler import SCORED_TOKENS, Draws, Sampler
from .speculation.draft_head import HeadProposer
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
    proposed: Callable[[], Proposed] | None = None  # waits for the drafts, if the plan wants them


class Runner:
    def __init__(
        self,
        model: Model,
        ops: Ops,
        limits: Limits,
        tokenizer_size: int,
        drafter: Drafter | None = None,
        draft_model: Model | None = None,
        group: Group | None = None,
        adapters: Adapters | None = None,
        images: Images | None = None,
    ) -> None:
        """With a `drafter`, drafts come from the `draft_model`, the model's head, or the plans."""
        self.ops, self.limits, self.tokenizer_size = ops, limits, tokenizer_size
        self.drafter, self.adapters, self.images = drafter, adapters, images
        self.models = [model, draft_model, images and images.encoder.tower]  # all that has weights
        group, has_encoder = group or Group(), model.has_encoder
        # A draft model shares the block tables, and may have to catch up from any position.
        # Beside states, the blocks that a window has left could hold anything.
        whole = bool(draft_model or model.recurrent_layers)
        if isinstance(model, TappedDecoder):  # its head needs one table that keeps every token
            whole |= all(layer.window for layer in model.cached_layers)
        grouping = _group_layers(model, 0 if whole else limits.context, group)
        groups = grouping.groups + [CacheGroup("cross")] * has_encoder
        self.reuses_prefixes = bool(model.cached_layers) and not has_encoder
        self.table = table = SequenceTable(ops, limits, tokenizer_size, len(groups))
        # Attention takes its fast path for one decoding token a sequence, and drafts are more.
        drafts = drafter.max_tokens if drafter else 0
        wide = replace(limits, sequences=max(limits.sequences, drafts))
        depth = MAX_DRAFTS if drafter else 0
        self._model = PagedModel(model, ops, wide, table, grouping, depth, images)
        draws = Buckets(max(limits.sequences, SCORED_TOKENS), ops.pads_rows)
        plan_head = adapters.plan_logits if adapters else None
        self.sampler = Sampler(model.logits, ops, table, draws, tokenizer_size, plan_head)
        self.token_counts = sorted({*self._model.buckets.sizes, *draws.sizes})  # that matmuls see

        self.encoder = None
        if isinstance(model, T5):
            self.encoder = Encoder(model, self._model, ops, limits, table, adapters)
        self._proposer: Proposer | None = None
        self._draft_states = self._head = None
        if draft_model:
            self._proposer = draft = DraftModel(
                draft_model, ops, wide, table, draws, tokenizer_size
            )
            self._draft_states = draft.states
        elif drafter and isinstance(model, TappedDecoder):
            self._proposer = self._head = HeadProposer(
                model, ops, limits, table, tokenizer_size, drafter.max_tokens
            )
            self.token_counts = sorted({*self.token_counts, *self._head.token_counts})
        elif drafter:
            self._proposer = NgramProposer(table)
        self._verifier = self._proposer and Verifier(self._proposer, self._model, ops, table)

        if states := [each for each in (self._model.states, self._draft_states) if each]:
            blocks = max(each.recurrence.blocks for each in states)
            groups.append(CacheGroup("state", blocks=-group.minimum(-blocks)))
        self.cache_groups = tuple(groups)

    def cache_bytes(self, num_blocks: int) -> int:
        draft = self._proposer.block_bytes if self._proposer else 0
        return pool_size(self.cache_groups, num_blocks) * (self._model.block_bytes + draft)

    def allocate_cache(self, num_blocks: int) -> None:
        blocks = pool_size(self.cache_groups, num_blocks)
        self._model.allocate_cache(blocks)
        if self._proposer:
            self._proposer.allocate_cache(blocks)

    def capture_graphs(self, report: Callable[[Progress], None]) -> None:
        if self._model.model.is_native:  # other code may wait for the device
            self.sampler.capture(self._model.capture_graphs(report, "Capturing CUDA graphs"))
        if self.encoder:
            self.encoder.capture_graphs(report)
        if self._proposer:
            self._proposer.capture_graphs(report)

    def forward(self, plan: StepPlan) -> Forward:
        if self._head:
            self._head.catch_up(plan)
        if self._model.states:
            self._model.states.update(plan, copies=True)
        if self._draft_states:  # a draft model lags, so its snapshots would be of other tokens
            self._draft_states.update(plan, copies=False)
        self.table.update(plan)
        if self._head:
            self._head.draft()
        if self.adapters:
            self.adapters.update(plan)
        if self.images:
            self.images.update(plan)
        if self._verifier:
            plan, drafted, step = self._verifier.prepare(plan)
            proposed = self._verifier.report(drafted) if plan.reports_drafts else None
            if self._head:
                self._head.follow(step.chunks, drafted)
        else:
            chunks = Chunks(plan.seq_indices, plan.starts, plan.counts, plan.scored)
            drafted, step, proposed = [], self._model.prepare(chunks), None
        if self.encoder:
            self.encoder.run(plan, step)
        if self.adapters:
            self.adapters.plan_forward(step.packings[0].seq_indices)
        bounds = self._model.model.hidden_bounds(step.chunks, step.packings[0].spans.cu_seqlens)
        return Forward(plan, self._model.run(step), bounds, drafted, proposed)

    def sample(self, step: Forward, masks: dict[int, bytes]) -> Callable[[], StepResult]:
        """Launch the step's draws. Returns a function that waits for the result."""
        plan, chunks = step.plan, np.array(step.plan.sampled, np.int32)
        columns = np.array([plan.seq_indices, plan.starts, plan.counts], np.int32)[:, chunks]
        draws = Draws(step.bounds[chunks + 1] - 1, columns[0], columns[1] + columns[2], masks)
        if self._verifier and step.drafted:
            return self._verifier.verify(step.drafted, draws, lambda each: self._draw(step, each))
        return self._draw(step, draws)

    def _draw(self, step: Forward, draws: Draws) -> Callable[[], StepResult]:
        plan, hidden, sampler = step.plan, step.hidden, self.sampler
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


def _group_layers(model: Model, context: int, group: Group) -> Grouping:
    """Alike on every rank, though their shares of the heads differ."""
    layers = [layer for layer in model.cached_layers if layer.shares is None]
    windows = [layer.window if layer.window < context else 0 for layer in layers]
    kinds = {(layer.window, layer.heads.dim): layer.heads for layer in layers}
    sizes = {kind: group.minimum(heads.kv) * heads.dim for kind, heads in kinds.items()}
    return group_layers(windows, [sizes[layer.window, layer.heads.dim] for layer in layers])
