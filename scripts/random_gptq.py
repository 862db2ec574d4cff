#!/usr/bin/env python3
"""Turn a folder from random_checkpoint.py into a GPTQ checkpoint of random codes, for timing."""

import argparse
import json
import re
import shutil
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

_LAYER_MATRIX = re.compile(r".*\.\d+\..*(?<!relative_attention_bias)\.weight")


def random_layer(outputs: int, inputs: int, bits: int, size: int) -> dict[str, torch.Tensor]:
    """Odd codes around the middle, for weights of mean 0 and spread 0.02. vLLM needs symmetry."""
    groups, per_word = -(-inputs // size), 32 // bits
    words = torch.empty(inputs // per_word, outputs // 2, dtype=torch.int64).random_(-(2**63), None)
    ones = sum(1 << bits * place for place in range(per_word))
    middle = ones * (2 ** (bits - 1) - 1)  # zeros are stored less one
    return {
        "qweight": words.view(torch.int32) | ones,
        "qzeros": torch.full((groups, outputs // per_word), middle, dtype=torch.int32),
        "scales": torch.full((groups, outputs), 0.02 * 12**0.5 / 2**bits, dtype=torch.float16),
        "g_idx": torch.arange(inputs, dtype=torch.int32) // size,
    }


def write(source: Path, folder: Path, bits: int, group_size: int) -> None:
    torch.manual_seed(0)
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    weight_map = {}
    for file in sorted(source.glob("*.safetensors")):
        tensors = {}
        with safe_open(file, "pt") as opened:
            for name in opened.offset_keys():
                shape = opened.get_slice(name).get_shape()
                if len(shape) == 2 and _LAYER_MATRIX.fullmatch(name):
                    layer = random_layer(*shape, bits, group_size)
                    tensors |= {name.removesuffix("weight") + part: layer[part] for part in layer}
                else:
                    tensors[name] = opened.get_tensor(name)
        save_file(tensors, folder / file.name, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file.name)
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": group_size,
        "desc_act": False,
        "sym": True,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--bits", type=int, choices=(4, 8), default=4)
    parser.add_argument("--group-size", type=int, default=128)
    write(**vars(parser.parse_args()))
