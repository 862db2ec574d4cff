"""GPT-NeoX and Pythia."""

from dataclasses import replace

from ...loading.model_config import ModelConfig
from ..positions import read_rope
from ..spec import ModelSpec, TensorNames, read_activation

NAMES = TensorNames(
    prefix="gpt_neox.",
    embedding="embed_in",
    final_norm="final_layer_norm",
    head="embed_out",
    layer="layers.{}.",
    attention_norm="input_layernorm",
    qkv=("attention.query_key_value",),
    attention_out="attention.dense",
    mlp_norm="post_attention_layernorm",
    mlp_in=("mlp.dense_h_to_4h",),
    mlp_out="mlp.dense_4h_to_h",
)


def spec(config: ModelConfig) -> ModelSpec:
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    outer = {  # transformers reads these two under their old names only
        "rope_theta": config.number("rotary_emb_base", default=10000.0),
        "partial_rotary_factor": config.number("rotary_pct", default=0.25),
    }
    rope = read_rope(ModelConfig(config.values | outer), width // heads, partial=True)
    renamed = "lm_head.weight" in config.tensor_names  # as a state dict of transformers 5 has it
    return ModelSpec(
        names=replace(NAMES, head="lm_head") if renamed else NAMES,
        vocab_size=config.size("vocab_size"),
        max_positions=max(config.size("max_position_embeddings", default=2048), rope.reach),
        width=width,
        mlp_width=config.size("intermediate_size"),
        layers=config.size("num_hidden_layers"),
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        norm="layer",
        norm_eps=config.number("layer_norm_eps", default=1e-5),
        activation=read_activation(config, "hidden_act", "gelu"),
        tied_head=config.flag("tie_word_embeddings"),
        qkv_bias=config.flag("attention_bias", default=True),
        out_bias=config.flag("attention_bias", default=True),
        mlp_bias=True,
        parallel_residual=config.flag("use_parallel_residual", default=True),
        rope=rope,
        qkv_interleaved=True,
    )
