"""Granite: Llama with four multipliers, and with or without experts."""

from dataclasses import replace

from ...loading.model_config import ModelConfig
from ..spec import MlpSpec, ModelSpec, MoeSpec
from . import llama, mixtral

_MODULE = "block_sparse_moe"


def dense_spec(config: ModelConfig) -> ModelSpec:
    return _model(config, llama.mlp(config, bias=config.flag("mlp_bias")))


def moe_spec(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults({"num_experts_per_tok": 2})
    moe = mixtral.moe(config, config.size("intermediate_size"))
    router = f"{_MODULE}.router.layer"
    fused = f"{_MODULE}.input_linear.weight", f"{_MODULE}.output_linear.weight"
    if not config.has_module(router):  # a state dict of transformers 5
        router = f"{_MODULE}.router"
        fused = f"{_MODULE}.experts.gate_up_proj", f"{_MODULE}.experts.down_proj"
    experts = replace(moe.experts, separate=None, fused=fused)
    return _model(config, replace(moe, router=router, experts=experts))


def _model(config: ModelConfig, feed_forward: MlpSpec | MoeSpec) -> ModelSpec:
    def multiplier(key: str) -> float:
        value = config.number(key, default=1.0)
        return value if value > 0 else config.refuse(key, value)

    attention = replace(llama.attention(config), scale=multiplier("attention_multiplier"))
    base = llama.model(config, attention, feed_forward)
    # Instead of multiplying what each block adds, the residual stream is kept divided by as much.
    # Only norms read it, and they see no difference if their epsilon follows.
    residual = multiplier("residual_multiplier")
    return replace(
        base,
        norm_eps=base.norm_eps / residual**2,
        embedding_scale=multiplier("embedding_multiplier") / residual,
        residual_scale=residual,
        logit_scale=1 / multiplier("logits_scaling"),
    )
