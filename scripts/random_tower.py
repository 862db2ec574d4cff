"""Qwen3.5's vision tower and image processor, for the random hybrids."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

IMAGE_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_TOWER = {"depth": 27, "hidden_size": 1152, "num_heads": 16, "intermediate_size": 4304}
_TOWER |= {"patch_size": 16, "num_position_embeddings": 2304}
_PROCESSOR = {
    "processor_class": "Qwen3VLProcessor",
    "size": {"shortest_edge": 2**16, "longest_edge": 2**24},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


def tower_config(text_width: int, vocab_size: int) -> dict[str, Any]:
    """The image tokens come just before BOS and EOS."""
    ids = {key: at for at, key in enumerate(IMAGE_TOKENS, vocab_size - 2 - len(IMAGE_TOKENS))}
    return ids | {"vision_config": _TOWER | {"out_hidden_size": text_width}}


def write_tower(config: dict[str, Any], folder: Path) -> dict[str, str]:
    """Returns the file of each tensor."""
    from transformers import Qwen3_5VisionConfig, Qwen3_5VisionModel

    with torch.device("meta"):
        empty = Qwen3_5VisionModel(Qwen3_5VisionConfig(**config)).state_dict()
    tensors = {
        f"model.visual.{name}": (torch.randn(each.shape) * 0.02 + is_scale).bfloat16()
        for name, each in empty.items()
        for is_scale in ["norm" in name and name.endswith("weight")]
    }
    save_file(tensors, folder / "tower.safetensors", {"format": "pt"})
    for file, kind in (
        ("preprocessor_config.json", {"image_processor_type": "Qwen2VLImageProcessorFast"}),
        ("video_preprocessor_config.json", {"video_processor_type": "Qwen3VLVideoProcessor"}),
    ):
        (folder / file).write_text(json.dumps(_PROCESSOR | kind))
    return dict.fromkeys(tensors, "tower.safetensors")
