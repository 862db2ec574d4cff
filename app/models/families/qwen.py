"""Qwen2 is Llama with QKV biases; Qwen3 normalizes queries and keys instead."""

from dataclasses import replace

from ...loading.model_config import ModelConfig
from ..spec import ModelSpec, read_windows
from . import llama

_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096}


def _common(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(_DEFAULTS)
    base = replace(llama.spec(config), mlp_bias=False)
    if not config.flag("use_sliding_window"):
        return base
    first = int(config.number("max_window_layers", default=28))
    return replace(base, windows=read_windows(config, base.layers, first))


def qwen2_spec(config: ModelConfig) -> ModelSpec:
    return replace(_common(config), qkv_bias=True, out_bias=False)


def qwen3_spec(config: ModelConfig) -> ModelSpec:
    names = replace(llama.NAMES, qk_norms=("self_attn.q_norm", "self_attn.k_norm"))
    return replace(_common(config.with_defaults({"head_dim": 128})), names=names)
