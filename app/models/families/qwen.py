"""Qwen2 is Llama with QKV biases; Qwen3 normalizes queries and keys instead."""

from dataclasses import replace

from ...loading.model_config import ModelConfig
from ...ops.experts import Routing
from ..spec import AttentionSpec, ModelSpec, read_windows
from . import llama, mixtral

_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096}


def qwen2_spec(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(_DEFAULTS)
    return _model(config, replace(llama.attention(config), qkv_bias=True, out_bias=False))


def qwen3_spec(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(_DEFAULTS | {"head_dim": 128})
    return _model(config, replace(llama.attention(config), qk_norms=llama.QK_NORMS))


def qwen3_vl_spec(config: ModelConfig) -> ModelSpec:
    defaults = {"head_dim": 128, "max_position_embeddings": 128000, "rope_theta": 5e5}
    config = config.with_defaults(defaults | {"num_key_value_heads": 32})
    attention = replace(llama.attention(config), qk_norms=llama.QK_NORMS)
    return llama.model(config, attention, llama.mlp(config))


def qwen3_moe_spec(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(_DEFAULTS | {"num_key_value_heads": 4, "num_experts_per_tok": 8})
    slides = config.flag("use_sliding_window") and config.has("sliding_window")
    window = config.size("sliding_window") if slides else 0
    attention = replace(llama.attention(config), qk_norms=llama.QK_NORMS, window=window)
    top_k, normalize = config.size("num_experts_per_tok"), config.flag("norm_topk_prob")
    routing = Routing(top_k=top_k, normalize=normalize)
    moe = mixtral.moe(config, config.size("moe_intermediate_size"), routing)
    return with_dense_layers(config, llama.model(config, attention, moe))


def with_dense_layers(config: ModelConfig, base: ModelSpec) -> ModelSpec:
    step = config.size("decoder_sparse_step", default=1)
    if not isinstance(dense := config.values.get("mlp_only_layers") or [], list):
        config.refuse("mlp_only_layers", dense)
    dense = dense + [index for index in range(len(base.layers)) if (index + 1) % step]
    return base.with_dense_layers(dense, llama.mlp(config)) if dense else base


def _model(config: ModelConfig, attention: AttentionSpec) -> ModelSpec:
    base = llama.model(config, attention, llama.mlp(config))
    if not config.flag("use_sliding_window"):
        return base
    first = int(config.number("max_window_layers", default=28))
    return base.with_windows(read_windows(config, len(base.layers), first))
