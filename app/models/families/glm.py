"""GLM-4's models with experts. They route as DeepSeek does, and the lite one attends as it does."""

from dataclasses import replace

from ...loading.model_config import ModelConfig
from ..spec import ModelSpec
from . import deepseek, llama

_DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "first_k_dense_replace": 1,
}
_LITE_DEFAULTS = {
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 768,
    "routed_scaling_factor": 1.8,
    "first_k_dense_replace": 1,
}


def moe_spec(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(_DEFAULTS)
    norms = ("self_attn.q_norm", "self_attn.k_norm") if config.flag("use_qk_norm") else None
    attention = llama.attention(config, partial_rope=True)
    attention = replace(attention, qk_norms=norms, out_bias=False)
    return deepseek.model(config, attention, deepseek.first_layers(config))


def moe_lite_spec(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(_LITE_DEFAULTS)
    dense = list(deepseek.first_layers(config))
    if types := config.values.get("mlp_layer_types"):
        if not isinstance(types, list) or any(kind not in ("dense", "sparse") for kind in types):
            config.refuse("mlp_layer_types", types)
        dense = [index for index, kind in enumerate(types) if kind == "dense"]
    return deepseek.model(config, deepseek.latent_attention(config), dense)
