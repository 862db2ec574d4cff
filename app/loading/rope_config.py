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
