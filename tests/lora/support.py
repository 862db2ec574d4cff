"""Random adapters, saved by PEFT."""

import copy
import warnings

import torch

from tailrace.protocol import NO_ADAPTER
from tests.support.variants import PROMPTS

PROMPT = PROMPTS[0][:70]
STYLES = [
    {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]},
    {
        "r": 19,
        "lora_alpha": 3,
        "use_rslora": True,
        "target_modules": "all-linear",
        "rank_pattern": {"k_proj": 1, r"^model\.layers\.0\.mlp\.up_proj": 33},
        "alpha_pattern": {"o_proj": 1, "layers.1.mlp.down_proj": 7},
    },
    {"r": 8, "target_modules": ["embed_tokens", "lm_head", "up_proj"]},
    {"r": 16, "target_modules": ["k_proj", "down_proj"], "layers_to_transform": [1]},
]


def save_adapter(model, folder, seed=0, safe_serialization=True, **config):
    """Returns the PEFT model that the adapter must behave like."""
    import peft  # takes seconds, which the ranks' processes are spared

    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**config)).eval()
        torch.manual_seed(seed)
        with torch.no_grad():
            for name, parameter in adapted.named_parameters():
                if ".lora_" in name:
                    parameter.normal_(0, 0.15)
        adapted.save_pretrained(folder, safe_serialization=safe_serialization)
    return adapted


def crowd(count, prompt=PROMPT, **sampling):
    """One request for each of `count` adapters, and last one for the base model."""
    return [(prompt, sampling | {"adapter": adapter}) for adapter in [*range(count), NO_ADAPTER]]
