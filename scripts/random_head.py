"""Write an EAGLE-3 head of random weights for a Llama, in the size and layout of published ones."""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file

DRAFT_VOCAB_SIZE = 32000


def write(model: Path, folder: Path) -> None:
    config = json.loads((model / "config.json").read_text())
    width, inner, vocab_size = (
        config[f"{key}_size"] for key in ("hidden", "intermediate", "vocab")
    )
    kv_width = width * config["num_key_value_heads"] // config["num_attention_heads"]
    size = min(DRAFT_VOCAB_SIZE, vocab_size)
    matrices = {
        "fc": (width, 3 * width),
        "midlayer.self_attn.q_proj": (width, 2 * width),
        "midlayer.self_attn.k_proj": (kv_width, 2 * width),
        "midlayer.self_attn.v_proj": (kv_width, 2 * width),
        "midlayer.self_attn.o_proj": (width, width),
        "midlayer.mlp.gate_proj": (inner, width),
        "midlayer.mlp.up_proj": (inner, width),
        "midlayer.mlp.down_proj": (width, inner),
        "lm_head": (size, width),
    }
    norms = "hidden_norm", "input_layernorm", "post_attention_layernorm"
    torch.manual_seed(0)
    weights = {name: 0.02 * torch.randn(shape) for name, shape in matrices.items()}
    weights |= {name: torch.ones(width) for name in ["norm", *(f"midlayer.{n}" for n in norms)]}
    tensors = {f"{name}.weight": weight.bfloat16() for name, weight in weights.items()}
    tensors["d2t"] = torch.randperm(vocab_size)[:size].sort().values - torch.arange(size)
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    config |= {"num_hidden_layers": 1, "draft_vocab_size": size, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path)
    write(**vars(parser.parse_args()))
