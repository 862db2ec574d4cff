"""Finds and reads a model folder's files, for the front process and the workers alike."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ..errors import StartupError

# Weight files in order of preference; either may be split into shards named by an index.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
INDEX_SUFFIX = ".index.json"
# Where AutoGPTQ, AutoAWQ and ModelOpt keep their settings, and the method that each file implies.
QUANTIZER_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"
ADAPTER_FILE = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# sentence-transformers' settings, and the modules that follow the transformer.
POOLING_FILES = (
    *("modules.json", "config_sentence_transformers.json", "sentence_*_config.json"),
    *(f"[0-9]*_*/{name}" for name in ("config.json", *WEIGHT_FILES)),
)


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object.")
    return content


def choose_weights(names: Collection[str]) -> str | None:
    """Of a folder's files, the one that holds the weights, or their index."""
    for name in ADAPTER_WEIGHTS * (ADAPTER_FILE in names) + WEIGHT_FILES:
        for candidate in (name, name + INDEX_SUFFIX):
            if candidate in names:
                return candidate
    # AutoGPTQ names its one file after its settings, such as gptq_model-4bit-128g.safetensors.
    found = [name for name in names if name.endswith(".safetensors") and "/" not in name]
    return found[0] if len(found) == 1 and any(name in names for name in QUANTIZER_FILES) else None


def find_weights(folder: Path) -> Path:
    names = [file.name for file in folder.glob("*")]
    if name := choose_weights(names):
        return with_other_shards(folder / name, names)
    raise StartupError(f"{folder} holds no weights: expected {' or '.join(WEIGHT_FILES)}.")


def with_other_shards(weights: Path, names: Collection[str]) -> Path:
    """The index, if the file is one of its shards: llm-compressor adds model_mtp.safetensors so."""
    index = weights.with_name(weights.name + INDEX_SUFFIX)
    shards = set(read_weight_map(index).values()) if index.name in names else set()
    return index if {weights.name} < shards <= set(names) else weights


def read_weight_map(weights: Path) -> dict[str, str]:
    """Each tensor's shard. Empty unless `weights` is an index."""
    if not weights.name.endswith(INDEX_SUFFIX):
        return {}
    match read_json(weights).get("weight_map"):
        case dict(shards) if shards and all(isinstance(name, str) for name in shards.values()):
            return shards
    raise StartupError(f"{weights} has no weight_map from tensors to files.")


def weight_files(weights: Path) -> list[Path]:
    shards = sorted(set(read_weight_map(weights).values()))
    return [weights.parent / shard for shard in shards] or [weights]
