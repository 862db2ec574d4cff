"""Llama, and the many models that copy it."""

from ...loading.model_config import ModelConfig
from ..positions import read_rope
from ..spec import ModelSpec, TensorNames, read_activation

NAMES = TensorNames(
    prefix="model.",
    embedding="embed_tokens",
    final_norm="norm",
    layer="layers.{}.",
    attention_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_out="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    mlp_in=("mlp.gate_proj", "mlp.up_proj"),
    mlp_out="mlp.down_proj",
)


def spec(config: ModelConfig) -> ModelSpec:
    config.forbid("per_layer_config")
    if not config.flag("is_causal", default=True):  # a model for embeddings
        config.refuse("is_causal", False)
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    head_dim = config.size("head_dim", default=width // heads)
    rope = read_rope(config, head_dim)
    return ModelSpec(
        names=NAMES,
        vocab_size=config.size("vocab_size"),
        max_positions=max(config.size("max_position_embeddings", default=2048), rope.reach),
        width=width,
        mlp_width=config.size("intermediate_size"),
        layers=config.size("num_hidden_layers"),
        heads=heads,
        kv_heads=config.size("num_key_value_heads", default=heads),
        head_dim=head_dim,
        norm="rms",
        norm_eps=config.number("rms_norm_eps", default=1e-6),
        activation=read_activation(config, "hidden_act", "silu"),
        tied_head=config.flag("tie_word_embeddings"),
        qkv_bias=config.flag("attention_bias"),
        out_bias=config.flag("attention_bias"),
        mlp_bias=config.flag("mlp_bias"),
        rope=rope,
    )
