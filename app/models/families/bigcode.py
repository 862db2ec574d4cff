"""GPT-BigCode (SantaCoder, StarCoder): GPT-2, usually with one key/value head."""

from dataclasses import replace

from ...loading.model_config import ModelConfig
from ..spec import ModelSpec
from . import gpt2


def has_split_attention(config: ModelConfig) -> bool:
    return any(name.endswith("h.0.attn.kv_attn.weight") for name in config.tensor_names)


def spec(config: ModelConfig) -> ModelSpec:
    if config.text("model_type") == "gpt_bigcode":  # which has no such option, unlike gpt2
        plain = config.values | {"scale_attn_by_inverse_layer_idx": False}
        config = ModelConfig(plain, config.tensor_names)
    base, split = gpt2.spec(config, "gelu_pytorch_tanh"), has_split_attention(config)
    architectures = [config.text("model_type"), *(config.values.get("architectures") or ())]
    return replace(
        base,
        names=replace(base.names, qkv=("attn.q_attn", "attn.kv_attn")) if split else base.names,
        kv_heads=1 if split or config.flag("multi_query", default=True) else base.heads,
        qkv_interleaved=True,
        transposed=any(str(name).lower().startswith("gpt2") for name in architectures),
    )
