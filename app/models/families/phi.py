"""Phi-3 and Phi-4: Llama with fused projections."""

from dataclasses import replace

from ...loading.model_config import ModelConfig
from ..spec import MlpSpec, ModelSpec, read_windows
from . import llama

_DEFAULTS = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}


def spec(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(_DEFAULTS)
    attention = llama.attention(config, partial_rope=True)
    attention = replace(attention, qkv=("self_attn.qkv_proj",), qkv_bias=False, out_bias=False)
    base = llama.model(config, attention, fused_mlp(config))
    return base.with_windows(read_windows(config, len(base.layers)))


def fused_mlp(config: ModelConfig) -> MlpSpec:
    return replace(llama.mlp(config), up=("mlp.gate_up_proj",), fused=True)
