"""Drafts from a trained head, which reads the large model's hidden states.

Those last for one step, so the head's cache must take in every token of every step. It does so when
the next plan arrives, by when the token after each has been drawn. The head's keys lie under the
first block table, and so are shared with a cached prefix.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from torch import Tensor

from ...kv_cache.groups import Grouping
from ...models.batch import Batch, Chunks
from ...models.heads.base import TappedDecoder
from ...ops.base import Ints, Limits, Ops
from ...ops.tiles import unroll
from ...protocol import FULL_CACHE, MAX_DRAFTS, Progress, StepPlan
from ..graphs import Buckets, GraphRunner
from ..paged_model import PagedModel, Prepared
from ..sampler import Draws, Sampler
from ..tables import SequenceTable, TableView
from .proposer import Drafted, Outcome, Proposer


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
        self._head, self._states, self._ops, self._table = target.head, target.states, ops, table
        # A pass has the last step's drafts, and a token for each sequence that drafts in this one.
        buckets = Buckets(limits.tokens, ops.pads_rows)
        most = min(2 * max_tokens, limits.sequences * (1 + MAX_DRAFTS), limits.tokens)
        few = buckets.round_up(most)
        grouping = Grouping(list(FULL_CACHE), [0])
        self._model = PagedModel(self._head, ops, Limits(few, few, limits.context), table, grouping)
        self.block_bytes, padding = self._model.block_bytes, self._model.padding | {"sources": 0}
        self._passes = GraphRunner(self._pass, ops, self._model.buckets, padding)
        self._fills = GraphRunner(self._fill, ops, buckets, padding)
        draws = Buckets(1 << (max_tokens // 2 - 1).bit_length(), ops.pads_rows)
        self._sampler = Sampler(self._head.logits, ops, table, draws, tokenizer_size)
        self._unread: tuple[Chunks, dict[int, int]] | None = None
        self._rows: dict[int, int] = {}  # by seq_index: its state if no draft was accepted

    def allocate_cache(self, pool_size: int) -> None:
        self._model.allocate_cache(pool_size)
        self._unread = None

    def capture_graphs(self, report: Callable[[Progress], None]) -> None:
        for graphs in self._fills, self._passes:
            graphs.capture(report, "Capturing the draft head's graphs")
        self._sampler.capture(self._states)

    def follow(self, chunks: Chunks, drafted: list[Drafted]) -> None:
        """Remember the step that the large model runs now."""
        self._unread = chunks, {d.seq_index: d.count for d in drafted}

    def catch_up(self, plan: StepPlan) -> None:
        """Read the last step, before the next plan changes the tables.

        Its verdicts are not in yet. So a sequence that is to draft gets a state after each of its
        drafts, and the device is busy with that while the host learns which one counts.
        """
        self._rows = {}
        if not self._unread:
            return
        (chunks, drafts), self._unread = self._unread, None
        wanted = {plan.seq_indices[plan.sampled[index]] for index in plan.drafts}
        picked = [at for at, each in enumerate(chunks.seq_indices) if each in wanted]
        owners = [chunks.seq_indices[at] for at in picked]
        tails = [1 + drafts.get(seq_index, 0) for seq_index in owners]
        if (tokens := sum(chunks.counts)) > sum(tails):
            step = Prepared(chunks, self._table.pack(chunks, [TableView()]), None)
            self._fills(self._inputs(step, np.arange(tokens, dtype=np.int32)))
        if not picked:
            return
        counts, lengths = np.array(chunks.counts, np.int32), np.array(tails, np.int32)
        starts = [chunks.starts[at] + chunks.counts[at] for at in picked] - lengths
        chunk, offsets = unroll(lengths)
        sources = (counts.cumsum()[picked] - lengths)[chunk] + offsets
        self._advance(Chunks(owners, starts.tolist(), tails), sources)
        self._rows = dict(zip(owners, (lengths.cumsum() - lengths).tolist(), strict=True))

    def select(
        self, plan: StepPlan, wanted: list[Drafted], outcomes: dict[int, Outcome]
    ) -> list[Drafted]:
        """Only a sequence that was in the last step has a state."""
        for seq_index in outcomes.keys() & self._rows.keys():
            self._rows[seq_index] += outcomes[seq_index].accepted
        return [d for d in wanted if d.seq_index in self._rows]

    def propose(self, plan: StepPlan, selected: list[Drafted]) -> list[Drafted]:
        """With the large model's noise."""
        rows = self._rows
        for depth in range(max(d.count for d in selected)):
            going = [(rows[d.seq_index], d.seq_index, d.start) for d in selected if depth < d.count]
            sources, seq_indices, starts = np.array(going, np.int32).T
            if depth:  # the state at position i goes with token i + 1, the last draft
                owners = seq_indices.tolist()
                chunks = Chunks(owners, (starts + depth - 2).tolist(), [1] * len(going))
                self._advance(chunks, sources)
                sources = np.arange(len(going), dtype=np.int32)
                rows = {seq_index: row for row, seq_index in enumerate(owners)}
            self._sampler.draw(self._states, Draws(sources, seq_indices, starts + depth, {}))
        return selected

    def _advance(self, chunks: Chunks, sources: Ints) -> None:
        """Read the states in the rows `sources`, and leave the next ones in the first rows."""
        self._passes(self._inputs(self._model.prepare(chunks), sources))

    def _inputs(self, step: Prepared, sources: Ints) -> dict[str, Ints]:
        inputs = self._model.stage(step)
        return inputs | {"cells": inputs["cells"] + 1, "sources": sources}

    def _batch(self, sources: Tensor, **inputs: Tensor) -> Batch:
        return replace(self._model.batch(**inputs), previous=self._ops.take(self._states, sources))

    def _pass(self, **inputs: Tensor) -> Tensor:
        states = self._head(self._batch(**inputs))
        return self._states[: len(states)].copy_(states)

    def _fill(self, **inputs: Tensor) -> Tensor:
        self._head.fill_cache(self._batch(**inputs))
        return self._states[: len(inputs["sources"])]  # unchanged
