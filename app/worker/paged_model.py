"""A model wired to its cache, its attention and its graphs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from ..kv_cache.groups import Grouping
from ..models.base import Model
from ..models.batch import Batch, Chunks, LayerCache, LayerState, Packing
from ..ops.base import Heads, Ints, Limits, Ops
from ..ops.recurrent import StateShape
from ..protocol import Progress
from .graphs import Buckets, GraphRunner
from .images import Images
from .states import States
from .storage import Storage
from .tables import TableView, TokenTable


@dataclass(frozen=True)
class Prepared:
    """A step whose attention is planned. Only the latest can be run."""

    chunks: Chunks
    packings: list[Packing]  # for each view of the block tables
    commits: Ints | None


class PagedModel:
    def __init__(
        self,
        model: Model,
        ops: Ops,
        limits: Limits,
        table: TokenTable,
        grouping: Grouping,
        drafts: int = 0,
        images: Images | None = None,
    ) -> None:
        """`grouping` is of the layers that share no cache. A sequence may have `drafts` at once."""
        self.model, self._ops, self._table = model, ops, table
        self._images, layers = images, model.cached_layers
        self.heads = layers[0].heads if layers else Heads(1, 1, 0)
        keepers = [at for at, layer in enumerate(layers) if layer.shares is None]
        self._stored = [  # each layer's place among the keepers
            keepers.index(at if layer.shares is None else layer.shares)
            for at, layer in enumerate(layers)
        ]
        kept = [layers[at].heads for at in keepers]
        self._storage = storage = Storage(kept, grouping.of_layer, ops.block_size, ops.cache_dtype)
        self.block_bytes = storage.block_bytes + model.own_cache_bytes * ops.block_size

        # Layers with the same view and heads share one plan.
        views = [
            TableView(group, grouping.groups[group].window, stride)
            for group, stride in zip(grouping.of_layer, storage.strides, strict=True)
        ]
        wanted = [
            (views[at], layer.heads, bool(images and images.encoder.tower.sees_ahead(layer)))
            for at, layer in zip(self._stored, layers, strict=True)
        ]
        plans = list(dict.fromkeys(wanted))
        self._plan_of_layer = list(map(plans.index, wanted))
        self._views = [view for view, _, _ in plans] or [TableView()]
        self._seeing_ahead = [at for at, (_, _, ahead) in enumerate(plans) if ahead]
        self._attentions = [ops.attention(heads, limits, model.is_causal) for _, heads, _ in plans]
        self.cross_attention = self.states = None
        if model.has_encoder:
            self.cross_attention = ops.attention(self.heads, limits, causal=False)
        if recurrent := model.recurrent_layers:
            step, pool = (limits.sequences, limits.tokens), (storage.parts, storage.part_bytes)
            shape = StateShape(recurrent[0], len(recurrent), drafts, *step, *pool)
            self.states = States(ops, shape, table.block_tables)

        self.buckets = Buckets(limits.tokens, ops.pads_rows and model.is_native)
        self._slot_names = [f"slots{view}" for view in range(len(self._views))]
        self.padding = {"cells": 0, "positions": 0} | dict.fromkeys(self._slot_names, -1)
        self.padding |= images.padding if images else {}
        self._graphs = GraphRunner(self._forward, ops, self.buckets, self.padding)
        self._chunks = Chunks()
        self.allocate_cache(1)  # enough for a trial step

    def allocate_cache(self, pool_size: int) -> None:
        self._memory = self._storage.allocate(pool_size, self._ops.device)
        self.cache = [self._storage.layer(self._memory, at) for at in self._stored]
        if self.states:
            self.states.attach(self._memory)

    def capture_graphs(self, report: Callable[[Progress], None], task: str) -> Tensor:
        """Returns the tensor that all hidden states start in from now on."""
        return self._graphs.capture(report, task)

    def prepare(self, chunks: Chunks, drafts: Sequence[int] = ()) -> Prepared:
        """`drafts` has how many of each sequence's last tokens may yet be rejected."""
        packings = self._table.pack(chunks, self._views)
        if self._images and self._seeing_ahead:
            last_keys = self._images.last_keys(chunks, packings[0])
            for at in self._seeing_ahead:
                spans = replace(packings[at].spans, last_keys=last_keys)
                packings[at] = replace(packings[at], spans=spans)
        for attention, packing in zip(self._attentions, packings, strict=False):
            attention.plan(packing.spans)
        commits = None
        if self.states:
            commits = self.states.plan(chunks, packings[0].spans.cu_seqlens, drafts)
        return Prepared(chunks, packings, commits)

    def run(self, step: Prepared) -> Tensor:
        return self._graphs(self.stage(step))

    def stage(self, step: Prepared) -> dict[str, Ints]:
        """The inputs that `padding` names, for a step that is sure to run."""
        self._chunks, first = step.chunks, step.packings[0]
        inputs = {"cells": self._table.cells(first), "positions": first.spans.positions}
        for name, packing in zip(self._slot_names, step.packings, strict=True):
            inputs[name] = packing.slots
        if self._images:
            inputs |= self._images.stage(step.chunks, first)
        if self.states and step.commits is not None:
            self.states.commit(step.commits)
        return inputs

    def _forward(self, **inputs: Tensor) -> Tensor:
        return self.model(self.batch(**inputs))

    def batch(self, cells: Tensor, positions: Tensor, **inputs: Tensor) -> Batch:
        """The device's side of `stage`."""
        images, rotary = self._images.read(inputs) if self._images else (None, None)
        caches = [
            LayerCache(blocks, inputs[self._slot_names[plan]], self._attentions[plan], rotary)
            for blocks, plan in zip(self.cache, self._plan_of_layer, strict=True)
        ]
        states = [
            LayerState(self._memory, inputs[self._slot_names[0]], self.states.recurrence, layer)
            for layer in range(len(self.model.recurrent_layers))
            if self.states
        ]
        history = self._table.tokens
        # Start-up only compiles our kernels, while another library's code really runs.
        take = self._ops.take if self.model.is_native else Tensor.__getitem__
        token_ids = take(history.view(-1), cells)
        cross, chunks = self.cross_attention, self._chunks
        return Batch(token_ids, positions, caches, cross, chunks, history, states, images)
