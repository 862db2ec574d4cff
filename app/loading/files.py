"""Reads a model folder's JSON files, for the front process and the workers alike."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ..errors import StartupError

# Weight files in order of preference; either may be split into shards named by an index.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
INDEX_SUFFIX = ".index.json"
# Where AutoGPTQ and AutoAWQ keep their settings, and the method that each file implies.
QUANTIZER_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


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


def quantizer_weight_file(names: Collection[str]) -> str | None:
    """AutoGPTQ names its one file after its settings, such as gptq_model-4bit-128g.safetensors."""
    found = [name for name in names if name.endswith(".safetensors") and "/" not in name]
    return found[0] if len(found) == 1 and any(name in names for name in QUANTIZER_FILES) else None


def shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise StartupError(f"{index} has no weight_map.")
    return sorted(set(weight_map.values()))
