"""A model wired to its cache, its attention and its graphs."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ..kv_cache.groups import Grouping
from ..kv_cache.storage import CacheLayout
from ..models.base import Model
from ..models.batch import Batch, Chunks, LayerCache, Packing
from ..ops.base import Attention, Heads, Limits, Ops
from ..protocol import Progress
from .graphs import Buckets, GraphRunner
from .tables import TokenTable


@dataclass(frozen=True)
class Prepared:
    """A step whose attention is planned. Only the latest can be run."""

    chunks: Chunks
    packings: list[Packing]  # for each cache group


class PagedModel:
    def __init__(
        self, model: Model, ops: Ops, limits: Limits, table: TokenTable, grouping: Grouping
    ) -> None:
        self.model, self._ops, self._table, self._grouping = model, ops, table, grouping
        self._groups = [group for group in grouping.groups if group.kind != "cross"]
        self.heads = model.cached_layers[0].heads if model.cached_layers else Heads(1, 1, 0)
        page = self.heads.kv, ops.block_size, self.heads.dim
        parts = 1 if self.heads.latent else 2
        self._layout = CacheLayout(grouping.layers_per_block, *page, ops.dtype, parts)
        self.block_bytes = self._layout.block_bytes + model.own_cache_bytes * ops.block_size
        self._attentions: list[Attention] = []
        if model.cached_layers:
            self._attentions = [ops.attention(self.heads, limits) for _ in self._groups]
        self.cross_attention = None
        if model.has_encoder:
            self.cross_attention = ops.attention(self.heads, limits, causal=False)
        self.buckets = Buckets(limits.tokens, ops.pads_rows and model.is_native)
        self._slot_names = [f"slots{group}" for group in range(len(self._groups))]
        padding = {"cells": 0, "positions": 0} | dict.fromkeys(self._slot_names, -1)
        self._graphs = GraphRunner(self._forward, ops, self.buckets, padding)
        self._chunks = Chunks()
        self.allocate_cache(1)  # enough for a trial step

    def allocate_cache(self, pool_size: int) -> None:
        parts = self._layout.allocate(pool_size, self._ops.device)
        self.cache = [parts[part] for _, part in self._grouping.places]  # for each layer

    def capture_graphs(self, report: Callable[[Progress], None], task: str) -> Tensor:
        """Returns the tensor that all hidden states start in from now on."""
        return self._graphs.capture(report, task)

    def prepare(self, chunks: Chunks) -> Prepared:
        packings = self._table.pack(chunks, self._groups)
        for attention, packing in zip(self._attentions, packings, strict=False):
            attention.plan(packing.spans)
        return Prepared(chunks, packings)

    def run(self, step: Prepared) -> Tensor:
        self._chunks, first = step.chunks, step.packings[0]
        inputs = {"cells": self._table.cells(first), "positions": first.spans.positions}
        for name, packing in zip(self._slot_names, step.packings, strict=True):
            inputs[name] = packing.slots
        return self._graphs(inputs)

    def _forward(self, cells: Tensor, positions: Tensor, **slots: Tensor) -> Tensor:
        caches = [
            LayerCache(blocks, slots[self._slot_names[group]], self._attentions[group])
            for blocks, (group, _) in zip(self.cache, self._grouping.places, strict=True)
        ]
        history = self._table.tokens
        # Start-up only compiles our kernels, while another library's code really runs.
        take = self._ops.take if self.model.is_native else Tensor.__getitem__
        token_ids = take(history.view(-1), cells)
        return self.model(
            Batch(token_ids, positions, caches, self.cross_attention, self._chunks, history)
        )
