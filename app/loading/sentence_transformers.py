"""Reads sentence-transformers' files. What would change a result is honoured or refused."""

import json
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from ..config import EngineSettings
from ..errors import StartupError
from .files import read_json
from .model_config import ModelConfig
from .pooling import Dense, HeadActivation, PoolingConfig

ENCODERS = "bert", "camembert", "distilbert", "mpnet", "roberta", "xlm-roberta"
# Each mode, and the flag that older files have for it. Their vectors are joined in this order.
_MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ACTIVATIONS: dict[str, HeadActivation] = {
    "Identity": "identity",
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
}
_OTHER_TASKS = "ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice"
_VECTOR_NAMES = "module_input_name", "module_output_name"


def read_pooling(folder: Path, settings: EngineSettings) -> PoolingConfig | None:
    """None for a model that generates."""
    config = _read(folder, "config.json")
    is_encoder = config.text("model_type", default="") in ENCODERS and not config.flag("is_decoder")
    architectures = config.values.get("architectures")
    classifies = "ForSequenceClassification" in str(architectures)
    has_modules = (folder / "modules.json").exists()
    pools = is_encoder or classifies or has_modules or settings.runner == "pooling"
    if settings.runner == "generate" or not pools:
        return None
    if any(task in str(architectures) for task in _OTHER_TASKS):
        config.refuse("architectures", architectures)
    if code := config.section("auto_map").values.get("AutoModel"):
        config.refuse("auto_map", code, "embedding models run on its own code only")
    tokenizer_max_len = _read(folder, "tokenizer_config.json").number("model_max_length", default=0)
    sizes = tuple(_typed(config, "matryoshka_dimensions", list[int]) or ())
    pooling = PoolingConfig(
        is_encoder=is_encoder,
        is_cross_encoder=classifies,
        modes=("mean" if is_encoder else "lasttoken",),
        normalize=not (is_encoder or has_modules),
        matryoshka=bool(sizes) or config.flag("is_matryoshka"),
        matryoshka_dimensions=sizes,
        tokenizer_max_len=int(tokenizer_max_len) or None,
        padding_id=_typed(config, "pad_token_id", int),
    )
    own = _read(folder, "config_sentence_transformers.json")
    if has_modules:
        pooling = _with_modules(_with_own_settings(pooling, own), folder)
    return _as_cross_encoder(pooling, config, own) if pooling.is_cross_encoder else pooling


def _with_own_settings(pooling: PoolingConfig, own: ModelConfig) -> PoolingConfig:
    _one_of(own, "model_type", ("SentenceTransformer", "CrossEncoder"))
    given = _typed(own, "prompts", dict[str, str | None]) or {}
    prompts = {name: text or "" for name, text in given.items()}
    return replace(
        pooling,
        prompts=prompts,
        default_prompt=prompts.get(_one_of(own, "default_prompt_name", ("", *prompts)), ""),
        similarity=_one_of(own, "similarity_fn_name", ("cosine", "dot", "euclidean", "manhattan")),
        dimensions=own.size("truncate_dim") if own.has("truncate_dim") else None,
    )


class _Module(msgspec.Struct):
    type: str
    path: str

    @property
    def kind(self) -> str:
        """The library has moved its classes between its own packages."""
        is_builtin = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_builtin else self.type


def _with_modules(pooling: PoolingConfig, folder: Path) -> PoolingConfig:
    try:
        listed = json.loads((folder / "modules.json").read_bytes())
        first, *modules = msgspec.convert(listed, list[_Module])
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read {folder / 'modules.json'}: {error}.") from None
    if first.kind != "Transformer" or first.path:
        raise _unsupported(first)
    pooling, previous = _with_transformer(pooling, folder), first.kind
    for module in (module for module in modules if module.kind != "Dropout"):
        config = _read(folder, f"{module.path}/config.json", optional=module.kind == "Normalize")
        match previous, module.kind:
            case "Transformer", "Pooling" if not pooling.is_cross_encoder:
                pooling = _with_pooling(pooling, config)
            case "Pooling" | "Dense", "Dense":
                dense = _dense(folder / module.path, config)
                pooling = replace(pooling, dense=(*pooling.dense, dense))
            case "Pooling" | "Dense", "Normalize":
                _check_keys(config)
                pooling = replace(pooling, normalize=True)
            case _:
                raise _unsupported(module)
        previous = module.kind
    if previous == "Transformer" and not pooling.is_cross_encoder:
        raise StartupError("modules.json has no Pooling module, so it gives a text no vector.")
    return pooling


