"""Writes a checkpoint so that its folder appears whole or not at all."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import save_torch_state_dict
from safetensors import SafetensorError
from torch import Tensor

from ..errors import StartupError
from ..loading.hub import OLD_TOKENIZER_FILES, SETTINGS_FILES

_COPIED = *SETTINGS_FILES, *OLD_TOKENIZER_FILES, "*.py", "LICENSE*", "NOTICE*"


def check_writable(folder: Path) -> None:
    """Before the work, so that none is wasted."""
    with _scratch_beside(folder):
        pass


def write_checkpoint(
    folder: Path,
    source: Path,
    tensors: dict[str, Tensor],
    config: dict[str, Any],
    quantization: dict[str, Any],
) -> None:
    documents = {
        "config.json": config | {"quantization_config": quantization},
        "quantize_config.json": quantization,
    }
    with _scratch_beside(folder) as draft:
        for file in (file for pattern in _COPIED for file in source.glob(pattern)):
            target = draft / file.relative_to(source)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, target)
        for name, content in documents.items():
            (draft / name).write_text(json.dumps(content, indent=2) + "\n")
        save_torch_state_dict(tensors, draft, metadata={"format": "pt"})
        for file in filter(Path.is_file, draft.rglob("*")):
            shutil.copymode(draft / "config.json", file)  # safetensors makes private files
            with file.open("rb") as opened:
                os.fsync(opened.fileno())
        draft.rename(folder)  # fails if the name has been given to anything but an empty folder


@contextmanager
def _scratch_beside(folder: Path) -> Iterator[Path]:
    if os.path.lexists(folder):
        raise StartupError(f"{folder} already exists; remove it, or name another folder.")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".tailrace-", dir=folder.parent) as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            yield draft
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise StartupError(f"Cannot write {folder} ({cause}); name another folder.") from None
