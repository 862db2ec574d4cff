"""Tiny checkpoints with gated DeltaNet layers."""

import json

import torch

from tests.support import tiny
from tests.support.variants import edit_tensors

TYPES = ["linear_attention", "full_attention", "linear_attention", "linear_attention"]
DENSE = tiny.LLAMA | {"num_hidden_layers": 4, "layer_types": TYPES, "head_dim": 32}
DENSE |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
DENSE |= {"linear_key_head_dim": 16, "linear_value_head_dim": 24}
SPARSE = DENSE | {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
SPARSE |= {"shared_expert_intermediate_size": 40}
NEXT = SPARSE | {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "layer_types": None}
NEXT |= {"linear_conv_kernel_dim": 3, "mlp_only_layers": [1], "norm_topk_prob": False}
HYBRIDS = {
    "qwen3_5": DENSE | {"attention_bias": True},
    "qwen3_5_text": DENSE | {"tie_word_embeddings": True, "linear_value_head_dim": 16},
    "qwen3_5_moe": SPARSE,
    "qwen3_5_moe_text": SPARSE,
    "qwen3_next": NEXT,
}


def random_hybrid(name, **changes):
    """Its states fade slowly, so that a wrong one shows for long."""
    model_type = name if name.endswith(("_text", "_next")) else f"{name}_text"
    model = tiny.random_model(model_type, **HYBRIDS[name] | changes)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if key.endswith("A_log"):
                parameter.uniform_(-6, 0)
            elif key.endswith("conv1d.weight"):
                parameter.mul_(3)
            elif key.endswith("norm.weight") and "linear_attn" not in key:
                parameter.sub_(1)
    return model


def save_hybrid(name, folder, **changes):
    """Returns the transformers model that the checkpoint must behave like."""
    model = random_hybrid(name, **changes)
    tiny.save(model, folder)
    if name != model.config.model_type:
        _as_published(name, folder, model)
    return model


def _as_published(name, folder, model):
    """Beside a vision tower and a layer that predicts further tokens, with fused experts."""
    tensors = {
        n.replace("model.", "model.language_model."): t for n, t in model.state_dict().items()
    }
    others = ["model.visual.patch_embed.proj.weight", "mtp.layers.0.input_layernorm.weight"]
    edit_tensors(folder, lambda _: tensors | {other: torch.ones(4) for other in others})
    text = json.loads((folder / "config.json").read_text())
    text["rope_parameters"] |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
    outer = {"model_type": name, "tie_word_embeddings": text.pop("tie_word_embeddings")}
    config = outer | {"text_config": text, "vision_config": {"model_type": name, "depth": 1}}
    (folder / "config.json").write_text(json.dumps(config))
