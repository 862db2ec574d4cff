"""Tells a trained draft head from a draft model."""

from pathlib import Path

from .files import read_json

_KEYS = {"draft_vocab_size", "eagle_config", "speculators_model_type", "medusa_num_heads"}


def is_draft_head(folder: Path) -> bool:
    """The first EAGLE heads have the config of a Llama with one layer, and no tokenizer."""
    config = read_json(folder / "config.json")
    if _KEYS & config.keys() or "eagle" in str(config.get("architectures")).lower():
        return True
    return config.get("num_hidden_layers") == 1 and not any(folder.glob("tokenizer*"))
