"""BLOOM."""

from ...loading.model_config import ModelConfig
from ..spec import ModelSpec, TensorNames

NAMES = TensorNames(
    prefix="transformer.",
    embedding="word_embeddings",
    embedding_norm="word_embeddings_layernorm",
    final_norm="ln_f",
    layer="h.{}.",
    attention_norm="input_layernorm",
    qkv=("self_attention.query_key_value",),
    attention_out="self_attention.dense",
    mlp_norm="post_attention_layernorm",
    mlp_in=("mlp.dense_h_to_4h",),
    mlp_out="mlp.dense_4h_to_h",
)


def spec(config: ModelConfig) -> ModelSpec:
    config.forbid("apply_residual_connection_post_layernorm")
    width, heads = (
        config.size("n_embed", "hidden_size"),
        config.size("num_attention_heads", "n_head"),
    )
    return ModelSpec(
        names=NAMES,
        vocab_size=config.size("vocab_size"),
        max_positions=config.size("seq_length", default=2048),
        width=width,
        mlp_width=4 * width,
        layers=config.size("num_hidden_layers", "n_layer"),
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        norm="layer",
        norm_eps=config.number("layer_norm_epsilon", default=1e-5),
        activation="gelu_tanh",
        tied_head=config.flag("tie_word_embeddings", default=True),
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        alibi="alibi",
        qkv_interleaved=True,
    )
