"""GPT-BigCode (SantaCoder, StarCoder): GPT-2, usually with one key/value head."""

from dataclasses import replace

from ...loading.model_config import ModelConfig
from ..spec import ModelSpec
from . import gpt2


def has_split_attention(config: ModelConfig) -> bool:
    return any(name.endswith("h.0.attn.kv_attn.weight") for name in config.tensor_names)


def spec(config: ModelConfig) -> ModelSpec:
    attention, mlp = gpt2.parts(config, "gelu_pytorch_tanh")
    kind, split = config.text("model_type"), has_split_attention(config)
    architectures = [kind, *(config.values.get("architectures") or ())]
    transposed = any(str(name).lower().startswith("gpt2") for name in architectures)
    attention = replace(
        attention,
        qkv=("attn.q_attn", "attn.kv_attn") if split else attention.qkv,
        kv_heads=1 if split or config.flag("multi_query", default=True) else attention.heads,
        qkv_interleaved=True,
        transposed=transposed,
    )
    # gpt_bigcode has no such option, unlike gpt2.
    scales_by_layer = kind == "gpt2" and config.flag("scale_attn_by_inverse_layer_idx")
    return gpt2.model(config, attention, replace(mlp, transposed=transposed), scales_by_layer)
