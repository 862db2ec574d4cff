"""What draft heads have in common, and the model that feeds one.

A head is one layer. At position i it reads a state, and the token at i + 1, and predicts the token
at i + 2. The state comes from the large model, or past that model's last token from the head.
"""

import copy
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from ...ops.base import Attention, Ops, Scoring, Spans
from ...ops.lora import AdaptedLinear
from ...sharding.layers import Linear, ParallelVocabulary
from ..base import Model
from ..batch import Batch
from ..decoder import Decoder, Layer
from ..layers.delta import GatedDeltaNet
from ..spec import ModelSpec


class DraftHead(Model):
    """Called with a batch that has `previous` states, it returns the next ones."""

    vocabulary: ParallelVocabulary  # the large model's, from `TappedDecoder`
    taps: tuple[int, ...] = ()  # it reads what the large model has after these numbers of layers

    def __init__(self, spec: ModelSpec, ops: Ops, layer: Layer, draft_vocab_size: int) -> None:
        self.spec, self.draft_vocab_size = spec, draft_vocab_size
        self._ops, self._layer = ops, layer
        assert not isinstance(layer.mixer, GatedDeltaNet)
        self.cached_layers = [layer.mixer.cached]

    @abstractmethod
    def first_states(self, hidden: Tensor, tapped: list[Tensor]) -> Tensor:
        """From the large model's last hidden states, and those at the `taps`."""

    @abstractmethod
    def _read(self, token_ids: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """The attention's input, and the residual."""

    @abstractmethod
    def _next_states(self, x: Tensor, residual: Tensor) -> Tensor:
        """From the layer's output."""

    def __call__(self, batch: Batch) -> Tensor:
        mixed, residual = self._attend(batch, batch.caches[0])
        return self._next_states(*self._layer.finish(mixed, residual, slots=batch.caches[0].slots))

    def fill_cache(self, batch: Batch) -> None:
        """Keys and values follow from the inputs alone, so attention and the MLP are left out."""
        cache = batch.caches[0]
        skipped = _NoAttention(self._ops, cache.attention.heads, cache.attention.limits, True)
        self._attend(batch, cache._replace(attention=skipped))

    def _attend(self, batch: Batch, cache: Any) -> tuple[Tensor, Tensor]:
        assert batch.previous is not None
        x, residual = self._read(batch.token_ids, batch.previous)
        return self._layer.mixer(x, batch.positions, cache), residual


class TappedDecoder(Model):
    """A decoder that leaves each token's id and state for its head."""

    def __init__(self, decoder: Decoder, head: DraftHead, max_tokens: int) -> None:
        self._decoder, self.head, ops = decoder, head, decoder.ops
        self.cached_layers, self.recurrent_layers = decoder.cached_layers, decoder.recurrent_layers
        shape = max_tokens, head.spec.hidden_size
        self.states = torch.zeros(shape, dtype=ops.dtype, device=ops.device)
        self.token_ids = torch.zeros(max_tokens, dtype=torch.int32, device=ops.device)
        head.vocabulary = shared = copy.copy(decoder.vocabulary)
        shared.shard, shared.head = _without_adapters(shared.shard), _without_adapters(shared.head)

    def __call__(self, batch: Batch) -> Tensor:
        decoder, tapped = self._decoder, list[Tensor]()

        def tap(done: int, x: Tensor, residual: Tensor | None) -> None:
            if done in self.head.taps:  # a copy, since the next norm adds to it in place
                before = decoder.layers[done - 1]
                tapped.append(x.clone() if residual is None else before.output(x, residual))

        x, residual, _ = decoder.run_layers(batch, len(decoder.layers), tap)
        hidden = decoder.final_norm(x, residual)
        self.states[: len(hidden)] = self.head.first_states(hidden, tapped)
        self.token_ids[: len(hidden)] = batch.token_ids
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self._decoder.logits(hidden)


class _NoAttention(Attention):
    def plan(self, spans: Spans) -> None: ...

    def __call__(
        self, queries: Tensor, cache: Tensor, positions: Tensor, scoring: Scoring
    ) -> Tensor:
        return queries.new_empty(len(queries), self.heads.query * self.heads.value_dim)


def _without_adapters(linear: Linear) -> Linear:
    return linear.base if isinstance(linear, AdaptedLinear) else linear
