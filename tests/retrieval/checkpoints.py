"""Tiny random encoders and decoders, with a tokenizer of letters."""

import random
import string

import tokenizers
import torch
import transformers

WIDTH, POSITIONS = 48, 200
PIECES = ["<s>", "<pad>", "</s>", "<unk>", *string.ascii_letters, " "]
SIZES = {
    "vocab_size": len(PIECES) + 3,
    "hidden_size": WIDTH,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": POSITIONS,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
FAMILIES = {
    "bert": {"layer_norm_eps": 1e-3},
    "distilbert": {"hidden_dim": 88, "activation": "relu"},
    "mpnet": {},
    "roberta": {"type_vocab_size": 1},
    "xlm-roberta": {"hidden_act": "gelu_new"},
    "qwen3": {"num_key_value_heads": 2, "head_dim": 16},
}

_random = random.Random(0)
# A character is a token. The longest reaches past MPNet's farthest bucket.
TEXTS = ["".join(_random.choices(PIECES[4:], k=length)) for length in (1, 14, 15, 62, 150, 7, 33)]
TEXTS += ["", "RoBERTa gives <pad> no position <pad>"]


def save_tokenizer(folder, family):
    vocabulary = {piece: index for index, piece in enumerate(PIECES)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    single, pair = {
        "bert": ("<s> $A </s>", "<s> $A </s> $B:1 </s>:1"),
        "qwen3": ("$A </s>", "$A $B </s> <pad>"),
    }.get(family, ("<s> $A </s>", "<s> $A </s> </s> $B:1 </s>:1"))
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=single, pair=pair, special_tokens=[(PIECES[at], at) for at in range(3)]
    )
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")]
    roles = zip(("bos_token", "pad_token", "eos_token", "unk_token"), PIECES, strict=False)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=inputs, **dict(roles)
    ).save_pretrained(folder)


def save_model(folder, family, loader=transformers.AutoModel, **config):
    """As transformers saves it, with none of sentence-transformers' files."""
    config = SIZES | FAMILIES.get(family, {}) | {"num_labels": 1} | config
    config["tokenizer_class"] = "TokenizersBackend"
    torch.manual_seed(0)
    model = loader.from_config(transformers.AutoConfig.for_model(family, **config))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_gain = parameter.dim() == 1 and name.endswith("weight")
            parameter.normal_(
                is_gain, 0.15 if parameter.dim() == 1 else config["hidden_size"] ** -0.5
            )
    model.save_pretrained(folder)
    save_tokenizer(folder, family)
    return folder


def save_cross_encoder(folder, family, **config):
    return save_model(folder, family, transformers.AutoModelForSequenceClassification, **config)
