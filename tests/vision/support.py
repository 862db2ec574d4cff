"""Tiny checkpoints with vision towers, beside transformers' own processors for them."""

import json
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
import transformers

from tailrace.vision.families import read_processor
from tests.support import hybrids, tiny, variants

IMAGE = tiny.VOCAB  # the first of each family's special tokens
TOWER = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
TOWER |= {"num_attention_heads": 2, "image_size": 32, "patch_size": 4}
QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 40, "depth": 3, "num_heads": 2}
QWEN_TOWER |= {"patch_size": 4, "out_hidden_size": 48, "num_position_embeddings": 25}
QWEN_PROCESSOR = {"patch_size": 4, "size": {"shortest_edge": 512, "longest_edge": 4096}}
QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
QWEN_MARKER = "<|vision_start|><|image_pad|><|vision_end|>"
TEMPLATE = (  # for Qwen
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else '" + QWEN_MARKER + "' }}"
    "{% endfor %}{% endif %};{% endfor %}"
)


def mrope(*sections, **more):
    rope = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": list(sections)}
    return {"rope_parameters": rope | more}


def qwen(text, **tower):
    config = {"text_config": text, "vision_config": QWEN_TOWER | tower, "image_token_id": IMAGE}
    return Family(config, QWEN_TOKENS, QWEN_MARKER, "Qwen2VL", QWEN_PROCESSOR, "Qwen3VL", {})


def gemma4(text, **tower):
    tower |= {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256}
    config = {"text_config": text, "vision_config": TOWER | tower, "image_token_id": IMAGE}
    specials, settings = (
        ["<|image|>", "<|image>", "<image|>"],
        {"patch_size": 4, "max_soft_tokens": 70},
    )
    return Family(config, specials, specials[0], "Gemma4", settings, "Gemma4", {})


@dataclass
class Family:
    config: dict
    specials: list
    marker: str  # as its chat template writes it
    image_processor: str
    image_settings: dict
    processor: str
    settings: dict


FAMILIES = {
    "idefics3": Family(
        {
            "text_config": tiny.LLAMA | {"model_type": "llama", "pad_token_id": 0},
            "vision_config": TOWER,
            "image_token_id": IMAGE,
            "pad_token_id": 0,
        },
        ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"],
        "<image>",
        "Idefics3",
        {"size": {"longest_edge": 60}, "max_image_size": {"longest_edge": 32}},
        "Idefics3",
        {"image_seq_len": 16},
    ),
    "qwen3_5": qwen(hybrids.DENSE | mrope(2, 3, 3, partial_rotary_factor=0.5)),
    "qwen3_5_moe": qwen(hybrids.SPARSE | mrope(2, 1, 1, partial_rotary_factor=0.25)),
    "qwen3_vl": qwen(
        tiny.LLAMA | {"num_hidden_layers": 3, "head_dim": 16} | mrope(4, 2, 2),
        deepstack_visual_indexes=[0, 1],
    ),
    "mistral3": Family(
        {
            "text_config": tiny.LLAMA | {"model_type": "mistral", "sliding_window": 70},
            "vision_config": TOWER | {"image_size": 64, "head_dim": 16},
            "image_token_index": IMAGE,
        },
        ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "[IMG]",
        "Pixtral",
        {"size": {"longest_edge": 64}, "patch_size": 4},
        "Pixtral",
        {"patch_size": 4, "spatial_merge_size": 2},
    ),
    "gemma3": Family(
        {
            "text_config": variants.GEMMA3,
            "vision_config": TOWER | {"patch_size": 2, "image_size": 20},
            "mm_tokens_per_image": 25,
            "image_token_index": IMAGE,
        },
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "<start_of_image>",
        "Gemma3",
        {"size": {"height": 20, "width": 20}},
        "Gemma3",
        {"image_seq_length": 25},
    ),
    "gemma4": gemma4(
        variants.GEMMA4_LARGE | {"use_bidirectional_attention": "vision"}, standardize=True
    ),
    "gemma4-small": gemma4(variants.GEMMA4_SMALL, use_clipped_linears=True),
}


def picture(seed, size=(70, 45)):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    return PIL.Image.fromarray(pixels)


@dataclass
class Saved:
    folder: Path
    model: Any
    processor: Any  # transformers'
    marker: str

    def request(self, text, images, **sampling):
        """For Offline. The text has {} for each image."""
        ours = read_processor(self.folder)
        prepared = list(map(ours.prepare, images))
        texts = [self.marker.replace(ours.marker, each.text) for each in prepared]
        ids = self.processor.tokenizer(text.format(*texts))["input_ids"]
        return ids, sampling | {"images": ours.place(ids, prepared)}

    def inputs(self, text, images):
        """What transformers' processor gives its model."""
        text = text.format(*[self.marker] * len(images))
        return dict(
            self.processor(text=[text], images=[images], return_tensors="pt", padding=False)
        )

    @torch.no_grad()
    def logprobs(self, text, images, output):
        """transformers', before each token from the prompt's second on."""
        inputs, more = self.inputs(text, images), torch.tensor([output[:-1]])
        del inputs["attention_mask"]
        inputs["input_ids"] = torch.cat([inputs["input_ids"], more], 1)
        for key in {"mm_token_type_ids", "token_type_ids"} & set(inputs):
            inputs[key] = torch.cat([inputs[key], 0 * more], 1)
        return self.model(**inputs).logits[0].log_softmax(1)


def save_checkpoint(name, folder):
    family = FAMILIES[name]
    model = tiny.random_model(name.partition("-")[0], **family.config)
    for key, buffer in model.state_dict().items():
        if key.endswith(("std_bias", "std_scale", "put_max")):
            buffer.uniform_(0.5, 2)
    model.save_pretrained(folder)
    tiny.save_tokenizer(folder, family.specials)
    images = _find(family.image_processor, "image_processing_pil", "ImageProcessorPil")
    images = images(**family.image_settings)
    images.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(family.settings))
    roles = dict(zip(("image_token", "boi_token", "eoi_token"), family.specials, strict=False))
    roles |= dict.fromkeys(("audio_token", "boa_token", "eoa_token"), "<|audio|>")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=roles)
    return Saved(folder, model, _processor(family, images, tokenizer), family.marker)


def _find(name, module, kind):
    """At its top level, transformers offers some of these only beside torchvision."""
    folder = name.replace("VL", "_vl").lower()
    package = f"transformers.models.{folder}"
    if name in ("Pixtral", "Gemma4"):  # their processors import a function that both back ends have
        with_pillow = import_module(f"{package}.image_processing_pil_{folder}")
        sys.modules.setdefault(f"{package}.image_processing_{folder}", with_pillow)
    return getattr(import_module(f"{package}.{module}_{folder}"), name + kind)


def _processor(family, images, tokenizer):
    class WithoutVideo(_find(family.processor, "processing", "Processor")):
        def check_argument_for_proper_class(self, name, argument):
            """A processor for video would need torchvision."""

    others = (
        {"feature_extractor": None, "video_processor": None} if family.processor == "Gemma4" else {}
    )
    return WithoutVideo(image_processor=images, tokenizer=tokenizer, **family.settings | others)
