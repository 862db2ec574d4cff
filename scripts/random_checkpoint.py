#!/usr/bin/env python3
"""Write a checkpoint of random bf16 weights in a well-known shape, with a made-up tokenizer."""

import argparse
import itertools
import string
from collections.abc import Sequence
from pathlib import Path

import tokenizers
import torch
import transformers
from random_experts import EXPERT_SHAPES, is_hybrid, write_experts
from random_tower import IMAGE_TOKENS

_LLAMA_3 = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 36864,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
}
SHAPES = {
    "8b": _LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "1b": _LLAMA_3
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    | {"tie_word_embeddings": True},
    "gemma": {"model_type": "gemma3_text", "hidden_size": 3840, "intermediate_size": 15360}  # 12B
    | {"num_hidden_layers": 48, "num_attention_heads": 16, "num_key_value_heads": 8}
    | {"sliding_window": 1024, "max_position_embeddings": 65536},
    "falcon-7b": {"model_type": "falcon"},
    "starcoder": {"model_type": "gpt_bigcode", "vocab_size": 49152, "n_positions": 8192}
    | {"n_embd": 6144, "n_head": 48, "n_layer": 40},
    "t5-large": {"model_type": "t5", "d_model": 1024, "d_ff": 2816, "num_heads": 16}
    | {"num_layers": 24, "feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0},
}


def made_up_tokenizer(
    size: int, specials: Sequence[str] = ()
) -> transformers.PreTrainedTokenizerFast:
    """Every byte, then four-letter words, then the special tokens, then BOS and EOS."""
    words = ("Ġ" + "".join(word) for word in itertools.product(string.ascii_lowercase, repeat=4))
    tokens = itertools.chain(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), words)
    vocabulary = dict(zip(tokens, range(size - 2 - len(specials)), strict=False))
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([*specials, "<s>", "</s>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
    )


def write(shape: str, folder: Path) -> None:
    if shape in EXPERT_SHAPES:
        write_experts(EXPERT_SHAPES[shape], folder)
        specials = list(IMAGE_TOKENS.values()) if is_hybrid(EXPERT_SHAPES[shape]) else []
        made_up_tokenizer(EXPERT_SHAPES[shape]["vocab_size"], specials).save_pretrained(folder)
        return
    config = transformers.AutoConfig.for_model(**SHAPES[shape])
    config.bos_token_id, config.eos_token_id = config.vocab_size - 2, config.vocab_size - 1
    pairs = config.is_encoder_decoder
    loader = transformers.AutoModelForSeq2SeqLM if pairs else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"), torch.no_grad():
        model = loader.from_config(config, dtype=torch.bfloat16)
        for parameter in model.parameters():
            if parameter.dim() > 1:
                parameter.normal_(0, 0.02)
    model.save_pretrained(folder, max_shard_size="4GB")
    made_up_tokenizer(config.vocab_size).save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=[*SHAPES, *EXPERT_SHAPES])
    parser.add_argument("folder", type=Path)
    write(**vars(parser.parse_args()))
