"""A tiny checkpoint for every family, variant and layout that Tailrace runs natively."""

import json
from dataclasses import dataclass, field

import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.tiny import LLAMA

GPT = {"n_embd": 80, "n_head": 5, "n_layer": 2, "n_inner": 104, "n_positions": 1024}
FALCON = {"hidden_size": 112, "num_attention_heads": 7, "num_hidden_layers": 2}
GROUPED = FALCON | {"hidden_size": 96, "num_attention_heads": 6, "num_kv_heads": 2}
GROUPED |= {"new_decoder_architecture": True}
RW = {"hidden_size": 128, "num_attention_heads": 32, "num_hidden_layers": 2, "alibi": True}
RW |= {"multi_query": False, "parallel_attn": False, "bias": True}
NEOX = {"hidden_size": 80, "num_attention_heads": 5, "num_hidden_layers": 2}
NEOX |= {"intermediate_size": 104}
T5 = {"d_model": 40, "d_kv": 16, "d_ff": 72, "num_heads": 5, "num_layers": 3, "n_positions": 1024}
T5 |= {"num_decoder_layers": 2, "decoder_start_token_id": 0, "relative_attention_max_distance": 40}


def rope(kind, **values):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **values}}


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = change(load_file(path))
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path)


def old_rope_keys(folder, _):
    scaling = json.loads((folder / "config.json").read_text())["rope_parameters"]
    theta, scaling["type"] = scaling.pop("rope_theta"), scaling.pop("rope_type")
    tiny.edit_json(
        folder / "config.json", ["rope_parameters"], rope_theta=theta, rope_scaling=scaling
    )


def old_neox_keys(folder, _):
    tiny.edit_json(folder / "config.json", ["rope_parameters"], rotary_pct=0.5, rotary_emb_base=500)


def no_layer_types(folder, _):
    tiny.edit_json(folder / "config.json", ["layer_types"])


def no_prefix(folder, _):
    edit_tensors(folder, lambda ts: {n.removeprefix("transformer."): t for n, t in ts.items()})


def head_only(folder, _):
    edit_tensors(
        folder, lambda ts: {n.replace("model.embed_tokens", "lm_head"): t for n, t in ts.items()}
    )


def claims_to_be_tied(folder, _):
    tiny.edit_json(folder / "config.json", tie_word_embeddings=True)


def sharded(folder, model):
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="40KB")
    save_file({"model.norm.weight": torch.zeros(48)}, folder / "stray.safetensors")


def pickled(folder, model):
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")


def first_santacoder(folder, _):
    def convert(tensors):
        for name in [name for name in tensors if ".h." in name and tensors[name].dim() == 2]:
            tensors[name] = tensors[name].T
        for name in [name for name in tensors if "c_attn" in name]:
            parts = tensors.pop(name).split([80, 32], dim=-1)
            tensors |= {
                name.replace("c_attn", new): t
                for new, t in zip(("q_attn", "kv_attn"), parts, strict=True)
            }
        return tensors

    edit_tensors(folder, convert)
    changes = {"model_type": "gpt2", "architectures": ["GPT2LMHeadCustomModel"]}
    tiny.edit_json(folder / "config.json", ["multi_query"], **changes)


def refined_web(model_type):
    def convert(folder, model):
        config = model.config
        renamed = {"n_layer": config.num_hidden_layers, "n_head": config.num_attention_heads}
        dropped = ["num_hidden_layers", "num_attention_heads", "num_kv_heads"]
        dropped += ["new_decoder_architecture", "num_ln_in_parallel_attn", "rope_parameters"]
        if model_type == "RefinedWeb":
            renamed["n_head_kv"] = config.num_kv_heads
            dropped.append("multi_query")
        remote = {"AutoModelForCausalLM": "modelling_RW.RWForCausalLM"}
        tiny.edit_json(
            folder / "config.json", dropped, model_type=model_type, auto_map=remote, **renamed
        )

    return convert


def own_t5_head(folder, model):
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) * 0.15)
    edit_tensors(folder, lambda tensors: tensors | {"lm_head.weight": model.lm_head.weight.data})


