"""GLM-4. Those with experts route as DeepSeek does, and the lite one attends as it does."""

from dataclasses import replace

from ...loading.model_config import ModelConfig
from ..spec import ModelSpec
from . import deepseek, llama, phi

_DENSE_DEFAULTS = {
    "num_key_value_heads": 2,
    "head_dim": 128,
    "attention_bias": True,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1.5625e-7,
    "partial_rotary_factor": 0.5,
}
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


def dense_spec(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(_DENSE_DEFAULTS)
    attention = llama.attention(config, partial_rope=True)
    assert attention.rope
    rotary = 2 * len(attention.rope.frequencies)  # of which neighbours turn together
    order = range(0, rotary, 2), range(1, rotary, 2), range(rotary, attention.head_dim)
    attention = replace(attention, out_bias=False, dim_order=tuple(filter(None, order)))
    base = llama.model(config, attention, phi.fused_mlp(config))
    return base.with_layer_fields(output_norms=("post_self_attn_layernorm", "post_mlp_layernorm"))


def moe_spec(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(_DEFAULTS)
    norms = llama.QK_NORMS if config.flag("use_qk_norm") else None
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
