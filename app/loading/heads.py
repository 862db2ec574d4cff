"""Tells a trained draft head from a model."""

from pathlib import Path

from ..errors import StartupError
from .files import read_json
from .model_config import ModelConfig

_KEYS = {"draft_vocab_size", "eagle_config", "speculators_model_type", "medusa_num_heads"}


def is_draft_head(folder: Path) -> bool:
    """The first EAGLE heads have the config of a Llama with one layer, and no tokenizer."""
    config = read_json(folder / "config.json")
    if _KEYS & config.keys() or "eagle" in str(config.get("architectures")).lower():
        return True
    return config.get("num_hidden_layers") == 1 and not any(folder.glob("tokenizer*"))


def verifier_of(model: str, folder: Path) -> str | None:
    """If MODEL is an EAGLE-3 head, the model that it names as the one it drafts for."""
    config = ModelConfig(read_json(folder / "config.json"))
    if not (config.has("speculators_model_type") or config.has("draft_vocab_size")):
        return None
    verifier = config.section("speculators_config").section("verifier")
    if name := verifier.text("name_or_path", default=""):
        return name
    raise StartupError(
        f"{model} is a draft head; serve the model that it was trained for, "
        "and give the head to --speculate."
    )
