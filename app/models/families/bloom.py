"""BLOOM."""

from ...loading.model_config import ModelConfig
from ...ops.base import Activation
from ..spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec, TensorNames

NAMES = TensorNames(
    prefix="transformer.",
    embedding="word_embeddings",
    embedding_norm="word_embeddings_layernorm",
    final_norm="ln_f",
    layer="h.{}.",
)


def spec(config: ModelConfig) -> ModelSpec:
    config.forbid("apply_residual_connection_post_layernorm")
    width = config.size("n_embed", "hidden_size")
    heads = config.size("num_attention_heads", "n_head")
    attention = AttentionSpec(
        qkv=("self_attention.query_key_value",),
        out="self_attention.dense",
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        alibi="alibi",
        qkv_bias=True,
        out_bias=True,
        qkv_interleaved=True,
    )
    layer = LayerSpec(mixer=attention, feed_forward=mlp(4 * width, "gelu_tanh"))
    return ModelSpec(
        names=NAMES,
        layers=[layer] * config.size("num_hidden_layers", "n_layer"),
        vocab_size=config.size("vocab_size"),
        max_positions=config.size("seq_length", default=2048),
        hidden_size=width,
        norm="layer",
        norm_eps=config.number("layer_norm_epsilon", default=1e-5),
        tied_head=config.flag("tie_word_embeddings", default=True),
    )


def mlp(size: int, activation: Activation, bias: bool = True) -> MlpSpec:
    """Falcon and GPT-NeoX have the same."""
    up, down = "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"
    return MlpSpec(up=(up,), down=down, size=size, activation=activation, bias=bias)