def old_flan(folder, model):
    own_t5_head(folder, model)
    tiny.edit_json(folder / "config.json", ["scale_decoder_outputs"], tie_word_embeddings=False)


def as_state_dict(folder, model):
    """Fused experts, under the names that transformers 5 uses in memory."""
    edit_tensors(folder, lambda _: model.state_dict())


def transposed_experts(folder, _):
    edit_tensors(folder, lambda ts: {n: t.mT if t.dim() == 3 else t for n, t in ts.items()})


def prediction_layer(folder, model):
    name = f"model.layers.{model.config.num_hidden_layers}.eh_proj.weight"
    edit_tensors(folder, lambda tensors: tensors | {name: torch.ones(48, 96)})
    tiny.edit_json(folder / "config.json", num_nextn_predict_layers=1)


def edit_text_config(drop=(), **changes):
    def edit(folder, _):
        config = json.loads((folder / "config.json").read_text())
        text = config.get("text_config", config)
        for key in drop:
            del text[key]
        text.update(changes)
        (folder / "config.json").write_text(json.dumps(config))

    return edit


def unused_keys_and_values(folder, _):
    """Published Gemma 4 has them in the layers that read another's cache."""
    name = "model.language_model.layers.{}.self_attn.k_proj.weight"
    edit_tensors(folder, lambda tensors: tensors | {name.format(2): tensors[name.format(0)]})


def zero_in_the_experts_norm(folder, model):
    model.model.layers[0].pre_feedforward_layernorm_2.weight.data[3] = 0
    model.save_pretrained(folder)


@dataclass
class Variant:
    model_type: str
    config: dict
    rewrites: list = field(default_factory=list)
    ranks: tuple = (1, 2, 3)  # that are worth testing
    float16: bool = True  # whether it may run in that

    def save(self, folder):
        """Returns the transformers model that the checkpoint must behave like."""
        model = tiny.random_model(self.model_type, **self.config)
        tiny.save(model, folder)
        for rewrite in self.rewrites:
            rewrite(folder, model)
        return model


TIED = {"tie_word_embeddings": True}
LLAMA3 = rope(
    "llama3",
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=64,
)
YARN = rope("yarn", factor=4.0, original_max_position_embeddings=256)
SLIDING = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
FLAN = T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
MIXTRAL = LLAMA | {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 40}
QWEN_MOE = LLAMA | {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.4}
GRANITE |= {"logits_scaling": 1.5, "rms_norm_eps": 0.01}
OSS = MIXTRAL | {"head_dim": 16, "sliding_window": 21, "intermediate_size": 48}
OSS |= rope("yarn", factor=4.0, original_max_position_embeddings=256, truncate=False)
GLM = LLAMA | {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
GLM |= {"routed_scaling_factor": 1.3, "first_k_dense_replace": 1, "num_hidden_layers": 3}
LATENT = GLM | {"kv_lora_rank": 32, "q_lora_rank": 28, "num_key_value_heads": 6}
LATENT |= {"qk_nope_head_dim": 12, "qk_rope_head_dim": 16, "v_head_dim": 20}
DEEPSEEK = LATENT | {"n_group": 4, "topk_group": 2, "n_shared_experts": 2}
DEEPSEEK |= rope(
    "yarn", factor=4.0, original_max_position_embeddings=256, mscale=1.0, mscale_all_dim=0.7
)

EXPERTS = {
    "qwen3-moe": Variant("qwen3_moe", QWEN_MOE | {"norm_topk_prob": True, "head_dim": 16}),
    "qwen3-moe-transposed-some-dense": Variant(
        "qwen3_moe",
        QWEN_MOE
        | SLIDING
        | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
        [as_state_dict, transposed_experts],
        ranks=(2,),
    ),
    "mixtral": Variant("mixtral", MIXTRAL | {"sliding_window": 21}),
    "mixtral-fused": Variant("mixtral", MIXTRAL, [as_state_dict], ranks=(1,)),
    "granitemoe": Variant("granitemoe", MIXTRAL | GRANITE | TIED),
    "granitemoe-state-dict": Variant("granitemoe", MIXTRAL, [as_state_dict], ranks=(1,)),
    "gpt-oss": Variant("gpt_oss", OSS, [old_rope_keys]),
    "glm4-moe": Variant(
        "glm4_moe",
        GLM | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True},
        [prediction_layer],
    ),
    "glm4-moe-lite": Variant("glm4_moe_lite", LATENT | {"attention_bias": True}),
    "deepseek-v3": Variant("deepseek_v3", DEEPSEEK, [old_rope_keys]),
    "deepseek-v3-full-rank-query": Variant(
        "deepseek_v3",
        LATENT
        | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True}
        | {"n_group": 1, "topk_group": 1, "norm_topk_prob": False, "first_k_dense_replace": 0},
        ranks=(2,),
    ),
}

