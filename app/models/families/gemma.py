"""Gemma 2 and 3: norms on both sides of each block, and mostly windows."""

from dataclasses import replace

from ...loading.model_config import ModelConfig
from ...loading.rope_config import for_layer_type
from ..spec import AttentionSpec, MlpSpec, ModelSpec, read_activation, read_layer_types
from . import llama

DEFAULTS = {  # published wrappers leave out whatever equals these
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
_GEMMA2_DEFAULTS = {
    "vocab_size": 256000,
    "max_position_embeddings": 8192,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}


def gemma2_spec(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(DEFAULTS | _GEMMA2_DEFAULTS)
    cap = config.number("attn_logit_softcapping", default=0.0)
    attention = replace(_attention(config), soft_cap=cap)
    mixers = [replace(attention, window=window) for window in read_layer_types(config, 2).windows]
    return replace(model(config, mixers), norm="offset_rms", overflows_float16=True)


def gemma3_spec(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(DEFAULTS | {"vocab_size": 262208})
    thetas = {
        "full_attention": config.number("rope_theta", default=1e6),
        "sliding_attention": config.number("rope_local_base_freq", default=1e4),
    }
    by_type = {kind: _attention(for_layer_type(config, kind, thetas[kind])) for kind in thetas}
    types = read_layer_types(config, config.size("sliding_window_pattern", default=6))
    mixers = [
        replace(by_type[kind], window=window, qk_norms=llama.QK_NORMS)
        for kind, window in zip(*types, strict=True)
    ]
    return replace(model(config, mixers), norm="offset_rms", overflows_float16=True)


def _attention(config: ModelConfig) -> AttentionSpec:
    return replace(llama.attention(config), scale=config.number("query_pre_attn_scalar") ** -0.5)


def mlp(config: ModelConfig) -> MlpSpec:
    activation = read_activation(config, "hidden_activation", "gelu_pytorch_tanh")
    return replace(llama.mlp(config.with_values({"hidden_act": None})), activation=activation)


def model(config: ModelConfig, mixers: list[AttentionSpec]) -> ModelSpec:
    if (both_ways := config.values.get("use_bidirectional_attention")) in (True, "all"):
        config.refuse("use_bidirectional_attention", both_ways, "use a causal language model")
    base = llama.model(config, mixers[0], mlp(config)).with_mixers(mixers)
    return replace(
        base,
        embedding_scale=base.hidden_size**0.5,
        logit_cap=config.number("final_logit_softcapping", default=0.0),
    ).with_layer_fields(
        feed_forward_norm="pre_feedforward_layernorm",
        output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    )
