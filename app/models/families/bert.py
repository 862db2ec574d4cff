"""BERT, and the encoders that differ from it in little but their tensors' names."""

from dataclasses import replace

from ...errors import StartupError
from ...loading.model_config import ModelConfig
from ..encoder import EncoderSpec
from ..spec import MlpSpec, read_activation


def spec(config: ModelConfig) -> EncoderSpec:
    families = {"bert": _bert, "distilbert": _distilbert, "mpnet": _mpnet}
    return families.get(config.text("model_type"), _roberta)(config)


def _bert(config: ModelConfig) -> EncoderSpec:
    config.forbid("add_cross_attention")
    if (kind := config.text("position_embedding_type", default="absolute")) != "absolute":
        config.refuse("position_embedding_type", kind)
    width = config.size("hidden_size", "dim", default=768)
    heads = config.size("num_attention_heads", "n_heads", default=12)
    if width % heads:
        raise StartupError(f"config.json has a width of {width}, which {heads} heads cannot share.")
    return EncoderSpec(
        prefix="bert.",
        vocab_size=config.size("vocab_size", default=30522),
        positions=config.size("max_position_embeddings", default=512),
        token_types=config.size("type_vocab_size", default=2),
        hidden_size=width,
        heads=heads,
        layers=config.size("num_hidden_layers", "n_layers", default=12),
        norm_eps=config.number("layer_norm_eps", default=1e-12),
        layer="encoder.layer.{}.",
        qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
        out="attention.output.dense",
        norms=("attention.output.LayerNorm", "output.LayerNorm"),
        mlp=MlpSpec(
            up=("intermediate.dense",),
            down="output.dense",
            size=config.size("intermediate_size", "hidden_dim", default=3072),
            activation=read_activation(config, "hidden_act", "gelu"),
            bias=True,
        ),
        classifier=(("pooler.dense", "tanh"), ("classifier", "identity")),
        other_heads=("cls",),
    )


def _roberta(config: ModelConfig) -> EncoderSpec:
    """Also XLM-RoBERTa and CamemBERT."""
    return replace(
        _bert(config),
        prefix="roberta.",
        padding_id=int(config.number("pad_token_id", default=1)),
        classifier=(("classifier.dense", "tanh"), ("classifier.out_proj", "identity")),
        other_heads=("lm_head",),
    )


def _mpnet(config: ModelConfig) -> EncoderSpec:
    return replace(
        _roberta(config),
        prefix="mpnet.",
        padding_id=1,
        token_types=0,
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        out="attention.attn.o",
        norms=("attention.LayerNorm", "output.LayerNorm"),
        distance_buckets=config.size("relative_attention_num_buckets", default=32),
    )


def _distilbert(config: ModelConfig) -> EncoderSpec:
    base, activation = _bert(config), read_activation(config, "activation", "gelu")
    return replace(
        base,
        prefix="distilbert.",
        token_types=0,
        norm_eps=1e-12,
        layer="transformer.layer.{}.",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        out="attention.out_lin",
        norms=("sa_layer_norm", "output_layer_norm"),
        mlp=replace(base.mlp, up=("ffn.lin1",), down="ffn.lin2", activation=activation),
        classifier=(("pre_classifier", "relu"), ("classifier", "identity")),
        other_heads=("vocab_transform", "vocab_layer_norm", "vocab_projector", "pre_classifier"),
    )
