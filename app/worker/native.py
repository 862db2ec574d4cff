"""Runners for Tailrace's own model code."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from torch import Tensor

from ..kv_cache.storage import CacheLayout
from ..models.batch import Batch, Packing
from ..models.decoder import Decoder
from ..models.t5 import T5
from ..ops.base import Attention, Limits, Ops
from ..protocol import Progress, StepPlan
from .graphs import Buckets, Pass
from .rows import TokenRows
from .runner import Forward, Runner


class DecoderRunner(Runner):
    def __init__(
        self,
        model: Decoder | T5,
        ops: Ops,
        limits: Limits,
        tokenizer_size: int,
        verified_rows: int = 0,
    ) -> None:
        super().__init__(ops, limits, model.predict, tokenizer_size)
        self._model, heads = model, model.heads
        self._layout = CacheLayout(
            model.cached_layers, heads.kv, ops.block_size, heads.dim, ops.dtype
        )
        self.block_bytes = self._layout.block_bytes
        self._cache = self._layout.allocate(1, ops.device)
        self._step_sizes = Buckets(limits.tokens, ops.pads_rows)
        self.row_counts = sorted({*self._step_sizes.sizes, *self.draw_sizes.sizes})
        # Attention takes its fast path for one decoding token a sequence, and drafts are more.
        self._attention_limits = replace(limits, sequences=max(limits.sequences, verified_rows))
        self._attention = ops.attention(heads, self._attention_limits)
        self._cross_attention: Attention | None = None
        self._decode = Pass(self._run_decoder, ops, self._step_sizes, self.table.tokens)

    def allocate_cache(self, num_blocks: int) -> None:
        self._cache = self._layout.allocate(num_blocks, self.ops.device)

    def capture_graphs(self, report: Callable[[Progress], None]) -> None:
        self._sampler.capture(self._decode.capture(report, "Capturing CUDA graphs"))

    def forward(self, plan: StepPlan) -> Forward:
        self.table.update(plan)
        packing = self.table.pack(plan.rows, plan.starts, plan.counts)
        self._attention.plan(packing.spans)
        self._before_decoding(plan, packing)
        return Forward(plan, self._decode(packing), packing.spans.cu_seqlens)

    def _before_decoding(self, plan: StepPlan, packing: Packing) -> None:
        """For a model with more to do."""

    def _run_decoder(self, token_ids: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
        batch = Batch(
            token_ids, positions, slots, self._cache, self._attention, self._cross_attention
        )
        return self._model(batch)


class EncoderDecoderRunner(DecoderRunner):
    """Encodes a sequence's source in the step that admits it."""

    reuses_prefixes = False  # the decoder's keys depend on the source

    def __init__(self, model: T5, ops: Ops, limits: Limits, tokenizer_size: int) -> None:
        super().__init__(model, ops, limits, tokenizer_size)
        self.decoder_start = model.decoder_start
        self._sources = TokenRows(ops, limits)
        self._source_lens = np.zeros(limits.sequences, np.int32)
        self._source_attention = ops.attention(model.heads, limits, causal=False)
        self._cross_attention = ops.attention(model.heads, limits, causal=False)

        def run_encoder(token_ids: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
            return model.encode(
                Batch(token_ids, positions, slots, self._cache, self._source_attention)
            )

        self._encode = Pass(run_encoder, ops, self._step_sizes, self._sources.tokens)

    def capture_graphs(self, report: Callable[[Progress], None]) -> None:
        super().capture_graphs(report)
        self._encode.capture(report, "Capturing the encoder's graphs")

    def _before_decoding(self, plan: StepPlan, packing: Packing) -> None:
        if plan.admissions:
            rows, sources = [a.row for a in plan.admissions], [a.source for a in plan.admissions]
            self._source_lens[rows] = lengths = list(map(len, sources))
            self._sources.set_tokens(rows, sources)
            for admission in plan.admissions:
                self._sources.set_blocks(admission.row, 0, admission.source_blocks)
            encoding = self._sources.pack(rows, [0] * len(rows), lengths)
            self._source_attention.plan(encoding.spans)
            self._encode(encoding)
        assert self._cross_attention
        self._cross_attention.plan(
            replace(
                packing.spans,
                key_counts=self._source_lens[plan.rows],
                block_tables=self._sources.block_tables[plan.rows],
            )
        )
