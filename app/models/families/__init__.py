"""One small file for each family: it translates config.json, and names the tensors."""

from collections.abc import Callable

from ...loading.model_config import ModelConfig
from ..spec import ModelSpec, T5Spec
from . import (
    bigcode,
    bloom,
    deepseek,
    falcon,
    glm,
    gpt2,
    gpt_oss,
    granite,
    llama,
    mistral,
    mixtral,
    neox,
    qwen,
    qwen_hybrid,
    t5,
)


def _gpt2_or_santacoder(config: ModelConfig) -> ModelSpec:
    """The first SantaCoder calls itself gpt2."""
    multi_query = bigcode.has_split_attention(config) or config.flag("multi_query")
    return bigcode.spec(config) if multi_query else gpt2.spec(config)


FAMILIES: dict[str, Callable[[ModelConfig], ModelSpec | T5Spec]] = {
    "bloom": bloom.spec,
    "deepseek_v3": deepseek.spec,
    "falcon": falcon.spec,
    "glm4_moe": glm.moe_spec,
    "glm4_moe_lite": glm.moe_lite_spec,
    "gpt2": _gpt2_or_santacoder,
    "gpt_bigcode": bigcode.spec,
    "gpt_neox": neox.spec,
    "gpt_oss": gpt_oss.spec,
    "granite": granite.dense_spec,
    "granitemoe": granite.moe_spec,
    "llama": llama.spec,
    "mistral": mistral.spec,
    "mixtral": mixtral.spec,
    "qwen2": qwen.qwen2_spec,
    "qwen3": qwen.qwen3_spec,
    "qwen3_5_moe_text": qwen_hybrid.moe_spec,
    "qwen3_5_text": qwen_hybrid.dense_spec,
    "qwen3_next": qwen_hybrid.next_spec,
    "qwen3_moe": qwen.qwen3_moe_spec,
    "RefinedWeb": falcon.spec,
    "RefinedWebModel": falcon.spec,
    "t5": t5.spec,
}
# Models with towers for images or sound, and their text model's type unless `text_config` has one.
WRAPPERS = {
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}


def read_spec(config: ModelConfig) -> ModelSpec | T5Spec | None:
    """None for a model that is left to transformers."""
    if text_type := WRAPPERS.get(config.text("model_type")):
        tied = {"tie_word_embeddings": True} if config.flag("tie_word_embeddings") else {}
        config = config.section("text_config").with_defaults({"model_type": text_type})
        config = config.with_values(tied)
    family = FAMILIES.get(config.text("model_type"))
    return family(config) if family else None
