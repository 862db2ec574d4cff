"""Falcon, also under the names it had before transformers knew it."""

from dataclasses import replace

from ...loading.model_config import ModelConfig
from ..positions import read_rope
from ..spec import AttentionSpec, LayerSpec, ModelSpec, read_activation
from . import bloom

_SEQUENTIAL = "input_layernorm", "post_attention_layernorm"
_ONE_NORM = "input_layernorm", None
_TWO_NORMS = "ln_attn", "ln_mlp"


def spec(config: ModelConfig) -> ModelSpec:
    width = config.size("hidden_size", "n_embed")
    heads = config.size("num_attention_heads", "n_head")
    bias, alibi = config.flag("bias"), config.flag("alibi")
    parallel = config.flag("parallel_attn", default=True)
    norms: tuple[str, str | None]
    if config.flag("new_decoder_architecture", default=config.text("model_type") == "RefinedWeb"):
        if not parallel:
            config.refuse("parallel_attn", parallel)
        kv_heads = config.size("num_kv_heads", "n_head_kv", default=heads)
        norms = _TWO_NORMS if config.size("num_ln_in_parallel_attn", default=2) == 2 else _ONE_NORM
    else:
        kv_heads = 1 if config.flag("multi_query", default=True) else heads
        norms = _ONE_NORM if parallel else _SEQUENTIAL
    rope = None if alibi else read_rope(config, width // heads)
    length = config.size("max_position_embeddings", default=2048)
    attention = AttentionSpec(
        qkv=("self_attention.query_key_value",),
        out="self_attention.dense",
        heads=heads,
        kv_heads=kv_heads,
        head_dim=width // heads,
        rope=rope,
        alibi="falcon" if alibi else None,
        qkv_bias=bias,
        out_bias=bias,
        qkv_interleaved=True,
    )
    size = config.size("ffn_hidden_size", default=4 * width)
    layer = LayerSpec(
        mixer=attention,
        feed_forward=bloom.mlp(size, read_activation(config, "activation", "gelu"), bias),
        mixer_norm=norms[0],
        feed_forward_norm=norms[1],
        parallel=parallel,
    )
    return ModelSpec(
        names=replace(bloom.NAMES, embedding_norm=None),
        layers=[layer] * config.size("num_hidden_layers", "n_layer"),
        vocab_size=config.size("vocab_size"),
        max_positions=max(length, rope.reach) if rope else length,
        hidden_size=width,
        norm="layer",
        norm_eps=config.number("layer_norm_epsilon", default=1e-5),
        tied_head=config.flag("tie_word_embeddings", default=True),
    )
