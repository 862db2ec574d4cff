#!/usr/bin/env python3
"""Write LoRA adapters of random weights on every matmul of a Llama's layers, as PEFT saves them."""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file


def write(base: Path, folder: Path, rank: int) -> None:
    config = json.loads((base / "config.json").read_text())
    width, inner = config["hidden_size"], config["intermediate_size"]
    kv = config["num_key_value_heads"] * config["head_dim"]
    shapes = dict.fromkeys(["self_attn.q_proj", "self_attn.o_proj"], (width, width))
    shapes |= dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (kv, width))
    shapes |= dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (inner, width))
    shapes["mlp.down_proj"] = width, inner
    tensors = {
        f"base_model.model.model.layers.{layer}.{name}.lora_{half}.weight": torch.randn(shape)
        for layer in range(config["num_hidden_layers"])
        for name, (outputs, inputs) in shapes.items()
        for half, shape in (("A", (rank, inputs)), ("B", (outputs, rank)))
    }
    folder.mkdir(parents=True, exist_ok=True)
    scaled = {name: (tensor * 0.02).bfloat16() for name, tensor in tensors.items()}
    save_file(scaled, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank}
    settings |= {"target_modules": [name.partition(".")[2] for name in shapes]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", type=Path)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--rank", type=int, default=16)
    args = parser.parse_args()
    torch.manual_seed(0)
    for each in args.folders:
        write(args.base, each, args.rank)
