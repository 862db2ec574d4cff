"""Runs text through a decoder one layer at a time, and quantizes each layer as it passes.

Only one layer's matrices are in memory at once, so the model may be far larger than the device.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import StartupError
from ..loading.checkpoint import Checkpoint
from ..loading.quant.integers import gptq_tensors
from ..loading.weights import Weights
from ..models.batch import LayerCache, LayerState, pack
from ..models.decoder import Decoder, Layer
from ..models.layers.delta import GatedDeltaNet
from ..models.spec import AttentionSpec, DeltaSpec, MlpSpec, ModelSpec
from ..ops.base import Heads, Limits, Ops
from ..ops.recurrent import DeltaHeads, StateShape, StateSpans
from ..protocol import Progress
from ..sharding.group import Group
from ..sharding.layers import Linear, Outputs
from ..worker.storage import Storage
from .gptq import gptq

_SCORED_TOKENS = 256  # whose logits are in memory at once


class _Linear:
    """One or more stored modules that read the same input."""

    def __init__(self, weights: Weights, outputs: Sequence[Outputs], with_bias: bool) -> None:
        self.projections = list(dict.fromkeys(projection for projection, _ in outputs))
        self._weights, self._outputs, self._with_bias = weights, outputs, with_bias
        self._weight: Tensor | None = None
        self._hessian: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        assert self._weight is not None
        if self._hessian is not None:
            self._hessian.addmm_(x.T.float(), x.float())
        return F.linear(x, self._weight, self._bias).index_select(1, self._order)

    def load(self) -> None:
        weights, ops, modules = self._weights, self._weights.ops, self.projections
        self._weight = self._stored().to(ops.dtype)
        self._bias = None
        if self._with_bias:
            self._bias = torch.cat([weights.whole(f"{m.name}.bias", m.outputs) for m in modules])
        starts = dict(zip(modules, np.cumsum([0, *(m.outputs for m in modules)]), strict=False))
        order = [starts[module] + row for module, rows in self._outputs for row in rows]
        self._order = torch.tensor(order, device=ops.device)

    def listen(self) -> None:
        inputs = self.projections[0].inputs
        self._hessian = torch.zeros(inputs, inputs, device=self._weights.ops.device)

    def quantize(self, bits: int, group_size: int) -> dict[str, Tensor]:
        """Returns the tensors to store. From here on, the linear is the quantized one."""
        assert self._hessian is not None
        stored, tensors, start = self._stored().float(), dict[str, Tensor](), 0
        if not (self._hessian.isfinite().all() and stored.isfinite().all()):
            raise StartupError(
                f"The weights or inputs of {self.projections[0].name} are not finite; "
                "try --dtype float32."
            )
        size = stored.shape[1] if group_size == -1 else group_size
        matrix = gptq(stored, self._hessian, bits, size)
        self._weight, self._hessian = matrix.dequantize().to(self._weights.ops.dtype), None
        for module in self.projections:
            parts = gptq_tensors(matrix.select(slice(start, start + module.outputs)))
            tensors |= {f"{module.name}.{part}": tensor for part, tensor in parts.items()}
            start += module.outputs
        return tensors

    def unload(self) -> None:
        self._weight = None

    def _stored(self) -> Tensor:
        device = self._weights.ops.device
        return torch.cat([self._weights.matrix(module).to(device) for module in self.projections])


class _LazyWeights(Weights):
    def __init__(self, checkpoint: Checkpoint, ops: Ops, prefix: str) -> None:
        super().__init__(checkpoint, ops, Group(), lambda _: None, prefix)
        self.linears: list[_Linear] = []

    def linear(self, outputs: Sequence[Outputs], inputs: range, with_bias: bool) -> Linear:
        self.linears.append(_Linear(self, outputs, with_bias))
        return self.linears[-1]


@dataclass(frozen=True)
class Calibrated:
    tensors: dict[str, Tensor]  # named without the model's prefix
    perplexity_before: float
    perplexity_after: float


class Calibration:
    """Every text that it is given has `length` tokens."""

    def __init__(self, spec: ModelSpec, checkpoint: Checkpoint, ops: Ops, length: int) -> None:
        for layer in spec.layers:
            is_dense = isinstance(layer.feed_forward, MlpSpec) and not layer.side_experts
            is_plain = isinstance(layer.mixer, AttentionSpec) and layer.mixer.shares is None
            is_plain |= isinstance(layer.mixer, DeltaSpec)
            if not is_dense or not is_plain or spec.layer_embedding:
                raise StartupError(
                    "tailrace quantize does not take models with experts or latent attention, "
                    "a shared cache or embeddings for each layer; "
                    "serve this one with --quantize int8, nf4, fp4 or fp8."
                )
        weights = _LazyWeights(checkpoint, ops, spec.prefix)
        self._ops, self._linears = ops, weights.linears
        self._decoder = decoder = Decoder(spec, weights, length)
        self.projections = [module for each in self._linears for module in each.projections]

        blocks = -(-length // ops.block_size)
        origin, table = np.zeros(1, np.int32), np.arange(blocks, dtype=np.int32)[None]
        packing = pack(origin, origin, np.full(1, length, np.int32), table, ops.block_size)
        self._positions, slots = ops.upload(packing.spans.positions), ops.upload(packing.slots)
        caches: dict[Heads | DeltaHeads, LayerCache | LayerState] = {}  # like layers share one
        for heads in {layer.heads for layer in decoder.cached_layers}:
            attention = ops.attention(heads, Limits(length, 1, length))
            attention.plan(packing.spans)
            storage = Storage([heads], [0], ops.block_size, ops.dtype)
            shared = storage.layer(storage.allocate(blocks, ops.device), 0)
            caches[heads] = LayerCache(shared, slots, attention)
        for delta in set(decoder.recurrent_layers):
            shape = StateShape(delta, 1, 0, 1, length, parts=1, part_bytes=1024 * delta.line)
            count = (recurrence := ops.recurrence(shape)).blocks
            own = np.arange(count, dtype=np.int32)[None]
            recurrence.plan(StateSpans(packing.spans.cu_seqlens, origin, origin, origin, own))
            memory = torch.zeros(1, count, shape.part_bytes, dtype=torch.uint8, device=ops.device)
            caches[delta] = LayerState(memory, slots, recurrence, 0)
        mixers = [layer.mixer for layer in decoder.layers]
        kinds = (m.heads if isinstance(m, GatedDeltaNet) else m.cached.heads for m in mixers)
        self._caches = dict(zip(decoder.layers, (caches[kind] for kind in kinds), strict=True))

    def run(
        self,
        texts: Tensor,
        held_out: Tensor,
        bits: int,
        group_size: int,
        report: Callable[[Progress], None],
    ) -> Calibrated:
        """The texts are rows of token ids. Each layer learns from the quantized ones before it."""
        layers, tensors = self._decoder.layers, dict[str, Tensor]()
        states, before, after = self._embed(texts), self._embed(held_out), self._embed(held_out)
        per_layer = len(self._linears) // len(layers)
        for index, layer in enumerate(layers):
            report(Progress("Quantizing layers", index, len(layers)))
            linears = self._linears[index * per_layer : (index + 1) * per_layer]
            for linear in linears:
                linear.load()
            self._advance(before, layer)
            for linear in linears:
                linear.listen()
            for state in states:
                self._forward(state, layer)
            for linear in linears:
                tensors |= linear.quantize(bits, group_size)
            self._advance(states, layer)
            self._advance(after, layer)
            for linear in linears:
                linear.unload()
        report(Progress("Quantizing layers", len(layers), len(layers)))
        return Calibrated(
            tensors, self._perplexity(before, held_out), self._perplexity(after, held_out)
        )

    def _embed(self, texts: Tensor) -> list[Tensor]:
        """The first layer's inputs. They wait on the host."""
        positions = torch.arange(texts.shape[1], device=self._ops.device)
        return [self._decoder.embed(text, positions).cpu() for text in texts.to(self._ops.device)]

    def _advance(self, states: list[Tensor], layer: Layer) -> None:
        for state in states:
            state.copy_(self._forward(state, layer))

    def _forward(self, state: Tensor, layer: Layer) -> Tensor:
        x = state.to(self._ops.device, copy=True)
        return layer.total(*layer(x, None, self._positions, self._caches[layer]))

    def _perplexity(self, states: list[Tensor], texts: Tensor) -> float:
        device, losses = self._ops.device, []
        for state, text in zip(states, texts.to(device), strict=True):
            pieces = state[:-1].to(device).split(_SCORED_TOKENS)
            for rows, ids in zip(pieces, text[1:].split(_SCORED_TOKENS), strict=True):
                logits = self._decoder.logits(self._decoder.final_norm(rows, None)).float()
                losses.append(F.cross_entropy(logits, ids, reduction="none"))
        return float(torch.cat(losses).mean().exp())
