"""The one decoder-only transformer. A ModelSpec makes it any of the families."""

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
from .layers.mlp import Mlp
from .layers.moe import Moe
from .spec import AttentionSpec, DeltaSpec, LayerSpec, MlpSpec, ModelSpec


class Layer:
    """Its input is x + residual, and so is its output: the next norm adds them."""

    def __init__(
        self, spec: LayerSpec, model: ModelSpec, weights: Weights, path: str, rope: Tensor | None
    ) -> None:
        self._ops, self._group, self._parallel = weights.ops, weights.group, spec.parallel
        self.mixer_norm = _norm(model, weights, path + spec.mixer_norm)
        self.mixer: SelfAttention | LatentAttention | GatedDeltaNet
        if isinstance(spec.mixer, AttentionSpec):
            self.mixer = SelfAttention(spec.mixer, model, weights, path, rope)
        elif isinstance(spec.mixer, DeltaSpec):
            self.mixer = GatedDeltaNet(spec.mixer, model, weights, path)
        else:
            assert rope is not None
            self.mixer = LatentAttention(spec.mixer, model, weights, path, rope)
        name = spec.feed_forward_norm
        self._feed_forward_norm = _norm(model, weights, path + name) if name else None
        self._feed_forward: Mlp | Moe
        if isinstance(spec.feed_forward, MlpSpec):
            self._feed_forward = Mlp(spec.feed_forward, weights, path, model.hidden_size)
        else:
            self._feed_forward = Moe(spec.feed_forward, weights, path, model.hidden_size)

    def __call__(
        self, x: Tensor, residual: Tensor | None, positions: Tensor, cache: Any
    ) -> tuple[Tensor, Tensor]:
        """`cache` is a LayerCache or a LayerState, as the mixer needs."""
        x, residual = self._ops.norm(x, residual, self.mixer_norm)
        return self.finish(self.mixer(x, positions, cache), residual, x, cache.slots)

    def finish(
        self,
        mixed: Tensor,
        residual: Tensor,
        normed: Tensor | None = None,
        slots: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The part in which tokens no longer see each other.

        `normed` is what the mixer read, and `slots` tells experts which tokens are padding.
        """
        ops, all_reduce, norm = self._ops, self._group.sum, self._feed_forward_norm
        x = self.mixer.out(mixed)
        if self._parallel:
            if norm or normed is None:
                normed, _ = ops.norm(residual, None, norm or self.mixer_norm)
            return all_reduce(x + self._feed_forward(normed, slots)), residual
        assert norm
        x, residual = ops.norm(all_reduce(x), residual, norm)
        return all_reduce(self._feed_forward(x, slots)), residual


class Decoder(Model):
    def __init__(self, spec: ModelSpec, weights: Weights, max_len: int) -> None:
        names, self.ops = spec.names, weights.ops
        self._vocabulary = weights.vocabulary(
            names.embedding, names.head, spec.vocab_size, spec.hidden_size, spec.tied_head
        )
        self._embedding_scale = spec.embedding_scale
        self._position_embedding = self._embedding_norm = None
        if name := names.position_embedding:
            shape = spec.max_positions, spec.hidden_size
            self._position_embedding = weights.whole(f"{name}.weight", *shape)
        if name := names.embedding_norm:
            self._embedding_norm = _norm(spec, weights, name)
        ropes = {id(layer.mixer.rope): layer.mixer.rope for layer in spec.layers}
        tables = {key: rope.table(max_len, self.ops.device) for key, rope in ropes.items() if rope}
        self.layers = []
        for index in weights.each_layer(len(spec.layers)):
            layer, path = spec.layers[index], names.layer.format(index)
            self.layers.append(Layer(layer, spec, weights, path, tables.get(id(layer.mixer.rope))))
        self._final_norm = _norm(spec, weights, names.final_norm)
        if spec.logit_scale != 1:  # the norm applies it for free
            weight = self._final_norm.weight * spec.logit_scale
            self._final_norm = replace(self._final_norm, weight=weight)
        mixers = [layer.mixer for layer in self.layers]
        self.cached_layers = [m.cached for m in mixers if not isinstance(m, GatedDeltaNet)]
        self.recurrent_layers = [m.heads for m in mixers if isinstance(m, GatedDeltaNet)]

    def __call__(self, batch: Batch) -> Tensor:
        return self.final_norm(*self.run_layers(batch, len(self.layers)))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._vocabulary.logits(hidden)

    def embed(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        x = self._vocabulary.embed(token_ids)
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

    def run_layers(self, batch: Batch, count: int) -> tuple[Tensor, Tensor | None]:
        x, residual = self.embed(batch.token_ids, batch.positions), None
        for layer, cache in zip(self.layers[:count], self.caches(batch), strict=False):
            x, residual = layer(x, residual, batch.positions, cache)
        return x, residual

    def final_norm(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return self.ops.norm(x, residual, self._final_norm)[0]


class DeferredLastLayer(Model):
    """Stops after the last attention, since the rest matters only to tokens that need logits."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._last = decoder, decoder.layers[-1]
        self.cached_layers, self.recurrent_layers = decoder.cached_layers, decoder.recurrent_layers

    def __call__(self, batch: Batch) -> Tensor:
        x, residual = self._decoder.run_layers(batch, len(self._decoder.layers) - 1)
        x, residual = self._decoder.ops.norm(x, residual, self._last.mixer_norm)
        mixed = self._last.mixer(x, batch.positions, self._decoder.caches(batch)[-1])
        return torch.cat([mixed, residual], 1)

    def logits(self, hidden: Tensor) -> Tensor:
        mixed, residual = hidden.tensor_split([-len(self._last.mixer_norm.weight)], 1)
        output = self._last.finish(mixed.contiguous(), residual.contiguous())
        return self._decoder.logits(self._decoder.final_norm(*output))


def _norm(spec: ModelSpec, weights: Weights, name: str) -> Norm:
    return weights.norm(name, spec.hidden_size, spec.norm_eps, centered=spec.norm == "layer")
