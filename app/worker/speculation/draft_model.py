"""A small model that drafts for a large one. It runs only when drafts are wanted."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from ...kv_cache.storage import CacheLayout
from ...models.batch import Batch
from ...models.decoder import Decoder
from ...ops.base import Limits, Ops
from ...protocol import Progress, StepPlan
from ..graphs import Buckets, Pass
from ..rows import Rows
from ..sampler import Sampler

Chunk = tuple[int, int, int]  # row, start, count


class DraftModel:
    """Shares the large model's token table and block tables, and has a cache of its own."""

    def __init__(
        self, model: Decoder, ops: Ops, limits: Limits, table: Rows, sampler: Sampler
    ) -> None:
        self._model, self._ops, self._table, self._sampler = model, ops, table, sampler
        self._budget, heads = limits.tokens, model.heads
        self.layout = CacheLayout(
            model.cached_layers, heads.kv, ops.block_size, heads.dim, ops.dtype
        )
        self.allocate_cache(1)
        self._attention = ops.attention(heads, limits)
        sizes = Buckets(limits.tokens, ops.pads_rows)
        self._decode = Pass(self._run, ops, sizes, table.tokens)
        self._computed = [0] * limits.sequences  # each row's tokens in this model's cache
        self._reused = [0] * limits.sequences  # each row's blocks that came from a cached prefix

    def allocate_cache(self, num_blocks: int) -> None:
        self._cache = self.layout.allocate(num_blocks, self._ops.device)
        self._complete = np.zeros(num_blocks, bool)  # the blocks that this model has filled

    def capture_graphs(self, report: Callable[[Progress], None]) -> None:
        self._sampler.capture(self._decode.capture(report, "Capturing the draft model's graphs"))

    def update(self, plan: StepPlan) -> None:
        """Forget the rows and blocks that have changed hands."""
        starts = dict(zip(plan.rows, plan.starts, strict=True)) if plan.admissions else {}
        for row in (admission.row for admission in plan.admissions):
            self._computed[row], self._reused[row] = 0, starts[row] // self._ops.block_size
        for row, first, blocks in plan.new_blocks:
            self._complete[blocks if first else blocks[self._reused[row] :]] = False

    def rewind(self, row: int, confirmed: int) -> None:
        self._computed[row] = min(self._computed[row], confirmed)

    def draft(self, wanted: list[Chunk]) -> set[int]:
        """Write `count` drafts into each row from `start` on, with the large model's noise.

        Returns the rows that got theirs. The others are too far behind to catch up in one step.
        """
        budget, chunks, ready = self._budget, list[Chunk](), list[Chunk]()
        for row, length, count in wanted:
            if budget:
                chunks.append(self._catch_up(row, length, budget))
                budget -= chunks[-1][2]
                if self._computed[row] == length:
                    ready.append((row, length, count))
        self._advance(chunks, len(ready))  # only the last can have fallen short
        for depth in range(1, max((count for _, _, count in ready), default=0)):
            chunks = [(row, length + depth - 1, 1) for row, length, count in ready if depth < count]
            self._advance(chunks, len(chunks))
        return {row for row, _, _ in ready}

    def _catch_up(self, row: int, length: int, budget: int) -> Chunk:
        size, blocks = self._ops.block_size, self._table.block_tables[row]
        start = min(self._computed[row], length - 1)  # the last token's logits are needed
        while start // size < self._reused[row] and self._complete[blocks[start // size]]:
            start += size - start % size
        end = self._computed[row] = min(length, start + budget)
        self._complete[blocks[: end // size]] = True
        return row, start, end - start

    def _advance(self, chunks: list[Chunk], drawing: int) -> None:
        """Compute the chunks, and draw a token after each of the first `drawing`."""
        rows, starts, counts = map(list, zip(*chunks, strict=True))
        packing = self._table.pack(rows, starts, counts)
        self._attention.plan(packing.spans)
        hidden, spans = self._decode(packing), packing.spans
        if drawing:
            sources, lengths = spans.cu_seqlens[1 : drawing + 1] - 1, spans.key_counts[:drawing]
            self._sampler.draw(hidden, sources, np.array(rows[:drawing], np.int32), lengths, {})
        for row, start, count in chunks:
            self._computed[row] = start + count

    def _run(self, token_ids: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
        return self._model(Batch(token_ids, positions, slots, self._cache, self._attention))
