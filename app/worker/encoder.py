"""Encodes a sequence's source in the step that admits it, into the blocks of the cross group."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from torch import Tensor

from ..models.batch import Batch, Chunks, LayerCache
from ..models.t5 import T5
from ..ops.base import Limits, Ops
from ..protocol import Progress, StepPlan
from .adapters import Adapters
from .graphs import GraphRunner
from .paged_model import PagedModel, Prepared
from .tables import SequenceTable, TableView, TokenTable


class Encoder:
    def __init__(
        self,
        model: T5,
        decoder: PagedModel,
        ops: Ops,
        limits: Limits,
        table: SequenceTable,
        adapters: Adapters | None,
    ) -> None:
        self.decoder_start, self._adapters = model.decoder_start, adapters
        self._model, self._decoder, self._ops = model, decoder, ops
        self._sources = TokenTable(ops, limits, table.block_tables[-1:])
        self._lengths = np.zeros(limits.sequences, np.int32)
        self._attention = ops.attention(decoder.heads, limits, causal=False)
        padding = {"cells": 0, "positions": 0, "slots": -1}
        self._graphs = GraphRunner(self._forward, ops, decoder.buckets, padding)

    def capture_graphs(self, report: Callable[[Progress], None]) -> None:
        self._graphs.capture(report, "Capturing the encoder's graphs")

    def run(self, plan: StepPlan, step: Prepared) -> None:
        """Then the decoder's step can attend to its sources."""
        if plan.admissions:
            self._encode(
                [a.seq_index for a in plan.admissions], [a.source for a in plan.admissions]
            )
        assert self._decoder.cross_attention
        self._decoder.cross_attention.plan(
            replace(
                step.packings[0].spans,
                key_counts=self._lengths[plan.seq_indices],
                block_tables=self._sources.block_tables[0, plan.seq_indices],
            )
        )

    def _encode(self, seq_indices: list[int], sources: list[list[int]]) -> None:
        self._lengths[seq_indices] = lengths = list(map(len, sources))
        self._sources.set_tokens(seq_indices, sources)
        chunks = Chunks(seq_indices, [0] * len(sources), lengths)
        (packing,) = self._sources.pack(chunks, [TableView()])
        self._attention.plan(packing.spans)
        if self._adapters:
            self._adapters.plan_forward(packing.seq_indices)
        cells, positions = self._sources.cells(packing), packing.spans.positions
        self._graphs({"cells": cells, "positions": positions, "slots": packing.slots})

    def _forward(self, cells: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
        caches = [LayerCache(blocks, slots, self._attention) for blocks in self._decoder.cache]
        token_ids = self._ops.take(self._sources.tokens.view(-1), cells)
        return self._model.encode(Batch(token_ids, positions, caches))
