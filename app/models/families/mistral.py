"""Mistral: Llama with a sliding window. Ministral 3 also scales queries up with position."""

from dataclasses import replace

from ...loading.model_config import ModelConfig
from ..positions import rope_section
from ..spec import AttentionSpec, ModelSpec, read_windows
from . import llama

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
_MINISTRAL_DEFAULTS = {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
}
_MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def spec(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(_DEFAULTS)
    return _model(config, llama.attention(config))


def ministral3_spec(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(_MINISTRAL_DEFAULTS)
    if not config.has("rope_parameters") and not config.has("rope_scaling"):
        config.values["rope_parameters"] = _MINISTRAL_ROPE
    attention, scaling = llama.attention(config), rope_section(config)
    assert attention.rope
    if growth := scaling.number("llama_4_scaling_beta", default=0.0):
        period = scaling.size("original_max_position_embeddings")
        rope = replace(attention.rope, query_growth=growth, period=period)
        attention = replace(attention, rope=rope)
    return _model(config, attention)


def _model(config: ModelConfig, attention: AttentionSpec) -> ModelSpec:
    attention = replace(attention, qkv_bias=False, out_bias=False)
    base = llama.model(config, attention, llama.mlp(config))
    return base.with_windows(read_windows(config, len(base.layers)))
