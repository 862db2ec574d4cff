"""Mixtral: Mistral with experts. Also the keys that other models with experts share."""

from dataclasses import replace

from ...errors import StartupError
from ...loading.experts import ExpertLayout
from ...loading.model_config import ModelConfig
from ...ops.experts import Routing
from ..spec import ModelSpec, MoeSpec, read_activation, read_windows
from . import llama

_DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_experts_per_tok": 2,
}
_PUBLISHED = "block_sparse_moe"  # a state dict of transformers 5 has "mlp"


def spec(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(_DEFAULTS)
    module = _PUBLISHED if config.has_module(_PUBLISHED) else "mlp"
    each, base = f"{module}.experts.{{}}", moe(config, config.size("intermediate_size"))
    experts = replace(
        base.experts,
        separate=(f"{each}.w1", f"{each}.w3", f"{each}.w2"),
        fused=(f"{module}.experts.gate_up_proj", f"{module}.experts.down_proj"),
    )
    attention = replace(llama.attention(config), qkv_bias=False, out_bias=False)
    model = llama.model(config, attention, replace(base, router=f"{module}.gate", experts=experts))
    return model.with_windows(read_windows(config, len(model.layers)))


def moe(config: ModelConfig, size: int, routing: Routing | None = None) -> MoeSpec:
    """By default, the weights are a softmax over the chosen experts."""
    routing = routing or Routing(top_k=config.size("num_experts_per_tok"))
    for key in ("scoring_func", "score_function"):
        if (scores := config.text(key, default=routing.scores)) != routing.scores:
            config.refuse(key, scores)
    count = config.size("num_local_experts", "num_experts", "n_routed_experts")
    if count % routing.groups or (routing.groups > 1 and count < 2 * routing.groups):
        config.refuse(
            "n_group", routing.groups, f"it must split {count} experts into pairs or more"
        )
    if routing.top_groups > routing.groups:
        config.refuse("topk_group", routing.top_groups, "it cannot exceed n_group")
    if routing.top_k > (choices := count // routing.groups * routing.top_groups):
        raise StartupError(
            f"config.json sets num_experts_per_tok to {routing.top_k}, "
            f"but a token has only {choices} experts to choose from."
        )
    return MoeSpec(
        routing=routing,
        experts=ExpertLayout(count=count, size=size),
        activation=read_activation(config, "hidden_act", "silu"),
    )
