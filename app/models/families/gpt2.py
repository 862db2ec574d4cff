"""GPT-2."""

from dataclasses import replace

from ...loading.model_config import ModelConfig
from ..spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec, TensorNames, read_activation

NAMES = TensorNames(
    prefix="transformer.",
    embedding="wte",
    position_embedding="wpe",
    final_norm="ln_f",
    layer="h.{}.",
)


def spec(config: ModelConfig) -> ModelSpec:
    attention, mlp = parts(config, "gelu_new")
    return model(config, attention, mlp, config.flag("scale_attn_by_inverse_layer_idx"))


def parts(config: ModelConfig, activation: str) -> tuple[AttentionSpec, MlpSpec]:
    width, heads = _hidden_size(config), config.size("num_attention_heads", "n_head", default=12)
    attention = AttentionSpec(
        qkv=("attn.c_attn",),
        out="attn.c_proj",
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        qkv_bias=True,
        out_bias=True,
        transposed=True,
    )
    mlp = MlpSpec(
        up=("mlp.c_fc",),
        down="mlp.c_proj",
        size=config.size("n_inner", default=4 * width),
        activation=read_activation(config, "activation_function", activation),
        bias=True,
        transposed=True,
    )
    return attention, mlp


def model(
    config: ModelConfig, attention: AttentionSpec, mlp: MlpSpec, scales_by_layer: bool
) -> ModelSpec:
    config.forbid("add_cross_attention")
    scale = attention.head_dim**-0.5 if config.flag("scale_attn_weights", default=True) else 1.0
    layers = [
        LayerSpec(
            mixer=replace(attention, scale=scale / (index + 1 if scales_by_layer else 1)),
            feed_forward=mlp,
            mixer_norm="ln_1",
            feed_forward_norm="ln_2",
        )
        for index in range(config.size("num_hidden_layers", "n_layer", default=12))
    ]
    return ModelSpec(
        names=NAMES,
        layers=layers,
        vocab_size=config.size("vocab_size", default=50257),
        max_positions=config.size("n_positions", "max_position_embeddings", default=1024),
        hidden_size=_hidden_size(config),
        norm="layer",
        norm_eps=config.number("layer_norm_epsilon", default=1e-5),
        tied_head=config.flag("tie_word_embeddings", default=True),
    )


def _hidden_size(config: ModelConfig) -> int:
    return config.size("n_embd", "hidden_size", default=768)
