"""One small file for each family: it translates config.json, and names the tensors."""

from collections.abc import Callable

from ...loading.model_config import ModelConfig
from ...loading.rope_config import named_rope_types
from ..spec import ModelSpec, T5Spec
from . import (
    bigcode,
    bloom,
    deepseek,
    falcon,
    gemma,
    gemma4,
    glm,
    gpt2,
    gpt_oss,
    granite,
    llama,
    mistral,
    mixtral,
    neox,
    olmo,
    phi,
    qwen,
    qwen_hybrid,
    smollm,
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
    "gemma2": gemma.gemma2_spec,
    "gemma3_text": gemma.gemma3_spec,
    "gemma4_text": gemma4.spec,
    "glm4": glm.dense_spec,
    "glm4_moe": glm.moe_spec,
    "glm4_moe_lite": glm.moe_lite_spec,
    "gpt2": _gpt2_or_santacoder,
    "gpt_bigcode": bigcode.spec,
    "gpt_neox": neox.spec,
    "gpt_oss": gpt_oss.spec,
    "granite": granite.dense_spec,
    "granitemoe": granite.moe_spec,
    "llama": llama.spec,
    "ministral3": mistral.ministral3_spec,
    "mistral": mistral.spec,
    "mixtral": mixtral.spec,
    "olmo3": olmo.spec,
    "phi3": phi.spec,
    "qwen2": qwen.qwen2_spec,
    "qwen3": qwen.qwen3_spec,
    "qwen3_5_moe_text": qwen_hybrid.moe_spec,
    "qwen3_5_text": qwen_hybrid.dense_spec,
    "qwen3_next": qwen_hybrid.next_spec,
    "qwen3_moe": qwen.qwen3_moe_spec,
    "qwen3_vl_text": qwen.qwen3_vl_spec,
    "RefinedWeb": falcon.spec,
    "RefinedWebModel": falcon.spec,
    "smollm3": smollm.spec,
    "t5": t5.spec,
}
# Models with towers for images or sound, and their text model's type unless `text_config` has one.
WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "idefics3": "llama",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
}
# RoPE that changes with a sequence's length would outdate cached keys. transformers serves it for
# these families, and the others refuse it.
_MAY_FALL_BACK = {"gemma2", "gemma3_text", "gemma4_text", "glm4", "olmo3", "phi3", "smollm3"}
_MAY_FALL_BACK |= {"ministral3", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"}


def read_spec(config: ModelConfig) -> ModelSpec | T5Spec | None:
    """None for a model that is left to transformers."""
    if text_type := WRAPPERS.get(config.text("model_type")):
        tied = {"tie_word_embeddings": True} if config.flag("tie_word_embeddings") else {}
        config = config.section("text_config").with_defaults({"model_type": text_type})
        config = config.with_values(tied)
    model_type = config.text("model_type")
    by_length = {"dynamic", "longrope", "su", *(["yarn"] if model_type == "phi3" else [])}
    if model_type in _MAY_FALL_BACK and by_length & named_rope_types(config):
        return None
    return FAMILIES[model_type](config) if model_type in FAMILIES else None
