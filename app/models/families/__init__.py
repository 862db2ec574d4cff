"""One small file for each family: it translates config.json, and names the tensors."""

from collections.abc import Callable

from ...errors import StartupError
from ..model_config import ModelConfig
from ..spec import ModelSpec
from . import gpt2, llama

FAMILIES: dict[str, Callable[[ModelConfig], ModelSpec]] = {
    "gpt2": gpt2.spec,
    "llama": llama.spec,
}


def read_spec(config: ModelConfig) -> ModelSpec:
    config.forbid("quantization_config", "pruned_heads")
    model_type = config.text("model_type")
    if model_type not in FAMILIES:
        raise StartupError(
            f"The model type {model_type!r} is not supported; these are: {', '.join(FAMILIES)}."
        )
    return FAMILIES[model_type](config)
