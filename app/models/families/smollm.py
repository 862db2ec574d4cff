"""SmolLM3: Llama in which some layers have no RoPE."""

from dataclasses import replace

from ...loading.model_config import ModelConfig
from ..spec import ModelSpec, read_windows
from . import llama

_DEFAULTS = {
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}


def spec(config: ModelConfig) -> ModelSpec:
    config = config.with_defaults(_DEFAULTS)
    layers, every = (
        config.size("num_hidden_layers"),
        config.size("no_rope_layer_interval", default=4),
    )
    # In spite of its name, the list has 1 for a layer with RoPE.
    rotates = config.values.get("no_rope_layers") or [(at + 1) % every for at in range(layers)]
    if not isinstance(rotates, list) or len(rotates) < layers:
        config.refuse("no_rope_layers", rotates)
    windows = read_windows(config, layers)
    if not config.has("layer_types"):
        slides = config.flag("use_sliding_window")
        windows = tuple(windows[at] if slides and not rotates[at] else 0 for at in range(layers))
    attention = llama.attention(config)
    mixers = [
        replace(attention, window=window, rope=attention.rope if has_rope else None)
        for window, has_rope in zip(windows, rotates, strict=False)
    ]
    return llama.spec(config).with_mixers(mixers)
