"""Drafts from a trained head, which reads the large model's hidden states.

Those last for one step, so the head's cache must take in every token of every step. It does so when
the next plan arrives, by when the token after each has been drawn. The head's keys lie under the
first block table, and so are shared with a cached prefix.

The head drafts before the host has the verdict on the last drafts, so that the device never waits.
Every pass is over the same positions: all at which a draft may be due, whatever the verdict. The
device counts the accepted drafts itself. Up to there a position reads the large model's state, and
after that the head's own from the pass before. So each pass gets one more position right.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kv_cache.groups import Grouping
from ...models.batch import Chunks
from ...models.heads.base import TappedDecoder
from ...ops.base import Ints, Limits, Ops
from ...ops.tiles import unroll
from ...protocol import FULL_CACHE, MAX_DRAFTS, Progress, StepPlan
from ..graphs import Buckets, GraphRunner
from ..paged_model import PagedModel, Prepared
from ..sampler import Draws, Sampler
from ..tables import SequenceTable, TableView
from .proposer import Drafted, Outcome, Proposer


class _Tail(NamedTuple):
    """The last step's last sure token of a sequence that is to draft, and the drafts after it."""

    seq_index: int
    position: int
    source: int  # its row in that step
    unverified: int
    wanted: int


class HeadProposer(Proposer):
    def __init__(
        self,
        target: TappedDecoder,
        ops: Ops,
        limits: Limits,
        table: SequenceTable,
        tokenizer_size: int,
        max_tokens: int,
    ) -> None:
        """A step with drafts has at most `max_tokens`."""
        self._target, self._head, self._ops, self._table = target, target.head, ops, table
        # A pass has the last step's drafts, and this one's.
        most = min(2 * max_tokens, limits.sequences * 2 * MAX_DRAFTS)
        buckets = Buckets(max(limits.tokens, most), ops.pads_rows)
        self.token_counts, few = buckets.sizes, buckets.round_up(most)
        grouping = Grouping(list(FULL_CACHE), [0])
        self._model = PagedModel(self._head, ops, Limits(few, few, limits.context), table, grouping)
        self.block_bytes, padding = self._model.block_bytes, self._model.padding | {"sources": 0}
        self._fills = GraphRunner(self._fill, ops, buckets, padding)
        padding = padding | {"owners": 0, "offsets": 0}
        self._passes = GraphRunner(self._pass, ops, self._model.buckets, padding)
        self._own_states = target.states.new_zeros(1 + few, target.states.shape[1])

        draws = Buckets(1 << (max_tokens // 2 - 1).bit_length(), ops.pads_rows)
        padding = {"cells": 0, "sources": 0, "unverified": 0}
        self._verdicts = GraphRunner(self._count_accepted, ops, draws, padding)
        self._accepted = table.tokens.new_zeros(draws.largest)  # for each tail
        self._depths = torch.arange(1, 1 + MAX_DRAFTS, dtype=torch.int32, device=ops.device)
        self._sampler = Sampler(self._head.logits, ops, table, draws, tokenizer_size)
        self._sampler.shifts = self._accepted
        self._unread: tuple[Chunks, dict[int, int]] | None = None
        self._tails: list[_Tail] = []

    def allocate_cache(self, pool_size: int) -> None:
        self._model.allocate_cache(pool_size)
        self._unread = None

    def capture_graphs(self, report: Callable[[Progress], None]) -> None:
        for graphs in self._fills, self._passes, self._verdicts:
            graphs.capture(report, "Capturing the draft head's graphs")
        self._sampler.capture(self._own_states[1:])

    def follow(self, chunks: Chunks, drafted: list[Drafted]) -> None:
        """Remember the step that the large model runs now."""
        self._unread = chunks, {d.seq_index: d.count for d in drafted}

    def catch_up(self, plan: StepPlan) -> None:
        """Read the last step, before the next plan changes the tables."""
        self._tails = []
        if not self._unread:
            return
        (chunks, drafts), self._unread = self._unread, None
        wanted = {plan.seq_indices[plan.sampled[at]]: d.count for at, d in plan.drafts.items()}
        self._tails = [
            _Tail(seq_index, start + count - 1 - n, end - 1 - n, n, wanted[seq_index])
            for seq_index, start, count, end in zip(
                *chunks[:3], accumulate(chunks.counts), strict=True
            )
            if seq_index in wanted
            for n in [drafts.get(seq_index, 0)]
        ]
        self._tails.sort(key=lambda tail: -tail.wanted)  # so that those that go on come first
        if (tokens := sum(chunks.counts)) > sum(1 + tail.unverified for tail in self._tails):
            step = Prepared(chunks, self._table.pack(chunks, [TableView()]), None)
            self._fills(self._inputs(step, np.arange(tokens, dtype=np.int32)))

    def draft(self) -> None:
        """With the large model's noise, once the tables have the next plan's blocks."""
        if not self._tails:
            return
        seq_indices, positions, sources, unverified, wanted = np.array(self._tails, np.int32).T
        cells = seq_indices * self._table.tokens.shape[1] + positions
        self._verdicts({"cells": cells, "sources": sources, "unverified": unverified})
        counts = unverified + wanted
        step = self._model.prepare(
            Chunks(seq_indices.tolist(), positions.tolist(), counts.tolist())
        )
        owners, offsets = unroll(counts)
        inputs = self._inputs(step, sources[owners] + np.minimum(offsets, unverified[owners]))
        inputs |= {"owners": owners, "offsets": offsets}
        rows = step.packings[0].spans.cu_seqlens
        for depth in range(wanted[0]):
            going = slice(np.count_nonzero(wanted > depth))
            draws = Draws(rows[going] + depth, seq_indices[going], positions[going] + 2 + depth, {})
            self._sampler.draw(self._passes(inputs), draws)

    def select(
        self, plan: StepPlan, wanted: list[Drafted], outcomes: dict[int, Outcome]
    ) -> list[Drafted]:
        """Only a sequence that was in the last step has a state."""
        drafted = {tail.seq_index for tail in self._tails}
        return [d for d in wanted if d.seq_index in drafted]

    def propose(self, plan: StepPlan, selected: list[Drafted]) -> list[Drafted]:
        return selected

    def _inputs(self, step: Prepared, sources: Ints) -> dict[str, Ints]:
        """The state at position i goes with token i + 1."""
        inputs = self._model.stage(step)
        return inputs | {"cells": inputs["cells"] + 1, "sources": sources}

    def _count_accepted(self, cells: Tensor, sources: Tensor, unverified: Tensor) -> Tensor:
        """The table now holds what the large model drew in each draft's place."""
        depths = self._depths.minimum(unverified[:, None])
        drafts = self._target.token_ids[sources[:, None] + depths]
        drawn = self._table.tokens.view(-1)[cells[:, None] + depths]
        matching = (drafts == drawn).cumprod(1, dtype=torch.int32).sum(1, dtype=torch.int32)
        return torch.minimum(matching, unverified, out=self._accepted[: len(cells)])

    def _pass(self, sources: Tensor, owners: Tensor, offsets: Tensor, **inputs: Tensor) -> Tensor:
        take, rows = self._ops.take, len(sources)
        is_verified = (offsets <= take(self._accepted, owners))[:, None]
        previous = take(self._target.states, sources).where(is_verified, self._own_states[:rows])
        states = self._head(replace(self._model.batch(**inputs), previous=previous))
        return self._own_states[1 : 1 + rows].copy_(states)  # a row on, where they are read

    def _fill(self, sources: Tensor, **inputs: Tensor) -> Tensor:
        previous = self._ops.take(self._target.states, sources)
        self._head.fill_cache(replace(self._model.batch(**inputs), previous=previous))
        return self._target.states[: len(sources)]  # unchanged
