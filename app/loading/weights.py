"""Copies this rank's share of a checkpoint to the device, and builds layers from it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, pairwise

import torch
from torch import Tensor

from ..ops.base import Norm, Ops
from ..ops.experts import ExpertActivation, Experts, Router
from ..ops.quantized import Quantized, stack
from ..protocol import Progress
from ..sharding.group import Group
from ..sharding.layers import Linear, Outputs, ParallelEmbedding, ParallelVocabulary, Projection
from ..sharding.partition import vocabulary_share
from .adapters import AdapterLoader
from .checkpoint import Checkpoint
from .experts import ExpertLayout, ExpertLoader, kept_dtype
from .inventory import Inventory, Untracked
from .quant.integers import awq_activation_scales
from .quant.rounding import round_to_nearest
from .quant.scheme import Scheme
from .quant.source import StoredLayer
from .transfer import Transfers, transfers

_NEVER_ROUNDED = "DenseReluDense.wo"  # T5's, whose inputs are huge


class Weights:
    def __init__(
        self,
        checkpoint: Checkpoint,
        ops: Ops,
        group: Group,
        report: Callable[[Progress], None],
        prefix: str = "",
        scheme: Scheme | None = None,
        inventory: Inventory | None = None,
    ) -> None:
        self.ops, self.group = ops, group
        self.bytes = 0
        self.adapters: AdapterLoader | None = None  # set it before any layer is built
        self._checkpoint, self._report, self._prefix = checkpoint, report, prefix
        self._scheme, self._inventory = scheme or Scheme(), inventory or Untracked()

    def each_layer(self, count: int, task: str = "Loading weights") -> Iterator[int]:
        for index in range(count):
            yield index
            self._report(Progress(task, index + 1, count))

    def has(self, name: str) -> bool:
        return self._checkpoint.resolve(name, self._prefix) in self._checkpoint.names

    def raw(self, name: str) -> Tensor:
        """Still on disk, in whatever shape and type it has there."""
        return self._checkpoint.raw(self._checkpoint.resolve(name, self._prefix))

    def whole(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self._join([self._stored(name, *shape)], dtype=dtype)

    def norm(self, name: str, width: int, eps: float, centered: bool = False) -> Norm:
        bias = self.whole(f"{name}.bias", width) if centered else None
        return Norm(self.whole(f"{name}.weight", width), bias, eps)

    def skip(self, module: str) -> None:
        """The checkpoint may hold this module, though the model has no use for it."""
        unread = self._checkpoint.unread
        unread -= {name for name in unread if f".{module}." in f".{name}"}
        if self.adapters:
            self.adapters.skip(module)

    def matrix(self, projection: Projection) -> Tensor:
        """[output, input], still on disk."""
        name = f"{projection.name}.weight"
        if projection.transposed:
            return self._stored(name, projection.inputs, projection.outputs).T
        return self._stored(name, projection.outputs, projection.inputs)

    def unquantized(self, projection: Projection) -> Tensor:
        """`matrix`, for a small one that must not be packed, however the checkpoint has it."""
        packed = self._read_quantized(projection)
        return packed.dequantize().cpu() if packed else self.matrix(projection)

    def load_matrix(self, matrix: Tensor) -> Tensor:
        return self._join([matrix], dtype=kept_dtype(self.ops, {matrix.dtype}))

    def experts(
        self,
        router: Router,
        layout: ExpertLayout,
        path: str,
        features: range,
        activation: ExpertActivation,
    ) -> Experts:
        """They give this rank's term of the output, which has the bias on rank 0 only."""
        reads = not self._inventory.checks_only
        loader = ExpertLoader(self._checkpoint, self.ops, self._prefix, self._scheme, reads)
        gate_up, down = loader.load(layout, path, router.weight.shape[1], features)
        down = replace(down, bias=None) if self.group.rank else down
        tensors = gate_up.weights, gate_up.bias, down.weights, down.bias
        self.bytes += sum(tensor.nbytes for tensor in tensors if isinstance(tensor, Tensor))
        experts = self.ops.experts(router, gate_up, down, activation)
        self.bytes += experts.bytes
        return self._inventory.add(f"the experts of {path}", experts)

    def linear(self, outputs: Sequence[Outputs], inputs: range, with_bias: bool) -> Linear:
        matrices, biases = list[Tensor | Quantized](), []
        for projection, parts in groupby(outputs, key=lambda part: part[0]):
            cuts = _merged([features for _, features in parts])
            matrices += self._cut(projection, cuts, slice(inputs.start, inputs.stop))
            if projection.bias:
                bias = self._stored(f"{projection.name}.bias", projection.outputs)
                biases += [bias[cut] for cut in cuts]
            elif with_bias:
                biases += [torch.zeros(projection.outputs)[cut] for cut in cuts]
        # Modules are usually quantized alike, and then make one matmul.
        breaks = [at for at in range(1, len(matrices)) if not _alike(*matrices[at - 1 : at + 1])]
        linears = [
            self._linear(matrices[start:stop], biases[start:stop] if with_bias else [])
            for start, stop in pairwise([0, *breaks, len(matrices)])
        ]
        linear = linears[0] if len(linears) == 1 else partial(_side_by_side, linears)
        self._inventory.add(outputs[0][0].name, linear)
        if self.adapters:
            linear = self.adapters.adapt(linear, outputs, inputs)
        return self._with_input_scales(linear, outputs[0][0], inputs)

    def per_head_linear(
        self, projection: Projection, matrix: Tensor, heads: list[range], transposed: bool = False
    ) -> Linear:
        """Each head has some outputs of the projection's `matrix`, or their transpose."""
        weight = torch.stack([matrix[head.start : head.stop] for head in heads])
        linear = self.ops.per_head_linear(self.load_matrix(weight.mT if transposed else weight))
        if self.adapters:
            return self.adapters.adapt_per_head(linear, projection, heads, transposed)
        return linear

    def vocabulary(
        self, embedding: str, head: str, size: int, width: int, tied: bool
    ) -> ParallelVocabulary:
        """A tied table may be stored under either name. Two that differ are not tied after all."""
        rows = vocabulary_share(size, self.group.size, self.group.rank)
        names, cut = [f"{embedding}.weight", f"{head}.weight"], slice(rows.start, rows.stop)
        packed_head = self._read_quantized(Projection(head, size, width))
        if packed_head:
            del names[1]
        elif tied:
            names = list(filter(self._was_sent, names)) or list(filter(self.has, names)) or names
        shards = [self._stored(name, size, width)[cut] for name in names]
        if tied and len(shards) == 2 and torch.equal(shards[0], shards[1]):
            del shards[1]
        table, *untied = (self._join_matrices([shard], len(rows)) for shard in shards)
        linear = self.ops.linear(untied[0], None) if untied else None
        if packed_head:
            linear = self._linear([packed_head.select(cut).padded(len(rows))], [])
        vocabulary = self.ops.vocabulary(self.group, size, table, linear)
        self._inventory.add(f"{embedding} and {head}", vocabulary)
        if adapters := self.adapters:
            adapters.check_base(embedding, self._stored(names[0], size, width))
            for module, name in (embedding, names[0]), (head, names[-1]):
                adapters.check_copies(module, self._stored(name, size, width))
            outputs = [(Projection(head, size, width), rows)]
            vocabulary.head = adapters.adapt(vocabulary.head, outputs, range(width))
            if adapters.adapts_embedding:
                outputs = [(Projection(embedding, width, size), range(width))]
                vocabulary.shard = adapters.adapt(vocabulary.shard, outputs, rows, lookup=True)
        return vocabulary

    def embedding(self, name: str, size: int, width: int) -> ParallelEmbedding:
        """A table that has no head."""
        rows, ops = vocabulary_share(size, self.group.size, self.group.rank), self.ops
        shard = self._stored(f"{name}.weight", size, width)[rows.start : rows.stop]
        table = self._inventory.add(name, self._join_matrices([shard], len(rows)))
        return ParallelEmbedding(self.group, size, lambda ids: ops.take(table, ids).to(ops.dtype))

    def _cut(
        self, projection: Projection, cuts: list[slice], columns: slice
    ) -> Sequence[Tensor | Quantized]:
        if stored := self._read_quantized(projection):
            return [stored.select(cut, columns) for cut in cuts]
        matrix, kind = self.matrix(projection), self._scheme.rounding
        if not kind or projection.name.endswith(_NEVER_ROUNDED):
            return [matrix[cut, columns] for cut in cuts]
        # Whole rows are rounded, so that the weights do not depend on the number of ranks.
        rounded = (round_to_nearest(matrix[cut], kind, self.ops.device) for cut in cuts)
        return [part.select(slice(None), columns) for part in rounded]

    def _read_quantized(self, projection: Projection) -> Quantized | None:
        layer = StoredLayer(projection, self._checkpoint, self._prefix, self.ops.device)
        return self._scheme.read(layer) if self._scheme.read else None

    def _with_input_scales(self, linear: Linear, projection: Projection, inputs: range) -> Linear:
        name = next(filter(self.has, awq_activation_scales(projection.name)), None)
        if not name:
            return linear
        scales = self._join([self._stored(name, projection.inputs)[inputs.start : inputs.stop]])
        return lambda x: linear(x / scales)

    def _linear(self, matrices: Sequence[Tensor | Quantized], biases: list[Tensor]) -> Linear:
        bias = self._join(biases) if biases else None
        if dense := [matrix for matrix in matrices if isinstance(matrix, Tensor)]:
            return self.ops.linear(self._join_matrices(dense), bias)
        packed = stack([matrix for matrix in matrices if isinstance(matrix, Quantized)])
        linear = self.ops.quantized_linear(packed, bias)
        self.bytes += linear.bytes
        if limit := self._scheme.input_limit:  # which also caps each token's scale
            return lambda x: linear(x.clamp(-limit, limit))
        return linear

    def _was_sent(self, name: str) -> bool:
        return self._checkpoint.resolve(name, self._prefix) in self._checkpoint.sent

    def _stored(self, name: str, *shape: int) -> Tensor:
        return self._checkpoint.tensor(self._checkpoint.resolve(name, self._prefix), *shape)

    def _join_matrices(self, parts: list[Tensor], rows: int | None = None) -> Tensor:
        """For large matrices, whose values no code reads while the model is built."""
        dtype = kept_dtype(self.ops, {part.dtype for part in parts})
        return self._join(parts, rows, dtype, self._load_large)

    def _load_large(self, stored: Tensor, out: Tensor) -> None:
        if self._inventory.checks_only:
            return
        if self._inventory.in_background and Transfers.takes(stored, out):
            transfers(out.device).upload(stored, out)
        else:
            self.ops.load(stored, out)

    def _join(
        self,
        parts: list[Tensor],
        rows: int | None = None,
        dtype: torch.dtype | None = None,
        load: Callable[[Tensor, Tensor], None] | None = None,
    ) -> Tensor:
        """Stack the parts on the device, with zeros below them up to `rows`."""
        rows = rows or sum(map(len, parts))
        joined = torch.empty(
            rows, *parts[0].shape[1:], dtype=dtype or self.ops.dtype, device=self.ops.device
        )
        filled = 0
        for part in parts:
            (load or self.ops.load)(part, joined[filled : filled + len(part)])
            filled += len(part)
        joined[filled:] = 0
        self.bytes += joined.nbytes
        return joined


def _alike(first: Tensor | Quantized, second: Tensor | Quantized) -> bool:
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return isinstance(first, Tensor) and isinstance(second, Tensor)
    return first.stacks_with(second)


def _side_by_side(linears: list[Linear], x: Tensor) -> Tensor:
    return torch.cat([linear(x) for linear in linears], 1)


def _merged(ranges: list[range]) -> list[slice]:
    """Join neighbours, so that a run of heads is one copy."""
    cuts: list[slice] = []
    for features in ranges:
        start, step = features.start, features.step
        adjoins = cuts and cuts[-1].stop == start and cuts[-1].step == step == 1
        cuts.append(slice(cuts.pop().start if adjoins else start, features.stop, step))
    return cuts
