"""Random checkpoints with experts or recurrent layers, in the layouts they are published in.

They are too large to build in memory, so each layer is written by a process of its own.
"""

import json
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from random_tower import tower_config, write_tower
from safetensors.torch import save_file
from torch import Tensor

Config = dict[str, Any]
Tensors = dict[str, Tensor]

_MOE = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "max_position_embeddings": 16384,
    "rope_theta": 1000000.0,
}
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
_HYBRID = {  # Qwen3.5-9B
    "model_type": "qwen3_5",
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "vocab_size": 248320,
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "full_attention_interval": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "mamba_ssm_dtype": "float32",  # as published; without it, vLLM's states take 16 bits
    "intermediate_size": 12288,
    "max_position_embeddings": 65536,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    | {"mrope_section": [11, 11, 10], "mrope_interleaved": True},
}
_HYBRID_MOE = _HYBRID | {  # Qwen3.5-35B-A3B
    "model_type": "qwen3_5_moe",
    "architectures": ["Qwen3_5MoeForConditionalGeneration"],
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
EXPERT_SHAPES: dict[str, Config] = {
    "hybrid": _HYBRID,
    "hybrid-moe": _HYBRID_MOE,
    "hybrid-moe-20": _HYBRID_MOE | {"num_hidden_layers": 20},  # for a small disk
    "moe": _MOE,  # Qwen3-30B-A3B
    "moe-skewed": _MOE | {"favoured_experts": 16},  # which take most tokens
    "moe-fp8": _MOE | {"quantization_config": _FP8},
    "moe-gptq": _MOE | {"quantization_config": _GPTQ},
    "oss": {  # gpt-oss-20b
        "model_type": "gpt_oss",
        "architectures": ["GptOssForCausalLM"],
        "vocab_size": 201088,
        "hidden_size": 2880,
        "num_hidden_layers": 24,
        "layer_types": ["sliding_attention", "full_attention"] * 12,
        "sliding_window": 128,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "attention_bias": True,
        "intermediate_size": 2880,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "swiglu_limit": 7.0,
        "max_position_embeddings": 131072,
        "rope_theta": 150000.0,
        "rope_scaling": _YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
        "quantization_config": {"quant_method": "mxfp4"},
    },
    "latent": {  # Moonlight-16B-A3B
        "model_type": "deepseek_v3",
        "architectures": ["DeepseekV3ForCausalLM"],
        "vocab_size": 163840,
        "hidden_size": 2048,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": None,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "intermediate_size": 11264,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.446,
        "max_position_embeddings": 16384,
        "rope_theta": 50000.0,
    },
}


def normal(*shape: int, deviation: float = 0.02) -> Tensor:
    """Drawing every value would take minutes, so a large tensor is a random part of one pool."""
    count = torch.Size(shape).numel()
    if count >= len(_POOL):
        halves = shape[0] // 2, shape[0] - shape[0] // 2
        return torch.cat([normal(half, *shape[1:], deviation=deviation) for half in halves])
    start = int(torch.randint(len(_POOL) - count, ()))
    return _POOL[start : start + count].view(shape) * deviation


def octets(*shape: int) -> Tensor:
    words = torch.empty(torch.Size(shape).numel() // 8, dtype=torch.int64)
    return words.random_(-(2**63), None).view(torch.uint8).view(shape)


def ones(size: int) -> Tensor:
    return torch.ones(size, dtype=torch.bfloat16)


def is_hybrid(config: Config) -> bool:
    return "full_attention_interval" in config


def norm(config: Config, size: int) -> Tensor:
    """Qwen3.5 stores a norm's weight less one."""
    return ones(size) - int(is_hybrid(config))


def linear(config: Config, name: str, outputs: int, inputs: int) -> Tensors:
    match config.get("quantization_config", {}).get("quant_method"):
        case "fp8":  # of any sign and mantissa, between 1/8 and 2
            codes = (octets(outputs, inputs) & 0x9F | 0x20).view(torch.float8_e4m3fn)
            scales = torch.full((outputs // 128, inputs // 128), 0.025)
            parts = {"weight": codes, "weight_scale_inv": scales}
        case "gptq":  # odd codes from 1 to 15, around a zero of 8
            parts = {
                "qweight": (octets(inputs // 8, outputs * 4) | 0x11).view(torch.int32),
                "qzeros": torch.full((inputs // 128, outputs // 8), 0x77777777, dtype=torch.int32),
                "scales": torch.full((inputs // 128, outputs), 0.0044, dtype=torch.float16),
            }
        case _:
            parts = {"weight": normal(outputs, inputs)}
    if config.get("attention_bias"):
        parts["bias"] = normal(outputs)
    return {f"{name}.{part}": tensor for part, tensor in parts.items()}


def mlp(config: Config, name: str, size: int) -> Tensors:
    width = config["hidden_size"]
    gate, up = (linear(config, f"{name}.{part}_proj", size, width) for part in ("gate", "up"))
    return gate | up | linear(config, f"{name}.down_proj", width, size)


def attention(config: Config) -> Tensors:
    width, heads = config["hidden_size"], config["num_attention_heads"]
    if "kv_lora_rank" in config:
        shapes = {"q_proj": (heads * 192, width), "kv_a_proj_with_mqa": (576, width)}
        shapes |= {"kv_b_proj": (heads * 256, 512), "o_proj": (width, heads * 128)}
        tensors = {"kv_a_layernorm.weight": ones(512)}
    else:
        dim = config["head_dim"]
        queries = heads * dim * (1 + is_hybrid(config))  # with a gate for each
        shapes = {"q_proj": (queries, width), "o_proj": (width, heads * dim)}
        shapes |= dict.fromkeys(["k_proj", "v_proj"], (config["num_key_value_heads"] * dim, width))
        tensors = {"q_norm.weight": norm(config, dim), "k_norm.weight": norm(config, dim)}
    if config["model_type"] == "gpt_oss":
        tensors = {"sinks": normal(heads, deviation=1)}
    for name, shape in shapes.items():
        tensors |= linear(config, name, *shape)
    return {f"self_attn.{name}": tensor for name, tensor in tensors.items()}


def delta_net(config: Config) -> Tensors:
    width, heads = config["hidden_size"], config["linear_num_value_heads"]
    dim = config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * dim
    tensors = linear(config, "out_proj", width, heads * dim)
    for name, outputs in {"qkv": channels, "z": heads * dim, "b": heads, "a": heads}.items():
        tensors |= linear(config, f"in_proj_{name}", outputs, width)
    tensors["conv1d.weight"] = normal(channels, 1, config["linear_conv_kernel_dim"], deviation=0.3)
    tensors |= {"A_log": normal(heads, deviation=1) - 3, "dt_bias": ones(heads)}
    return {f"linear_attn.{name}": t for name, t in (tensors | {"norm.weight": ones(dim)}).items()}


def feed_forward(config: Config, layer: int) -> Tensors:
    width = config["hidden_size"]
    if layer < config.get("first_k_dense_replace", 0) or "num_experts_per_tok" not in config:
        return mlp(config, "mlp", config["intermediate_size"])
    if count := config.get("num_local_experts"):
        tensors, size = linear(config, "mlp.router", count, width), config["intermediate_size"]
        for name, outputs, inputs in ("gate_up_proj", 2 * size, width), ("down_proj", width, size):
            shape, name = (count, outputs, inputs // 32), f"mlp.experts.{name}"
            tensors[f"{name}_blocks"], tensors[f"{name}_bias"] = (
                octets(*shape, 16),
                normal(*shape[:2]),
            )
            tensors[f"{name}_scales"] = torch.full(shape, 127 - 7, dtype=torch.uint8)
        return tensors
    count, size = (
        config.get("num_experts") or config["n_routed_experts"],
        config["moe_intermediate_size"],
    )
    tensors = {"mlp.gate.weight": normal(count, width)}
    tensors["mlp.gate.weight"][: config.get("favoured_experts", 0)] *= 16
    if is_hybrid(config):
        for name, shape in ("gate_up_proj", (2 * size, width)), ("down_proj", (width, size)):
            tensors[f"mlp.experts.{name}"] = torch.stack([normal(*shape) for _ in range(count)])
        tensors["mlp.shared_expert_gate.weight"] = normal(1, width)
        return tensors | mlp(config, "mlp.shared_expert", config["shared_expert_intermediate_size"])
    for expert in range(count):
        tensors |= mlp(config, f"mlp.experts.{expert}", size)
    if shared := config.get("n_shared_experts"):
        tensors["mlp.gate.e_score_correction_bias"] = torch.zeros(count)
        tensors |= mlp(config, "mlp.shared_experts", shared * size)
    return tensors


def write_shard(config: Config, folder: Path, layer: int) -> dict[str, str]:
    """Layers -2 and -1 stand for the embedding and the head."""
    torch.set_num_threads(1)
    torch.manual_seed(layer + 2)
    shape = config["vocab_size"], config["hidden_size"]
    if layer == -2:
        tensors = {"model.embed_tokens.weight": normal(*shape, deviation=1)}
    elif layer == -1:
        tensors = {"lm_head.weight": normal(*shape), "model.norm.weight": norm(config, shape[1])}
    else:
        recurrent = (layer + 1) % config.get("full_attention_interval", 1)
        parts = (delta_net if recurrent else attention)(config) | feed_forward(config, layer)
        parts |= {
            f"{at}_layernorm.weight": norm(config, shape[1]) for at in ("input", "post_attention")
        }
        tensors = {f"model.layers.{layer}.{name}": tensor for name, tensor in parts.items()}
    if is_hybrid(config):
        tensors = {
            name.replace("model.", "model.language_model."): t for name, t in tensors.items()
        }
    file = f"model-{layer + 2:05}.safetensors"
    save_file(tensors, folder / file, {"format": "pt"})
    return dict.fromkeys(tensors, file)


def write_experts(config: Config, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    size = config["vocab_size"]
    config = config | {"bos_token_id": size - 2, "eos_token_id": size - 1, "dtype": "bfloat16"}
    saved = config = config | {"tie_word_embeddings": False}
    if is_hybrid(config):  # wrapped, beside a vision tower
        saved = {key: config[key] for key in ("model_type", "dtype", "tie_word_embeddings")}
        text = config | {"model_type": config["model_type"] + "_text"}
        saved |= {"architectures": text.pop("architectures"), "text_config": text}
        saved |= tower_config(config["hidden_size"], size)
    (folder / "config.json").write_text(json.dumps(saved))
    with ProcessPoolExecutor(initializer=_fill_pool) as pool:
        layers = range(-2, config["num_hidden_layers"])
        shards = list(pool.map(partial(write_shard, config, folder), layers))
    if is_hybrid(config):
        shards.append(write_tower(saved["vision_config"], folder))
    index = {"metadata": {}, "weight_map": {k: v for shard in shards for k, v in shard.items()}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


_POOL = torch.empty(2**26, dtype=torch.bfloat16)


def _fill_pool() -> None:
    torch.set_num_threads(1)
    _POOL.normal_(generator=torch.Generator().manual_seed(0))
