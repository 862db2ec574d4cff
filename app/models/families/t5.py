"""T5, T5 v1.1 and Flan-T5."""

from ...loading.model_config import ModelConfig
from ..spec import MlpSpec, T5Spec, read_activation


def spec(config: ModelConfig) -> T5Spec:
    kind, layers = config.text("feed_forward_proj", default="relu"), config.size("num_layers")
    activation = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    tied = config.flag("tie_word_embeddings", default=True)
    gated = config.flag("is_gated_act", default=kind.startswith("gated-"))
    mlp = MlpSpec(
        up=("DenseReluDense.wi_0", "DenseReluDense.wi_1") if gated else ("DenseReluDense.wi",),
        down="DenseReluDense.wo",
        size=config.size("d_ff"),
        activation=read_activation(config, "dense_act_fn", activation),
    )
    return T5Spec(
        vocab_size=config.size("vocab_size"),
        max_positions=config.size("n_positions", default=512),
        hidden_size=config.size("d_model"),
        mlp=mlp,
        encoder_layers=layers,
        decoder_layers=config.size("num_decoder_layers", default=layers),
        heads=config.size("num_heads"),
        head_dim=config.size("d_kv"),
        norm_eps=config.number("layer_norm_epsilon", default=1e-6),
        tied_head=tied,
        scales_output=config.flag("scale_decoder_outputs", default=tied),
        distance_buckets=config.size("relative_attention_num_buckets", default=32),
        max_distance=config.size("relative_attention_max_distance", default=128),
        decoder_start=int(config.number("decoder_start_token_id", "pad_token_id", default=0)),
    )
