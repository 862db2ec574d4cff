"""Position encodings: rotary tables, ALiBi slopes and T5's distance buckets."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..loading.model_config import ModelConfig
from ..loading.rope_config import rope_type, unscaled_parameters, yarn_attention_factor


@dataclass(frozen=True)
class Rope:
    frequencies: Tensor  # radians per position, for each rotated pair
    magnitude: float = 1.0
    reach: int = 0  # the context length that scaling extends the model to, if it does
    # Queries grow by this much times log(1 + the whole periods before their position).
    query_growth: float = 0.0
    period: int = 1

    def query_gains(self, positions: int, device: torch.device) -> Tensor | None:
        if not self.query_growth:
            return None
        periods = torch.arange(positions, device=device) // self.period
        return 1 + self.query_growth * periods.float().log1p()

    def table(self, positions: int, device: torch.device) -> Tensor:
        """[position, cosines | sines], in float32."""
        steps = torch.arange(positions, dtype=torch.float32, device=device)
        angles = torch.outer(steps, self.frequencies.to(device))
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.magnitude


def rope_section(config: ModelConfig) -> ModelConfig:
    nested = config.values.get("rope_scaling") or config.values.get("rope_parameters") or {}
    if not isinstance(nested, dict) or any(isinstance(part, dict) for part in nested.values()):
        config.refuse("rope_scaling" if config.has("rope_scaling") else "rope_parameters", nested)
    return ModelConfig(nested)


def read_rope(config: ModelConfig, head_dim: int, partial: bool = False) -> Rope:
    """`partial` is for a family that can rotate just part of each head."""
    nested = rope_section(config)
    rope = ModelConfig(config.values | unscaled_parameters(config) | nested.values)
    if config.has(key := "original_max_position_embeddings"):  # the one outer key that wins
        rope.values[key] = config.values[key]
    share = rope.number("partial_rotary_factor", default=1.0)
    dims = int(head_dim * share)
    if dims % 2 or not 0 < dims <= head_dim or (share != 1 and not partial):
        config.refuse("partial_rotary_factor", share)
    theta = rope.number("rope_theta", default=10000.0)
    frequencies = 1.0 / theta ** (torch.arange(0, dims, 2).float() / dims)
    match kind := rope_type(nested):
        case "default":
            return Rope(frequencies)
        case "linear":
            # Vicuna-16k states its length here, and keeps Llama's in max_position_embeddings.
            reach = int(rope.number("max_sequence_length", default=0))
            return Rope(frequencies / rope.number("factor"), reach=reach)
        case "llama3":
            return _llama3(rope, frequencies)
        case "yarn":
            return _yarn(rope, frequencies, theta)
    config.refuse("rope_type", kind)


def read_proportional_rope(config: ModelConfig, head_dim: int) -> Rope:
    """A whole head's fastest pairs. The others stand still."""
    rope = ModelConfig(config.values | rope_section(config).values)
    share = rope.number("partial_rotary_factor", default=1.0)
    if not 0 < (pairs := int(share * head_dim // 2)) <= head_dim // 2:
        config.refuse("partial_rotary_factor", share)
    frequencies = 1.0 / rope.number("rope_theta") ** (torch.arange(pairs) * 2.0 / head_dim)
    return Rope(frequencies / rope.number("factor", default=1.0))


def _slow_down(frequencies: Tensor, factor: float, weight: Tensor) -> Tensor:
    """Divide by `factor` where the weight is 1, keep where it is 0, and blend in between."""
    weight = weight.clamp(0, 1)
    return frequencies / factor * weight + frequencies * (1 - weight)


def _trained_length(rope: ModelConfig) -> int:
    return rope.size("original_max_position_embeddings", "max_position_embeddings")


def _llama3(rope: ModelConfig, frequencies: Tensor) -> Rope:
    turns = _trained_length(rope) * frequencies / (2 * math.pi)
    few, many = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    return Rope(_slow_down(frequencies, rope.number("factor"), (many - turns) / (many - few)))


def _yarn(rope: ModelConfig, frequencies: Tensor, theta: float) -> Rope:
    pairs, trained = len(frequencies), _trained_length(rope)
    factor = rope.number("factor", default=rope.size("max_position_embeddings") / trained)

    def pair_with(turns: float) -> float:
        return pairs * math.log(trained / (2 * math.pi * turns), theta)

    first = pair_with(rope.number("beta_fast", default=32.0))
    last = pair_with(rope.number("beta_slow", default=1.0))
    if rope.flag("truncate", default=True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    weight = (torch.arange(pairs) - first) / (last - first or 1e-3)
    if (extrapolation := rope.number("extrapolation_factor", default=1.0)) != 1:
        if not 0 <= extrapolation < 1:
            rope.refuse("extrapolation_factor", extrapolation)
        weight = 1 - (1 - weight.clamp(0, 1)) * extrapolation
    magnitude = yarn_attention_factor(rope, factor)
    return Rope(_slow_down(frequencies, factor, weight), magnitude, int(trained * factor))


def alibi_slopes(heads: int) -> Tensor:
    """Heads beyond a power of two take every other slope of the next power's series."""
    power = 1 << (heads.bit_length() - 1)
    base = torch.tensor(2 ** (-8 / power)) ** torch.arange(1, power + 1)
    extra = torch.tensor(2 ** (-4 / power)) ** torch.arange(1, 2 * (heads - power) + 1, 2)
    return torch.cat([base, extra])


def distance_buckets(count: int, reach: int, both_ways: bool) -> Tensor:
    """T5's bucket for each key offset from -reach to reach: exact nearby, then logarithmic."""
    offsets = torch.arange(-reach, reach + 1)
    count //= 1 + both_ways
    distances, exact = offsets.abs() if both_ways else (-offsets).clamp(min=0), count // 2
    growth = (distances.clamp(min=1).float() / exact).log() / math.log(reach / exact)
    far = (exact + (growth * (count - exact)).long()).clamp(max=count - 1)
    return torch.where(distances < exact, distances, far) + (offsets > 0) * count * both_ways
