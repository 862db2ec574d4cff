"""DeepSeek V3: latent attention, and a sigmoid router over groups of experts."""

from collections.abc import Sequence
from dataclasses import replace

from ...loading.model_config import ModelConfig
from ...loading.rope_config import yarn_gain
from ...ops.experts import Routing
from ..positions import read_rope, rope_section
from ..spec import AttentionSpec, LatentAttentionSpec, ModelSpec, PredictionSpec
from . import llama, mixtral

_DEFAULTS = {
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "routed_scaling_factor": 2.5,
    "n_group": 8,
    "topk_group": 4,
    "first_k_dense_replace": 3,
}


def spec(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(_DEFAULTS)
    return model(config, latent_attention(config), first_layers(config))


def first_layers(config: ModelConfig) -> range:
    """The dense ones."""
    return range(int(config.number("first_k_dense_replace")))


def latent_attention(config: ModelConfig) -> LatentAttentionSpec:
    config = config.with_defaults({"rope_interleave": True})
    plain_dim, rotary_dim = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim")
    rope, scaling = read_rope(config, rotary_dim), rope_section(config)
    strength = scaling.number("mscale_all_dim", default=0.0)
    gain = yarn_gain(scaling.number("factor", default=1.0), strength)
    return LatentAttentionSpec(
        heads=config.size("num_attention_heads"),
        query_rank=config.size("q_lora_rank") if config.has("q_lora_rank") else 0,
        latent=config.size("kv_lora_rank"),
        plain_dim=plain_dim,
        rotary_dim=rotary_dim,
        value_dim=config.size("v_head_dim"),
        scale=(plain_dim + rotary_dim) ** -0.5 * gain**2,
        rope=rope,
        interleaved=config.flag("rope_interleave"),
        bias=config.flag("attention_bias"),
    )


def model(
    config: ModelConfig, mixer: AttentionSpec | LatentAttentionSpec, dense_layers: Sequence[int]
) -> ModelSpec:
    config = config.with_defaults({"norm_topk_prob": True, "n_shared_experts": 1})
    if (method := config.text("topk_method", default="noaux_tc")) != "noaux_tc":
        config.refuse("topk_method", method)
    if (frequency := config.size("moe_layer_freq", default=1)) != 1:
        config.refuse("moe_layer_freq", frequency)
    routing = Routing(
        top_k=config.size("num_experts_per_tok"),
        scores="sigmoid",
        normalize=config.flag("norm_topk_prob"),
        scale=config.number("routed_scaling_factor", default=1.0),
        groups=config.size("n_group", default=1),
        top_groups=config.size("topk_group", default=1),
    )
    size, mlp = config.size("moe_intermediate_size"), llama.mlp(config)
    shared = replace(
        mlp,
        up=("mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"),
        down="mlp.shared_experts.down_proj",
        size=size * int(config.number("n_shared_experts", default=0)),
    )
    moe = replace(
        mixtral.moe(config, size, routing),
        choice_bias="mlp.gate.e_score_correction_bias",
        shared=shared if shared.size else None,
    )
    sparse = llama.model(config, mixer, moe)
    path = sparse.names.layer.format(len(sparse.layers))
    prediction = PredictionSpec(
        layer=sparse.layers[-1],
        path=path,
        embedding_norm=f"{path}enorm",
        state_norm=f"{path}hnorm",
        merge=f"{path}eh_proj",
        final_norm=f"{path}shared_head.norm",
    )
    return replace(sparse.with_dense_layers(dense_layers, mlp), prediction=prediction)