ALTERNATING = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = LLAMA | ALTERNATING | {"head_dim": 16}
GEMMA2 = GEMMA | {"query_pre_attn_scalar": 9, "attn_logit_softcapping": 1.5}
GEMMA2 |= {"final_logit_softcapping": 4.0, "attn_implementation": "eager"}  # sdpa drops the cap
LINEAR = {"rope_type": "linear", "factor": 8.0}
GEMMA3 = GEMMA | {"query_pre_attn_scalar": 144}
GEMMA3["rope_parameters"] = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": LINEAR | {"rope_theta": 900.0},
}
OLD_GEMMA3 = edit_text_config(
    ["rope_parameters", "layer_types", "tie_word_embeddings"],
    rope_theta=900.0,
    rope_local_base_freq=100.0,
    rope_scaling=LINEAR,
    sliding_window_pattern=2,
)
GEMMA4 = GEMMA | {"global_head_dim": 32, "hidden_size_per_layer_input": 0}
GEMMA4 |= {"final_logit_softcapping": 4.0, "vocab_size_per_layer_input": 300}
GEMMA4_LARGE = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_MOE = GEMMA4_LARGE | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2}
GEMMA4_MOE |= {"moe_intermediate_size": 24}
GEMMA4_SMALL = GEMMA4 | {"hidden_size_per_layer_input": 8, "use_double_wide_mlp": True}
GEMMA4_SMALL |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
GEMMA4_SMALL |= {"layer_types": ALTERNATING["layer_types"] * 2}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
TOWER |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
MINISTRAL = LLAMA | {"model_type": "ministral3", "head_dim": 16}
MINISTRAL |= rope(
    "yarn", factor=8.0, original_max_position_embeddings=128, llama_4_scaling_beta=0.3
)
PADDED = LLAMA | {"pad_token_id": 0}
OLMO = LLAMA | ALTERNATING | {"rope_scaling": YARN["rope_parameters"] | {"rope_theta": 5e5}}

DENSE = {
    "gemma2": Variant("gemma2", GEMMA2, [no_layer_types], float16=False),
    "gemma3": Variant("gemma3_text", GEMMA3, float16=False),
    "gemma3-wrapped-as-published": Variant(
        "gemma3",
        {"text_config": GEMMA3, "vision_config": TOWER, "mm_tokens_per_image": 4},
        [OLD_GEMMA3],
        ranks=(1,),
        float16=False,
    ),
    "gemma4": Variant(
        "gemma4_text",
        GEMMA4_LARGE,
        [edit_text_config(["per_layer_config"], global_head_dim=32, num_global_key_value_heads=1)],
    ),
    "gemma4-experts": Variant("gemma4_text", GEMMA4_MOE, [zero_in_the_experts_norm]),
    "gemma4-small-wrapped": Variant(
        "gemma4", {"text_config": GEMMA4_SMALL, "vision_config": None}, [unused_keys_and_values]
    ),
    "ministral3-wrapped": Variant(
        "mistral3", {"text_config": MINISTRAL, "vision_config": TOWER, "tie_word_embeddings": False}
    ),
    "mistral3-state-dict": Variant(
        "mistral3", {"text_config": LLAMA, "vision_config": TOWER}, [as_state_dict], ranks=(1,)
    ),
    "phi3": Variant(
        "phi3", PADDED | {"sliding_window": 21} | rope("default", partial_rotary_factor=0.75)
    ),
    "olmo3": Variant("olmo3", OLMO),
    "smollm3": Variant(
        "smollm3",
        PADDED | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 21},
        [no_layer_types],
    ),
    "glm4": Variant("glm4", PADDED | {"head_dim": 16}),
}

