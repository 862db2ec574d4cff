"""One small file for each family: it translates config.json, and names the tensors."""

from collections.abc import Callable

from ...loading.model_config import ModelConfig
from ..spec import ModelSpec, T5Spec
from . import bigcode, bloom, falcon, gpt2, llama, mistral, neox, qwen, t5


def _gpt2_or_santacoder(config: ModelConfig) -> ModelSpec:
    """The first SantaCoder calls itself gpt2."""
    multi_query = bigcode.has_split_attention(config) or config.flag("multi_query")
    return bigcode.spec(config) if multi_query else gpt2.spec(config)


FAMILIES: dict[str, Callable[[ModelConfig], ModelSpec | T5Spec]] = {
    "bloom": bloom.spec,
    "falcon": falcon.spec,
    "gpt2": _gpt2_or_santacoder,
    "gpt_bigcode": bigcode.spec,
    "gpt_neox": neox.spec,
    "llama": llama.spec,
    "mistral": mistral.spec,
    "qwen2": qwen.qwen2_spec,
    "qwen3": qwen.qwen3_spec,
    "RefinedWeb": falcon.spec,
    "RefinedWebModel": falcon.spec,
    "t5": t5.spec,
}
