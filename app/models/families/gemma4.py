"""Gemma 4: global layers have heads of their own, and each size adds another part."""

from dataclasses import replace
from functools import cache
from typing import Any

from ...loading.experts import ExpertLayout
from ...loading.model_config import ModelConfig
from ...loading.rope_config import for_layer_type, rope_type
from ...ops.experts import Routing
from ..positions import read_proportional_rope, rope_section
from ..spec import AttentionSpec, LayerEmbeddingSpec, ModelSpec, MoeSpec, read_layer_types
from . import gemma, llama

_FULL = "full_attention"
_DEFAULTS = gemma.DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
}
_ROPE = {_FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}


def spec(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(_DEFAULTS)
    if not config.has("rope_parameters"):
        config.values["rope_parameters"] = _ROPE
    mixers, mlp = _mixers(config), gemma.mlp(config)
    base = gemma.model(config.with_values({"per_layer_config": None}), mixers).with_layer_fields(
        output_scale="layer_scalar",
        side_experts=_experts(config) if config.flag("enable_moe_block") else None,
    )
    if config.flag("use_double_wide_mlp"):
        sharers = [index for index, mixer in enumerate(mixers) if mixer.shares is not None]
        base = base.with_dense_layers(sharers, replace(mlp, size=2 * mlp.size))
    if not config.number("hidden_size_per_layer_input", default=0):
        return base
    if (rows := config.size("vocab_size_per_layer_input", default=262144)) < base.vocab_size:
        config.refuse("vocab_size_per_layer_input", rows, "it must reach vocab_size")
    width = config.size("hidden_size_per_layer_input")
    embedding = LayerEmbeddingSpec(vocab_size=rows, width=width, activation=mlp.activation)
    return replace(base, layer_embedding=embedding)


def _mixers(config: ModelConfig) -> list[AttentionSpec]:
    """The last layers may read the cache of the latest one of their type that has its own."""
    kinds, windows = read_layer_types(config, 6)
    kinds[-1], windows[-1] = _FULL, 0
    shared = int(config.number("num_kv_shared_layers", default=0))
    keepers = {kind: index for index, kind in enumerate(kinds[: max(len(kinds) - shared, 0)])}

    @cache  # so that like layers share a RoPE table
    def attention(kind: str, *sizes: tuple[str, Any]) -> AttentionSpec:
        return _attention(config.with_values(dict(sizes)), kind)

    mixers = []
    for index, (kind, window) in enumerate(zip(kinds, windows, strict=True)):
        if kind not in keepers:
            config.refuse("num_kv_shared_layers", shared, f"no {kind} layer would have a cache")
        mixer = attention(kind, *_own_sizes(config, index, kind).items())
        shares = keepers[kind] if index > keepers[kind] else None
        mixers.append(replace(mixer, window=window, shares=shares))
    return mixers


def _own_sizes(config: ModelConfig, index: int, kind: str) -> dict[str, int]:
    """Checkpoints as published have keys for all global layers. transformers lists each layer."""
    if "per_layer_config" in config.values:
        listed = config.section("per_layer_config")
        own = listed.section(next((key for key in listed.values if _is(key, index)), ""))
        for key in own.values.keys() - {"head_dim", "num_key_value_heads"}:
            own.refuse(key, own.values[key])
        return {key: own.size(key) for key in own.values}
    sizes = {"head_dim": config.size("global_head_dim", default=512)}
    if config.flag("attention_k_eq_v") and config.has("num_global_key_value_heads"):
        sizes["num_key_value_heads"] = config.size("num_global_key_value_heads")
    return sizes if kind == _FULL else {}


def _is(key: str, index: int) -> bool:
    return key.isdecimal() and int(key) == index


def _attention(config: ModelConfig, kind: str) -> AttentionSpec:
    config = for_layer_type(config, kind, 1e6 if kind == _FULL else 1e4)
    if rope_type(rope_section(config)) == "proportional":
        base = llama.attention(config.with_values({"rope_parameters": None, "rope_scaling": None}))
        base = replace(base, rope=read_proportional_rope(config, base.head_dim))
    else:
        base = llama.attention(config)
    if kind == _FULL and config.flag("attention_k_eq_v"):
        base = replace(base, qkv=(*base.qkv[:2], base.qkv[1]))
    assert base.rope
    # Proportional RoPE turns only the start of each half of a head, so those are loaded first.
    pairs, half = len(base.rope.frequencies), base.head_dim // 2
    order = (
        range(pairs),
        range(half, half + pairs),
        range(pairs, half),
        range(half + pairs, 2 * half),
    )
    return replace(
        base,
        scale=1.0,
        qk_norms=llama.QK_NORMS,
        value_norm=True,
        dim_order=order if pairs < half else (),
    )


def _experts(config: ModelConfig) -> MoeSpec:
    count, top_k = config.size("num_experts"), config.size("top_k_experts")
    if top_k > count:
        config.refuse("top_k_experts", top_k, "it cannot exceed num_experts")
    experts = ExpertLayout(
        count=count,
        size=config.size("moe_intermediate_size"),
        separate=("experts.{}.gate_proj", "experts.{}.up_proj", "experts.{}.down_proj"),
        fused=("experts.gate_up_proj", "experts.down_proj"),
    )
    return MoeSpec(
        routing=Routing(top_k=top_k),
        experts=experts,
        activation=gemma.mlp(config).activation,
        router="router.proj",
    )
