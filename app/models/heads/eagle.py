"""An EAGLE-3 head: a Llama layer over three of the model's layers, often with fewer tokens."""

import torch
from torch import Tensor

from ...errors import StartupError
from ...loading.weights import Weights
from ...sharding.layers import Projection, column_parallel
from ..decoder import Layer
from ..layers.norms import load_norm
from .base import DraftHead
from .eagle_spec import EagleSpec


class EagleHead(DraftHead):
    """Without an embedding or an `lm_head` of its own, it takes the large model's."""

    def __init__(self, own: EagleSpec, weights: Weights, max_len: int) -> None:
        spec, ops, self._own, self.taps = own.model, weights.ops, own, own.taps
        width, rope = spec.hidden_size, spec.layers[0].mixer.rope
        assert rope
        merge = Projection("fc", width, len(own.taps) * own.tap_width)
        self._merge = column_parallel(weights, [(merge, range(width))]) if own.taps else None
        layer = Layer(
            spec.layers[0], spec, weights, own.path, rope.table(max_len, ops.device), None
        )
        super().__init__(spec, ops, layer, own.draft_vocab_size)
        self._state_norm = load_norm(spec, weights, f"{own.path}hidden_norm")
        self._final_norm = load_norm(spec, weights, "norm")
        self._tap_norms = [
            load_norm(spec, weights, f"fc_norm.{index}", own.tap_width)
            for index in range(len(own.taps) * own.norms_each_tap)
        ]
        self._joint_norm = self._embedding = self._lm_head = None
        if own.norms_all_taps and own.taps:
            self._joint_norm = load_norm(spec, weights, "input_norm", merge.inputs)

        borrows = width == own.tap_width
        if weights.has("embed_tokens.weight") or not borrows:
            self._embedding = weights.embedding("embed_tokens", spec.vocab_size, width)
        if weights.has("lm_head.weight") or not borrows or own.draft_vocab_size < spec.vocab_size:
            self._lm_head = weights.vocabulary(
                "lm_head", "lm_head", own.draft_vocab_size, width, tied=True
            )
        self._token_ids = _token_ids(own, weights)
        for module in "verifier_norm", "verifier_lm_head", "fc":  # training may leave these unused
            weights.skip(module)

    def first_states(self, hidden: Tensor, tapped: list[Tensor]) -> Tensor:
        norm, tapped = self._ops.norm, tapped or [hidden]
        if (scale := self._own.state_scale) != 1:
            tapped = [x * scale for x in tapped]
        if not self._merge:
            return tapped[0]
        if self._tap_norms:
            tapped = [norm(x, None, n)[0] for x, n in zip(tapped, self._tap_norms, strict=True)]
        joined = torch.cat(tapped, 1)
        return self._merge(norm(joined, None, self._joint_norm)[0] if self._joint_norm else joined)

    def logits(self, hidden: Tensor) -> Tensor:
        """By the large model's ids, on which the sampling noise depends."""
        if not self._own.norms_output:
            hidden, _ = self._ops.norm(hidden, None, self._final_norm)
        logits = (self._lm_head or self.vocabulary).logits(hidden)
        if self._token_ids is None:
            return logits
        every = logits.new_full((len(logits), self.spec.vocab_size), -torch.inf)
        return every.index_copy_(1, self._token_ids, logits)

    def _read(self, token_ids: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        embedded = (self._embedding or self.vocabulary).embed(token_ids)
        embedded, _ = self._ops.norm(embedded, None, self._layer.mixer_norm)
        normed, _ = self._ops.norm(states, None, self._state_norm)
        return torch.cat([embedded, normed], 1), normed if self._own.norms_residual else states

    def _next_states(self, x: Tensor, residual: Tensor) -> Tensor:
        normed, total = self._ops.norm(x, residual, self._final_norm)
        return normed if self._own.norms_output else total


def _token_ids(own: EagleSpec, weights: Weights) -> Tensor | None:
    """Of the head's tokens, unless they are the model's.

    `d2t` holds how far each lies beyond its index, and `t2d` marks them among the model's.
    """
    size, vocab_size = own.draft_vocab_size, own.model.vocab_size
    marks = weights.raw("t2d").flatten() if weights.has("t2d") else None
    if size == vocab_size and not (weights.has("d2t") and weights.raw("d2t").any()):
        return None
    offsets = weights.raw("d2t")
    if offsets.shape != (size,) or offsets.is_floating_point():
        raise StartupError(f"its d2t must hold an integer for each of its {size} tokens.")
    ids = torch.arange(size) + offsets
    if ids.min() < 0 or ids.max() >= vocab_size or len(ids.unique()) < size:
        raise StartupError(f"its d2t must lead to different token ids below {vocab_size}.")
    if marks is not None and not marks.nonzero()[:, 0].equal(ids.sort().values):
        raise StartupError("its d2t and t2d name different tokens.")
    return ids.to(weights.ops.device)
