"""gpt-oss: experts with biases and a clamped activation, attention sinks, alternating windows."""

from dataclasses import replace

from ...loading.model_config import ModelConfig
from ...ops.experts import SWIGLU_ALPHA, SWIGLU_LIMIT
from ..spec import ModelSpec, read_windows
from . import llama, mixtral

_DEFAULTS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "attention_bias": True,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "num_experts_per_tok": 4,
}
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def spec(config: ModelConfig) -> ModelSpec:
    layers = config.size("num_hidden_layers")
    config = config.with_defaults(_DEFAULTS)
    if not config.has("rope_parameters") and not config.has("rope_scaling"):
        config.values["rope_parameters"] = _YARN
    if not config.has("layer_types"):
        config.values["layer_types"] = (["sliding_attention", "full_attention"] * layers)[:layers]
    for key, fixed in {"swiglu_limit": SWIGLU_LIMIT, "swiglu_alpha": SWIGLU_ALPHA}.items():
        if (value := config.number(key, default=fixed)) != fixed:
            config.refuse(key, value)
    base = mixtral.moe(config, config.size("intermediate_size"))
    moe = replace(
        base,
        router="mlp.router",
        router_bias="mlp.router.bias",
        experts=replace(base.experts, separate=None, interleaved=True, bias=True),
        activation="clamped_swiglu",
    )
    attention = replace(llama.attention(config), sinks="self_attn.sinks")
    return llama.model(config, attention, moe).with_windows(read_windows(config, layers))
