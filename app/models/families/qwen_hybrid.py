"""Qwen3-Next and Qwen3.5: mostly gated DeltaNet, with gated attention in every few layers."""

from dataclasses import replace

from ...errors import StartupError
from ...loading.model_config import ModelConfig
from ...ops.experts import Routing
from ...ops.recurrent import DeltaHeads
from ..spec import DeltaSpec, MlpSpec, ModelSpec, MoeSpec, PredictionSpec, read_activation
from . import llama, mixtral, qwen

_DEFAULTS = {
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 2,
    "partial_rotary_factor": 0.25,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def dense_spec(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(_DEFAULTS | {"num_key_value_heads": 4})
    return _model(config, llama.mlp(config))


def moe_spec(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(_DEFAULTS)
    return _model(
        config, _moe(config, Routing(top_k=config.size("num_experts_per_tok", default=8)))
    )


def next_spec(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(_DEFAULTS)
    if not config.number("num_experts", "num_local_experts", default=1):
        return _model(config, llama.mlp(config), interleaved=True)
    top_k = config.size("num_experts_per_tok", default=10)
    routing = Routing(top_k=top_k, normalize=config.flag("norm_topk_prob", default=True))
    model = _model(config, _moe(config, routing), interleaved=True)
    return qwen.with_dense_layers(config, model)


def _model(
    config: ModelConfig, feed_forward: MlpSpec | MoeSpec, interleaved: bool = False
) -> ModelSpec:
    """For text, all axes of Qwen3.5's RoPE have one position, so it is the usual one."""
    if not config.flag("attn_output_gate", default=True):
        config.refuse("attn_output_gate", False)
    attention = replace(
        llama.attention(config, partial_rope=True), qk_norms=llama.QK_NORMS, gated=True
    )
    base, delta = llama.model(config, attention, feed_forward), _delta(config, interleaved)
    layers = [
        replace(layer, mixer=delta) if recurrent else layer
        for layer, recurrent in zip(base.layers, _recurrent(config, len(base.layers)), strict=True)
    ]
    prediction = PredictionSpec(
        layer=base.layers[0],
        path="mtp.layers.0.",
        embedding_norm="mtp.pre_fc_norm_embedding",
        state_norm="mtp.pre_fc_norm_hidden",
        merge="mtp.fc",
        final_norm="mtp.norm",
    )
    return replace(base, layers=layers, norm="offset_rms", prediction=prediction)


def _recurrent(config: ModelConfig, count: int) -> list[bool]:
    """For each layer."""
    key, kinds = "layer_types", ("full_attention", "linear_attention")
    if types := config.values.get(key):
        if not isinstance(types, list) or len(types) != count or any(t not in kinds for t in types):
            config.refuse(key, types)
        recurrent = [kind == "linear_attention" for kind in types]
    else:
        interval = config.size(key := "full_attention_interval", default=4)
        recurrent = [(index + 1) % interval > 0 for index in range(count)]
    if all(recurrent):  # states are stored in the blocks of attention's cache
        config.refuse(key, types or interval, "at least one layer must have full attention")
    return recurrent


def _delta(config: ModelConfig, interleaved: bool) -> DeltaSpec:
    if read_activation(config, "hidden_act", "silu") != "silu":
        config.refuse("hidden_act", config.text("hidden_act"))
    if (gate := config.text("output_gate_type", default="silu")) not in ("silu", "swish"):
        config.refuse("output_gate_type", gate)
    heads = DeltaHeads(
        key=config.size("linear_num_key_heads", default=16),
        value=config.size("linear_num_value_heads", default=32),
        key_dim=config.size("linear_key_head_dim", default=128),
        value_dim=config.size("linear_value_head_dim", default=128),
        taps=config.size("linear_conv_kernel_dim", default=4),
    )
    if heads.value % heads.key:
        raise StartupError(
            f"config.json has {heads.value} linear value heads, "
            f"which is no multiple of its {heads.key} linear key heads."
        )
    if heads.taps < 2:
        config.refuse("linear_conv_kernel_dim", heads.taps)
    return DeltaSpec(heads=heads, interleaved=interleaved)


def _moe(config: ModelConfig, routing: Routing) -> MoeSpec:
    shared = MlpSpec(
        up=("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
        down="mlp.shared_expert.down_proj",
        size=config.size("shared_expert_intermediate_size"),
        activation="silu",
    )
    routed = mixtral.moe(config, config.size("moe_intermediate_size"), routing)
    return replace(routed, shared=shared, shared_gate="mlp.shared_expert_gate")
