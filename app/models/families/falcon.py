"""Falcon, also under the names it had before transformers knew it."""

from dataclasses import replace

from ...loading.model_config import ModelConfig
from ..positions import read_rope
from ..spec import ModelSpec, read_activation
from . import bloom

_SEQUENTIAL = replace(bloom.NAMES, embedding_norm=None)
_ONE_NORM = replace(_SEQUENTIAL, mlp_norm=None)
_TWO_NORMS = replace(_SEQUENTIAL, attention_norm="ln_attn", mlp_norm="ln_mlp")


def spec(config: ModelConfig) -> ModelSpec:
    width = config.size("hidden_size", "n_embed")
    heads = config.size("num_attention_heads", "n_head")
    bias, alibi = config.flag("bias"), config.flag("alibi")
    parallel = config.flag("parallel_attn", default=True)
    if config.flag("new_decoder_architecture", default=config.text("model_type") == "RefinedWeb"):
        if not parallel:
            config.refuse("parallel_attn", parallel)
        kv_heads = config.size("num_kv_heads", "n_head_kv", default=heads)
        names = _TWO_NORMS if config.size("num_ln_in_parallel_attn", default=2) == 2 else _ONE_NORM
    else:
        kv_heads = 1 if config.flag("multi_query", default=True) else heads
        names = _ONE_NORM if parallel else _SEQUENTIAL
    rope = None if alibi else read_rope(config, width // heads)
    length = config.size("max_position_embeddings", default=2048)
    return ModelSpec(
        names=names,
        vocab_size=config.size("vocab_size"),
        max_positions=max(length, rope.reach) if rope else length,
        width=width,
        mlp_width=config.size("ffn_hidden_size", default=4 * width),
        layers=config.size("num_hidden_layers", "n_layer"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=width // heads,
        norm="layer",
        norm_eps=config.number("layer_norm_epsilon", default=1e-5),
        activation=read_activation(config, "activation", "gelu"),
        tied_head=config.flag("tie_word_embeddings", default=True),
        qkv_bias=bias,
        out_bias=bias,
        mlp_bias=bias,
        parallel_residual=parallel,
        rope=rope,
        alibi="falcon" if alibi else None,
        qkv_interleaved=True,
    )
