"""RoPE's settings, where makers and users write more than transformers reads."""

import math
from functools import partial
from typing import Any

from ..errors import StartupError
from .model_config import ModelConfig

_UNSCALED_KEYS = "rope_theta", "partial_rotary_factor"


def unscaled_parameters(config: ModelConfig) -> dict[str, Any]:
    """What `rope_parameters` still decides when a `rope_scaling` has been added beside it."""
    saved = config.section("rope_parameters")
    return {key: saved.values[key] for key in _UNSCALED_KEYS if saved.has(key)}


def for_layer_type(config: ModelConfig, kind: str, theta: float) -> ModelConfig:
    """With the settings of that kind of layer. Scaling that names no kind is for full layers."""
    saved, added = config.section("rope_parameters"), config.section("rope_scaling")
    if _is_by_layer_type(added):
        saved, added = added, ModelConfig({})
    if _is_by_layer_type(saved):
        own = saved.section(kind).values
    else:
        own = saved.values if kind == "full_attention" else unscaled_parameters(config)
    scaling = added.values if kind == "full_attention" else None
    return config.with_values(
        {"rope_theta": theta, "rope_parameters": own, "rope_scaling": scaling}
    )


def named_rope_types(config: ModelConfig) -> set[str]:
    """Wherever they stand."""
    sections = [config.section("rope_parameters"), config.section("rope_scaling")]
    sections += [s.section(key) for s in sections if _is_by_layer_type(s) for key in s.values]
    return {section.text(key, default="") for section in sections for key in ("rope_type", "type")}


def _is_by_layer_type(rope: ModelConfig) -> bool:
    return any(isinstance(part, dict) for part in rope.values.values())


def rope_type(rope: ModelConfig) -> str:
    """Scaling that was added by hand may lack its type, or contradict the one that was there."""
    scales = rope.number("factor", default=1.0) != 1
    kind = rope.text("rope_type", "type", default=None if scales else "default")
    old = rope.text("type", default=kind)
    if old not in (kind, "mrope") and kind != "longrope":  # transformers renames these two itself
        raise StartupError(f"config.json sets rope_type to {kind!r} but type to {old!r}; drop one.")
    return kind


def yarn_gain(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def yarn_attention_factor(rope: ModelConfig, factor: float) -> float:
    """transformers takes `attention_factor`. vLLM multiplies the default by `attn_factor`."""
    gain = partial(yarn_gain, factor)
    strengths = rope.number("mscale", default=0.0), rope.number("mscale_all_dim", default=0.0)
    default = gain(strengths[0]) / gain(strengths[1]) if all(strengths) else gain(1)
    scaled = default if rope.flag("apply_yarn_scaling", default=True) else 1.0
    scaled *= rope.number("attn_factor", default=1.0)
    stated = rope.number("attention_factor", default=scaled)
    if scaled != default and not math.isclose(stated, scaled, rel_tol=1e-3):
        raise StartupError(
            f"config.json sets attention_factor to {stated:g}, but its attn_factor and "
            f"apply_yarn_scaling make it {scaled:g}; keep the one that is meant."
        )
    return stated
