"""Mistral: Llama with a sliding window."""

from dataclasses import replace

from ...loading.model_config import ModelConfig
from ..spec import ModelSpec, read_windows
from . import llama

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}


def spec(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(_DEFAULTS)
    base = llama.spec(config)
    windows = read_windows(config, base.layers)
    return replace(base, qkv_bias=False, out_bias=False, mlp_bias=False, windows=windows)
