"""Qwen2 is Llama with QKV biases; Qwen3 normalizes queries and keys instead."""

from dataclasses import replace

from ...loading.model_config import ModelConfig
from ..spec import AttentionSpec, ModelSpec, read_windows
from . import llama

_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096}


def qwen2_spec(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(_DEFAULTS)
    return _model(config, replace(llama.attention(config), qkv_bias=True, out_bias=False))


def qwen3_spec(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(_DEFAULTS | {"head_dim": 128})
    norms = "self_attn.q_norm", "self_attn.k_norm"
    return _model(config, replace(llama.attention(config), qk_norms=norms))


def _model(config: ModelConfig, attention: AttentionSpec) -> ModelSpec:
    base = llama.model(config, attention, llama.mlp(config))
    if not config.flag("use_sliding_window"):
        return base
    first = int(config.number("max_window_layers", default=28))
    return base.with_windows(read_windows(config, len(base.layers), first))
