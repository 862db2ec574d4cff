"""Llama, and the parts that the many models which copy it start from."""

from ...loading.model_config import ModelConfig
from ..positions import read_rope
from ..spec import (
    AttentionSpec,
    LatentAttentionSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    MoeSpec,
    TensorNames,
    read_activation,
)

NAMES = TensorNames(
    prefix="model.", embedding="embed_tokens", layer="layers.{}.", final_norm="norm"
)
QK_NORMS = "self_attn.q_norm", "self_attn.k_norm"


def spec(config: ModelConfig) -> ModelSpec:
    return model(config, attention(config), mlp(config, bias=config.flag("mlp_bias")))


def attention(config: ModelConfig, partial_rope: bool = False) -> AttentionSpec:
    heads = config.size("num_attention_heads")
    head_dim = config.size("head_dim", default=config.size("hidden_size") // heads)
    return AttentionSpec(
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        out="self_attn.o_proj",
        heads=heads,
        kv_heads=config.size("num_key_value_heads", default=heads),
        head_dim=head_dim,
        rope=read_rope(config, head_dim, partial_rope),
        qkv_bias=config.flag("attention_bias"),
        out_bias=config.flag("attention_bias"),
    )


def mlp(config: ModelConfig, bias: bool = False) -> MlpSpec:
    return MlpSpec(
        up=("mlp.gate_proj", "mlp.up_proj"),
        down="mlp.down_proj",
        size=config.size("intermediate_size"),
        activation=read_activation(config, "hidden_act", "silu"),
        bias=bias,
    )


def model(
    config: ModelConfig, mixer: AttentionSpec | LatentAttentionSpec, feed_forward: MlpSpec | MoeSpec
) -> ModelSpec:
    """With the same parts in every layer."""
    config.forbid("per_layer_config")
    if not config.flag("is_causal", default=True):  # a model for embeddings
        config.refuse("is_causal", False)
    length = config.size("max_position_embeddings", default=2048)
    return ModelSpec(
        names=NAMES,
        layers=[LayerSpec(mixer=mixer, feed_forward=feed_forward)]
        * config.size("num_hidden_layers"),
        vocab_size=config.size("vocab_size"),
        max_positions=max(length, mixer.rope.reach if mixer.rope else 0),
        hidden_size=config.size("hidden_size"),
        norm="rms",
        norm_eps=config.number("rms_norm_eps", default=1e-6),
        tied_head=config.flag("tie_word_embeddings"),
    )
