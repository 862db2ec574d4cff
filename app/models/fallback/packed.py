"""Batches a transformers model by plugging Tailrace's paged attention into it."""

from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from ...ops.base import Heads, Ops, Scoring
from ...ops.tiles import unroll
from ..base import CachedLayer
from ..batch import Batch
from .common import TransformersModel, logit_counts

_NAME = "tailrace"
_UNSUPPORTED_ARGUMENTS = "softcap", "s_aux", "position_bias", "alibi"


class _UnsuitableError(Exception):
    """The model does something that the paged attention does not."""


def may_be_packed(module: Any) -> bool:
    """False for what shows only in long texts, and so would pass a trial run."""
    config = module.config.get_text_config()
    if getattr(config, "is_heterogeneous", False):  # the paged cache has one shape for all layers
        return False
    layer_types = set(getattr(config, "layer_types", None) or ())
    ropes = str(getattr(config, "rope_parameters", None))
    return (
        getattr(module, "_supports_attention_backend", False)
        and layer_types <= {"full_attention", "sliding_attention"}
        and "dynamic" not in ropes
        and "longrope" not in ropes
    )


class PackedModel(TransformersModel):
    def __init__(self, module: Any, ops: Ops) -> None:
        super().__init__(module, ops)
        config = self._config = module.config.get_text_config()
        query = config.num_attention_heads
        dim = getattr(config, "head_dim", None) or config.hidden_size // query
        heads = Heads(query, getattr(config, "num_key_value_heads", None) or query, dim)
        layers = range(config.num_hidden_layers)
        self.cached_layers = [CachedLayer(heads, self._configured_window(at)) for at in layers]
        transformers.AttentionInterface.register(_NAME, self._attend)

    def __call__(self, batch: Batch) -> Tensor:
        if self._module.config._attn_implementation != _NAME:
            self._module.set_attn_implementation(_NAME)
        counts = logit_counts(batch.chunks)
        chunks, offsets = unroll(counts)
        logits, _ = self._run(
            batch.token_ids,
            (np.cumsum(batch.chunks.counts) - counts)[chunks] + offsets,
            position_ids=batch.positions.long()[None],
            use_cache=False,
            tailrace_step=(batch.positions, zip(self.cached_layers, batch.caches, strict=True)),
        )
        return logits

    def _attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **arguments: Any
    ) -> tuple[Tensor, None]:
        """Called by transformers: [1, head, token, dim] in, [1, token, head, dim] out."""
        positions, layers = arguments["tailrace_step"]
        layer, (blocks, slots, attention, _) = next(layers)
        heads, count = layer.heads, query.shape[2]
        window = arguments.get("sliding_window") or 0
        shapes = [(1, size, count, heads.dim) for size in (heads.query, heads.kv, heads.kv)]
        if (
            mask is not None
            or [query.shape, key.shape, value.shape] != shapes
            or window != layer.window
            or any(arguments.get(name) is not None for name in _UNSUPPORTED_ARGUMENTS)
        ):
            raise _UnsuitableError
        qkv = torch.cat([query, key, value], 1)[0].transpose(0, 1).flatten(1).contiguous()
        queries = self._ops.rotate_and_cache(qkv.to(blocks.dtype), blocks, positions, slots)
        scoring = Scoring(float(arguments.get("scaling") or heads.dim**-0.5), window)
        return attention(queries, blocks, positions, scoring).view(1, count, -1, heads.dim), None

    def _configured_window(self, layer: int) -> int:
        """Some models apply their window through the mask alone."""
        types = getattr(self._config, "layer_types", None)
        slides = not types or types[layer] == "sliding_attention"
        return int((slides and getattr(self._config, "sliding_window", None)) or 0)
