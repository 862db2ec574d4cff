"""Mistral: Llama with a sliding window."""

from dataclasses import replace

from ...loading.model_config import ModelConfig
from ..spec import ModelSpec, read_windows
from . import llama

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}


def spec(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(_DEFAULTS)
    attention = replace(llama.attention(config), qkv_bias=False, out_bias=False)
    base = llama.model(config, attention, llama.mlp(config))
    return base.with_windows(read_windows(config, len(base.layers)))
