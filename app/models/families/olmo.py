"""Olmo 3: norms come after each block rather than before it."""

from dataclasses import replace

from ...loading.model_config import ModelConfig
from ...loading.rope_config import for_layer_type
from ..spec import ModelSpec, read_layer_types
from . import llama

_DEFAULTS = {"sliding_window": 4096, "rms_norm_eps": 1e-5}


def spec(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(_DEFAULTS)
    types, theta = read_layer_types(config, 4), config.number("rope_theta", default=5e5)
    by_type = {k: llama.attention(for_layer_type(config, k, theta)) for k in set(types.kinds)}
    mixers = [
        replace(by_type[kind], window=window, qk_norms=llama.QK_NORMS, norms_span_heads=True)
        for kind, window in zip(*types, strict=True)
    ]
    base = llama.model(config, mixers[0], llama.mlp(config)).with_mixers(mixers)
    return base.with_layer_fields(
        mixer_norm=None,
        feed_forward_norm=None,
        output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    )
