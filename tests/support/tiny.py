"""Tiny random checkpoints, saved by transformers, with a byte-level tokenizer."""

import copy
import json

import tokenizers
import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

SPECIALS = ["<s>", "</s>"]
BOS, EOS = 256, 257
VOCAB = 258
SPARE_ROWS = 9
LLAMA = {
    "hidden_size": 48,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}


def save_tokenizer(folder, specials=()):
    """Token i is byte i, and BOS is added in front of text."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = bytes_to_unicode()
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({c: b for b, c in alphabet.items()}, []))
    backend.pre_tokenizer, backend.decoder = byte_level, tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([*SPECIALS, *specials])
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
    ).save_pretrained(folder)


def random_model(model_type, **config):
    """Biases and norms are random too: zeros and ones would hide most loading mistakes."""
    ids = {"vocab_size": VOCAB + SPARE_ROWS, "bos_token_id": BOS, "eos_token_id": EOS}
    wraps = "vision_config" in config
    if wraps:
        config = config | {"text_config": ids | config["text_config"]}
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(ids | config))
    pairs = config.is_encoder_decoder
    loader = transformers.AutoModelForSeq2SeqLM if pairs else transformers.AutoModelForCausalLM
    loader = transformers.AutoModelForImageTextToText if wraps else loader
    torch.manual_seed(0)
    model = loader.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1:
                parameter.normal_(0, 0.15)
            else:
                parameter.normal_(name.endswith("weight"), 0.2)
        for name, tensor in model.state_dict().items():
            if name.endswith("e_score_correction_bias"):
                tensor.normal_(0, 0.2)
            elif name.endswith(("layer_scalar", "per_expert_scale")):
                tensor.uniform_(0.5, 1.2)
            elif name.endswith("router.scale"):
                tensor.normal_(10, 2)
            elif name.endswith("gate_up_proj_bias"):  # so that some reach gpt-oss's limits
                tensor[:, :6].normal_(0, 7)
            elif name.endswith(("mlp.gate.weight", "router.weight")):
                tensor.mul_(2)  # fewer near ties, and the experts that tie weigh less
    return model


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    save_tokenizer(folder)
    return folder


def tiny_llama(**config):
    return random_model("llama", **LLAMA | config)


def edit_json(path, drop=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: content[key] for key in content if key not in drop}))