VARIANTS = (
    EXPERTS
    | DENSE
    | {
        "llama": Variant("llama", LLAMA, [sharded]),
        "llama-biases-wide-heads": Variant(
            "llama", LLAMA | {"attention_bias": True, "mlp_bias": True, "head_dim": 20}
        ),
        "llama-tied-pickled": Variant("llama", LLAMA | TIED, [pickled]),
        "llama-tied-head-only": Variant(
            "llama", LLAMA | TIED | {"num_key_value_heads": 6}, [head_only]
        ),
        "llama-wrongly-tied": Variant("llama", LLAMA, [claims_to_be_tied]),
        "llama-linear-rope": Variant(
            "llama", LLAMA | rope("linear", factor=3.0), [old_rope_keys], ranks=(1,)
        ),
        "llama-llama3-rope": Variant("llama", LLAMA | LLAMA3, ranks=(1,)),
        "llama-yarn": Variant(
            "llama", LLAMA | YARN | {"head_dim": 32}, [old_rope_keys], ranks=(1,)
        ),
        "mistral-window": Variant("mistral", LLAMA | {"sliding_window": 21}),
        "mistral-no-window": Variant("mistral", LLAMA | {"sliding_window": None}, ranks=(1,)),
        "qwen2-window": Variant("qwen2", LLAMA | SLIDING, [no_layer_types]),
        "qwen2-window-unused": Variant(
            "qwen2",
            LLAMA | SLIDING | {"use_sliding_window": False},
            [
                no_layer_types,
                lambda folder, _: tiny.edit_json(folder / "config.json", sliding_window=21),
            ],
            ranks=(1,),
        ),
        "qwen3": Variant("qwen3", LLAMA | SLIDING | TIED | {"head_dim": 24}),
        "granite": Variant("granite", LLAMA | GRANITE | {"mlp_bias": True, "attention_bias": True}),
        "gpt2": Variant("gpt2", GPT | {"scale_attn_by_inverse_layer_idx": True}),
        "gpt2-no-prefix": Variant("gpt2", GPT, [no_prefix], ranks=(1,)),
        "starcoder": Variant(
            "gpt_bigcode",
            GPT,
            [lambda folder, _: tiny.edit_json(folder / "config.json", num_key_value_heads=5)],
        ),
        "bigcode-multi-head": Variant("gpt_bigcode", GPT | {"multi_query": False}),
        "santacoder": Variant(
            "gpt_bigcode", GPT | {"activation_function": "gelu_fast"}, [first_santacoder]
        ),
        "falcon-7b": Variant("falcon", FALCON),
        "falcon-40b": Variant("falcon", GROUPED),
        "falcon-11b": Variant(
            "falcon", GROUPED | {"num_ln_in_parallel_attn": 1, "ffn_hidden_size": 200}
        ),
        "falcon-rw": Variant("falcon", RW),
        "refinedwebmodel": Variant("falcon", FALCON, [refined_web("RefinedWebModel")], ranks=(1,)),
        "refinedweb": Variant("falcon", GROUPED, [refined_web("RefinedWeb")]),
        "neox": Variant("gpt_neox", NEOX),
        "neox-sequential": Variant(
            "gpt_neox",
            NEOX | {"use_parallel_residual": False} | rope("default", partial_rotary_factor=0.5),
            [old_neox_keys],
            ranks=(1,),
        ),
        "bloom": Variant("bloom", {"hidden_size": 96, "n_head": 6, "n_layer": 2}, [no_prefix]),
        "t5": Variant("t5", T5, float16=False),
        "flan-t5": Variant("t5", FLAN, [old_flan], float16=False),
        "flan-t5-saved-as-tied": Variant(
            "t5", FLAN, [own_t5_head, claims_to_be_tied], float16=False
        ),
    }
)

_random = torch.Generator().manual_seed(0)
PROMPTS = [torch.randint(256, (length,), generator=_random).tolist() for length in (600, 1, 37)]