def _unsupported(module: _Module) -> StartupError:
    return StartupError(
        f"modules.json has {module.type} in {module.path or '.'}, which Tailrace does not support "
        "there; it runs a Transformer, then Pooling, any Dense modules, and Normalize."
    )


def _with_transformer(pooling: PoolingConfig, folder: Path) -> PoolingConfig:
    names = sorted(file.name for file in folder.glob("sentence_*_config.json"))
    config = _read(folder, names[0] if names else "sentence_bert_config.json")
    task = _one_of(config, "transformer_task", ("feature-extraction", "sequence-classification"))
    scores = task == "sequence-classification"
    _one_of(config, "module_output_name", ("scores" if scores else "token_embeddings",))
    modalities = config.section("modality_config")
    modalities.forbid("message")  # texts would go through the chat template
    text = modalities.section("text")
    _one_of(text, "method", ("forward",))
    _one_of(text, "method_output_name", ("logits" if scores else "last_hidden_state",))
    known = "transformer_task", "module_output_name", "modality_config", "unpad_inputs"
    config.forbid(*sorted(config.values.keys() - {*known, "max_seq_length", "do_lower_case"}))
    return replace(
        pooling,
        is_cross_encoder=scores,
        max_len=config.size("max_seq_length") if config.has("max_seq_length") else None,
        lowercase=config.flag("do_lower_case"),
    )


def _with_pooling(pooling: PoolingConfig, config: ModelConfig) -> PoolingConfig:
    sizes = "embedding_dimension", "word_embedding_dimension"
    _check_keys(config, "pooling_mode", "include_prompt", *sizes, *_MODES.values())
    named = _typed(config, "pooling_mode", str | list[str])
    flagged = [mode for mode, flag in _MODES.items() if config.flag(flag)]
    modes = tuple([named] if isinstance(named, str) else named or flagged or ["mean"])
    if not set(modes) <= _MODES.keys():
        config.refuse("pooling_mode", named)
    return replace(pooling, modes=modes, pools_prompt=config.flag("include_prompt", default=True))


def _dense(folder: Path, config: ModelConfig) -> Dense:
    _check_keys(config, "in_features", "out_features", "bias", "activation_function")
    activation = _ACTIVATIONS[_torch_class(config, "activation_function", _ACTIVATIONS, "Tanh")]
    sizes = config.size("in_features"), config.size("out_features")
    return Dense(folder, *sizes, config.flag("bias", default=True), activation)


def _as_cross_encoder(
    pooling: PoolingConfig, config: ModelConfig, own: ModelConfig
) -> PoolingConfig:
    labels = config.size("num_labels", default=len(config.section("id2label").values) or 2)
    if labels != 1:
        raise StartupError(
            f"This model is a classifier with {labels} labels (id2label in config.json), "
            "and Tailrace serves only those with one, which score a pair of texts."
        )
    places = (
        (own, "activation_fn"),
        (config.section("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    )
    file, key = next(((file, key) for file, key in places if file.has(key)), places[0])
    return replace(
        pooling,
        modes=("cls" if pooling.is_encoder else "lasttoken",),
        sigmoid=_torch_class(file, key, ("Identity", "Sigmoid"), "Sigmoid") == "Sigmoid",
    )


def _read(folder: Path, name: str, optional: bool = True) -> ModelConfig:
    return ModelConfig(read_json(folder / name, optional=optional), source=name)


def _check_keys(config: ModelConfig, *known: str) -> None:
    """Of a module that works on the text's vector. Any other key might change it."""
    for key in _VECTOR_NAMES:
        _one_of(config, key, ("sentence_embedding",))
    config.forbid(*sorted(config.values.keys() - {*known, *_VECTOR_NAMES}))


def _one_of(config: ModelConfig, key: str, choices: tuple[str, ...]) -> str:
    """The first is the default."""
    value = config.text(key, default=choices[0])
    return value if value in choices else config.refuse(key, value)


def _torch_class(config: ModelConfig, key: str, choices: Collection[str], default: str) -> str:
    path = config.text(key, default=f"torch.nn.{default}")
    name = path.rpartition(".")[2]
    return name if path.startswith("torch.") and name in choices else config.refuse(key, path)


def _typed(config: ModelConfig, key: str, kind: Any) -> Any:
    try:
        return msgspec.convert(config.values.get(key), kind | None)
    except msgspec.ValidationError:
        config.refuse(key, config.values[key])
