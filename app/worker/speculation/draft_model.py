"""A small model that drafts for a large one. It runs only when drafts are wanted."""

from collections.abc import Callable

import numpy as np

from ...kv_cache.groups import Grouping
from ...models.base import Model
from ...models.batch import Chunks
from ...ops.base import Limits, Ops
from ...protocol import FULL_CACHE, MAX_DRAFTS, Progress, StepPlan
from ..graphs import Buckets
from ..paged_model import PagedModel
from ..sampler import Draws, Sampler
from ..tables import SequenceTable
from .proposer import Drafted, Outcome, Proposer

Chunk = tuple[int, int, int]  # seq_index, start, count


class DraftModel(Proposer):
    """Shares the large model's token table and block tables, and has a cache of its own."""

    def __init__(
        self,
        model: Model,
        ops: Ops,
        limits: Limits,
        table: SequenceTable,
        draws: Buckets,
        tokenizer_size: int,
    ) -> None:
        self._block_size, self._table, self._budget = ops.block_size, table, limits.tokens
        keepers = sum(layer.shares is None for layer in model.cached_layers)
        grouping = Grouping(list(FULL_CACHE), [0] * keepers)
        self._model = PagedModel(model, ops, limits, table, grouping, MAX_DRAFTS)
        self.states = self._model.states
        self._sampler = Sampler(model.logits, ops, table, draws, tokenizer_size)
        self.block_bytes = self._model.block_bytes
        self._computed = [0] * limits.sequences  # each sequence's tokens in this model's cache
        self._reused = [0] * limits.sequences  # its blocks that came from a cached prefix
        self.allocate_cache(1)

    def allocate_cache(self, pool_size: int) -> None:
        self._model.allocate_cache(pool_size)
        self._complete = np.zeros(pool_size, bool)  # the blocks that this model has filled

    def capture_graphs(self, report: Callable[[Progress], None]) -> None:
        hidden = self._model.capture_graphs(report, "Capturing the draft model's graphs")
        self._sampler.capture(hidden)

    def select(
        self, plan: StepPlan, wanted: list[Drafted], outcomes: dict[int, Outcome]
    ) -> list[Drafted]:
        """Forgets rejected drafts, and the sequences and blocks that have changed hands."""
        for seq_index, outcome in outcomes.items():
            confirmed = outcome.drafted.start + outcome.accepted
            self._computed[seq_index] = min(self._computed[seq_index], confirmed)
        starts = dict(zip(plan.seq_indices, plan.starts, strict=True)) if plan.admissions else {}
        for seq_index in (admission.seq_index for admission in plan.admissions):
            self._computed[seq_index] = 0
            if not self.states:  # which must see every token
                # It has no chunk if an image has to wait for the next step.
                self._reused[seq_index] = starts.get(seq_index, 0) // self._block_size
        for seq_index, _, first, blocks in plan.new_blocks:
            self._complete[blocks[max(self._reused[seq_index] - first, 0) :]] = False
        return wanted

    def propose(self, plan: StepPlan, selected: list[Drafted]) -> list[Drafted]:
        """With the large model's noise. A sequence that is too far behind only catches up."""
        budget, chunks, ready = self._budget, list[Chunk](), list[Drafted]()
        for d in selected:
            if budget:
                chunks.append(self._catch_up(d.seq_index, d.start, budget))
                budget -= chunks[-1][2]
                if self._computed[d.seq_index] == d.start:
                    ready.append(d)
        self._advance(chunks, len(ready))  # only the last can have fallen short
        for depth in range(1, max((d.count for d in ready), default=0)):
            chunks = [(d.seq_index, d.start + depth - 1, 1) for d in ready if depth < d.count]
            self._advance(chunks, len(chunks), depth)
        return ready

    def _catch_up(self, seq_index: int, length: int, budget: int) -> Chunk:
        size, blocks = self._block_size, self._table.block_tables[0, seq_index]
        start = min(self._computed[seq_index], length - 1)  # the last token's logits are needed
        while start // size < self._reused[seq_index] and self._complete[blocks[start // size]]:
            start += size - start % size
        end = self._computed[seq_index] = min(length, start + budget)
        self._complete[blocks[: end // size]] = True
        return seq_index, start, end - start

    def _advance(self, chunks: list[Chunk], drawing: int, drafts: int = 0) -> None:
        """Compute the chunks, and draw a token after each of the first `drawing`."""
        owners, starts, counts = zip(*chunks, strict=True)
        step = self._model.prepare(Chunks(owners, starts, counts), [drafts] * len(chunks))
        hidden, spans = self._model.run(step), step.packings[0].spans
        if drawing:
            sources, positions = spans.cu_seqlens[1 : drawing + 1] - 1, spans.key_counts[:drawing]
            seq_indices = np.array(owners[:drawing], np.int32)
            self._sampler.draw(hidden, Draws(sources, seq_indices, positions, {}))
        for seq_index, start, count in chunks:
            self._computed[seq_index] = start + count
