"""GPT-2."""

from ...loading.model_config import ModelConfig
from ..spec import ModelSpec, TensorNames, read_activation

NAMES = TensorNames(
    prefix="transformer.",
    embedding="wte",
    position_embedding="wpe",
    final_norm="ln_f",
    layer="h.{}.",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    mlp_in=("mlp.c_fc",),
    mlp_out="mlp.c_proj",
)


def spec(config: ModelConfig, activation: str = "gelu_new") -> ModelSpec:
    config.forbid("add_cross_attention")
    width = config.size("n_embd", "hidden_size", default=768)
    heads = config.size("num_attention_heads", "n_head", default=12)
    layers = config.size("num_hidden_layers", "n_layer", default=12)
    scale = (width // heads) ** -0.5 if config.flag("scale_attn_weights", default=True) else 1.0
    shrinks = config.flag("scale_attn_by_inverse_layer_idx")
    return ModelSpec(
        names=NAMES,
        vocab_size=config.size("vocab_size", default=50257),
        max_positions=config.size("n_positions", "max_position_embeddings", default=1024),
        width=width,
        mlp_width=config.size("n_inner", default=4 * width),
        layers=layers,
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        norm="layer",
        norm_eps=config.number("layer_norm_epsilon", default=1e-5),
        activation=read_activation(config, "activation_function", activation),
        tied_head=config.flag("tie_word_embeddings", default=True),
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        attention_scales=tuple(scale / (index + 1 if shrinks else 1) for index in range(layers)),
        transposed=True,
    )
