"""The one decoder-only transformer. A ModelSpec makes it any of the families."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..loading.weights import Weights
from ..ops.base import Norm
from .base import Model
from .batch import Batch
from .layers.attention import SelfAttention
from .layers.delta import GatedDeltaNet
from .layers.latent_attention import LatentAttention
from .layers.layer_embedding import EmbeddingGate, LayerEmbeddings
from .layers.mlp import Mlp
from .layers.moe import Moe
from .layers.norms import load_norm, unit_norm
from .layers.side_experts import SideExperts
from .spec import AttentionSpec, DeltaSpec, LayerSpec, MlpSpec, ModelSpec

Tap = Callable[[int, Tensor, Tensor | None], None]  # the layers done so far, x, the residual


class Layer:
    """Its input is x + residual, and so is its output: the next norm adds them."""

    def __init__(
        self,
        spec: LayerSpec,
        model: ModelSpec,
        weights: Weights,
        path: str,
        rope: Tensor | None,
        previous: "Layer | None",
    ) -> None:
        self._ops, self._group, self._spec = weights.ops, weights.group, spec
        self._unit = unit_norm(model, weights)

        def load(name: str | None) -> Norm:
            return load_norm(model, weights, path + name) if name else self._unit

        norm = load(spec.mixer_norm)
        self.mixer_norm = previous.followed_by(norm) if previous else norm
        self.mixer: SelfAttention | LatentAttention | GatedDeltaNet
        if isinstance(spec.mixer, AttentionSpec):
            self.mixer = SelfAttention(spec.mixer, model, weights, path, rope)
        elif isinstance(spec.mixer, DeltaSpec):
            self.mixer = GatedDeltaNet(spec.mixer, model, weights, path)
        else:
            assert rope is not None
            self.mixer = LatentAttention(spec.mixer, model, weights, path, rope)
        mixer_output = self._output = None
        if spec.output_norms:
            mixer_output, self._output = (load(name).weight for name in spec.output_norms)
        self._feed_forward_norm = replace(load(spec.feed_forward_norm), inner=mixer_output)
        self._feed_forward: Mlp | Moe
        if isinstance(spec.feed_forward, MlpSpec):
            self._feed_forward = Mlp(spec.feed_forward, weights, path, model.hidden_size)
        else:
            self._feed_forward = Moe(spec.feed_forward, weights, path, model.hidden_size)
        self._side_experts = self._embedding_gate = None
        if spec.side_experts:
            self._side_experts = SideExperts(spec.side_experts, model, weights, path)
        if model.layer_embedding:
            self._embedding_gate = EmbeddingGate(model.layer_embedding, model, weights, path)
            self._gate_input = replace(self._unit, inner=self._output)
            self._output = self._embedding_gate.output_norm.weight
        name = spec.output_scale
        self._scale = weights.whole(path + name, 1, dtype=torch.float32).item() if name else 1.0

    def followed_by(self, norm: Norm) -> Norm:
        """The norm that reads this layer's output also finishes it."""
        return replace(norm, inner=self._output, scale=self._scale)

    def total(self, x: Tensor, residual: Tensor) -> Tensor:
        """Its output as one tensor."""
        return self._ops.norm(x, residual, self.followed_by(self._unit))[1]

    def output(self, x: Tensor, residual: Tensor) -> Tensor:
        """`total`, with the residual left as it is."""
        return x + residual if self._output is None else self.total(x, residual.clone())

    def __call__(
        self,
        x: Tensor,
        residual: Tensor | None,
        positions: Tensor,
        cache: Any,
        embedding: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`cache` is a LayerCache or a LayerState, as the mixer needs."""
        x, residual = self.read(x, residual, self.mixer_norm)
        return self.finish(self.mixer(x, positions, cache), residual, embedding, x, cache.slots)

    def read(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        """A part's input, and the new residual."""
        normed, residual = self._ops.norm(x, residual, norm)
        return normed if self._spec.mixer_norm else residual, residual

    def finish(
        self,
        mixed: Tensor,
        residual: Tensor,
        embedding: Tensor | None = None,
        normed: Tensor | None = None,
        slots: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The part in which tokens no longer see each other.

        `normed` is what the mixer read, and `slots` tells experts which tokens are padding.
        """
        ops, all_reduce, norm = self._ops, self._group.sum, self._feed_forward_norm
        x = self.mixer.out(mixed)
        if self._spec.parallel:
            if (has_own := self._spec.feed_forward_norm) or normed is None:
                normed, _ = ops.norm(residual, None, norm if has_own else self.mixer_norm)
            return all_reduce(x + self._feed_forward(normed, slots)), residual
        x, residual = self.read(all_reduce(x), residual, norm)
        x = all_reduce(self._feed_forward(x, slots))
        if self._side_experts:
            x = self._side_experts(x, residual, slots)
        if self._embedding_gate:
            assert embedding is not None
            _, residual = ops.norm(x, residual, self._gate_input)
            x = self._embedding_gate(residual, embedding)
        return x, residual


class Decoder(Model):
    def __init__(self, spec: ModelSpec, weights: Weights, max_len: int) -> None:
        names, self.ops = spec.names, weights.ops
        self.vocabulary = weights.vocabulary(
            names.embedding, names.head, spec.vocab_size, spec.hidden_size, spec.tied_head
        )
        self._embedding_scale, self._logit_cap = spec.embedding_scale, spec.logit_cap
        self._position_embedding = self._embedding_norm = self._layer_embeddings = None
        self.layer_embedding_width = spec.layer_embedding.width if spec.layer_embedding else 0
        if spec.layer_embedding:
            self._layer_embeddings = LayerEmbeddings(spec.layer_embedding, spec, weights)
        if name := names.position_embedding:
            shape = spec.max_positions, spec.hidden_size
            self._position_embedding = weights.whole(f"{name}.weight", *shape)
        if name := names.embedding_norm:
            self._embedding_norm = load_norm(spec, weights, name)
        ropes = {id(layer.mixer.rope): layer.mixer.rope for layer in spec.layers}
        tables = {key: rope.table(max_len, self.ops.device) for key, rope in ropes.items() if rope}
        self.first_rope = next(iter(tables.values()), None)
        self.layers: list[Layer] = []
        for index in weights.each_layer(len(spec.layers)):
            layer, path = spec.layers[index], names.layer.format(index)
            rope, previous = tables.get(id(layer.mixer.rope)), self.layers[-1] if index else None
            self.layers.append(Layer(layer, spec, weights, path, rope, previous))
        self._final_norm = self.layers[-1].followed_by(load_norm(spec, weights, names.final_norm))
        if spec.logit_scale != 1:  # the norm applies it for free
            weight = self._final_norm.weight * spec.logit_scale
            self._final_norm = replace(self._final_norm, weight=weight)
        mixers = [layer.mixer for layer in self.layers]
        self.cached_layers = [m.cached for m in mixers if not isinstance(m, GatedDeltaNet)]
        self.recurrent_layers = [m.heads for m in mixers if isinstance(m, GatedDeltaNet)]

    def __call__(self, batch: Batch) -> Tensor:
        x, residual, _ = self.run_layers(batch, len(self.layers))
        return self.final_norm(x, residual)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.vocabulary.logits(hidden)
        return self.ops.soft_cap(logits, self._logit_cap) if self._logit_cap else logits

    def embed(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        x = self.vocabulary.embed(token_ids)
        if self._embedding_scale != 1:
            x = x * self._embedding_scale
        if self._position_embedding is not None:
            x = x + F.embedding(positions, self._position_embedding)
        return self.ops.norm(x, None, self._embedding_norm)[0] if self._embedding_norm else x

    def caches(self, batch: Batch) -> list[Any]:
        """Each layer's LayerCache or LayerState."""
        caches, states = iter(batch.caches), iter(batch.states)
        recurrent = (isinstance(layer.mixer, GatedDeltaNet) for layer in self.layers)
        return [next(states) if has_state else next(caches) for has_state in recurrent]

    def run_layers(
        self, batch: Batch, count: int, tap: Tap = lambda *_: None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Returns x, the residual, and the last layer's own embedding if it has one."""
        x, residual = self.embed(batch.token_ids, batch.positions), None
        images = batch.images
        if images:
            x = torch.where(images.mask, images.embeddings[0], x)
        deepstack = list(images.embeddings[1:]) if images else []
        own: Sequence[Tensor | None] = [None] * len(self.layers)
        if self._layer_embeddings:
            ids = batch.token_ids
            ids = ids.masked_fill(images.mask[:, 0], images.stand_in_id) if images else ids
            own = self._layer_embeddings(ids, x)
        tap(0, x, residual)
        parts = zip(self.layers[:count], self.caches(batch), own, strict=False)
        for done, (layer, cache, embedding) in enumerate(parts, 1):
            x, residual = layer(x, residual, batch.positions, cache, embedding)
            if images and deepstack:
                x = torch.where(images.mask, x + deepstack.pop(0), x)
            tap(done, x, residual)
        return x, residual, own[-1]

    def final_norm(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return self.ops.norm(x, residual, self._final_norm)[0]


class DeferredLastLayer(Model):
    """Stops after the last attention, since the rest matters only to tokens that need logits."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._last = decoder, decoder.layers[-1]
        self._own_width = decoder.layer_embedding_width
        self.cached_layers, self.recurrent_layers = decoder.cached_layers, decoder.recurrent_layers

    def __call__(self, batch: Batch) -> Tensor:
        x, residual, own = self._decoder.run_layers(batch, len(self._decoder.layers) - 1)
        x, residual = self._last.read(x, residual, self._last.mixer_norm)
        mixed = self._last.mixer(x, batch.positions, self._decoder.caches(batch)[-1])
        return torch.cat([mixed, residual] if own is None else [mixed, own, residual], 1)

    def logits(self, hidden: Tensor) -> Tensor:
        width = len(self._last.mixer_norm.weight)
        mixed, own, residual = hidden.tensor_split([-width - self._own_width, -width], 1)
        output = self._last.finish(mixed.contiguous(), residual.contiguous(), own)
        return self._decoder.logits(self._decoder.final_norm(*output))
