"""GPT-NeoX and Pythia."""

from dataclasses import replace

from ...loading.model_config import ModelConfig
from ..positions import read_rope
from ..spec import AttentionSpec, LayerSpec, ModelSpec, TensorNames, read_activation
from . import bloom

NAMES = TensorNames(
    prefix="gpt_neox.",
    embedding="embed_in",
    final_norm="final_layer_norm",
    head="embed_out",
    layer="layers.{}.",
)


def spec(config: ModelConfig) -> ModelSpec:
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    outer = {  # transformers reads these two under their old names only
        "rope_theta": config.number("rotary_emb_base", default=10000.0),
        "partial_rotary_factor": config.number("rotary_pct", default=0.25),
    }
    rope = read_rope(ModelConfig(config.values | outer), width // heads, partial=True)
    renamed = "lm_head.weight" in config.tensor_names  # as a state dict of transformers 5 has it
    bias = config.flag("attention_bias", default=True)
    attention = AttentionSpec(
        qkv=("attention.query_key_value",),
        out="attention.dense",
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        rope=rope,
        qkv_bias=bias,
        out_bias=bias,
        qkv_interleaved=True,
    )
    mlp = bloom.mlp(config.size("intermediate_size"), read_activation(config, "hidden_act", "gelu"))
    parallel = config.flag("use_parallel_residual", default=True)
    return ModelSpec(
        names=replace(NAMES, head="lm_head") if renamed else NAMES,
        layers=[LayerSpec(mixer=attention, feed_forward=mlp, parallel=parallel)]
        * config.size("num_hidden_layers"),
        vocab_size=config.size("vocab_size"),
        max_positions=max(config.size("max_position_embeddings", default=2048), rope.reach),
        hidden_size=width,
        norm="layer",
        norm_eps=config.number("layer_norm_eps", default=1e-5),
        tied_head=config.flag("tie_word_embeddings"),
    )
