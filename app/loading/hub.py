"""Turns MODEL into a local folder."""

import json
import logging
import subprocess
import sys
from pathlib import Path

from ..config import EngineSettings
from ..errors import StartupError
from .files import ADAPTER_FILE, POOLING_FILES, PROCESSOR_FILES, QUANTIZER_FILES

log = logging.getLogger(__name__)

SETTINGS_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    ADAPTER_FILE,
    *QUANTIZER_FILES,
    *POOLING_FILES,
    *PROCESSOR_FILES,
)
# Some of transformers' tokenizers read these even beside a tokenizer.json.
OLD_TOKENIZER_FILES = (
    *("vocab*", "*_vocab.json", "merges.txt", "tekken*.json", "*.tiktoken"),
    *("*.model", "tokenizer.model.*", "*.spm", "*.tokenizer", "bpe.codes", "dict.txt"),
    *("emoji.json", "byte_maps.json", "normalizer.json", "word_*.json"),
)
_CODE_FILES = "*.py", "*.json", "*.txt"  # a checkpoint's code may open files of any name
_BOOTSTRAP = (
    f"import sys; sys.path[:] = sys.argv[2:]; from {__package__}.download import main; main()"
)


def fetch_model(model: str, settings: EngineSettings) -> Path:
    check_model_folder(model, folder := fetch_folder(model, settings))
    return folder


def fetch_folder(model: str, settings: EngineSettings) -> Path:
    """A model's, or an adapter's."""
    path = Path(model).expanduser()
    if path.is_file():
        raise StartupError(f"{model} is a file; give the folder that holds config.json.")
    return path.absolute() if path.is_dir() else _download(model, settings)


def check_model_folder(model: str, folder: Path) -> None:
    if (folder / "config.json").exists():
        return
    if (folder / ADAPTER_FILE).exists():
        raise StartupError(f"{model} is an adapter ({ADAPTER_FILE}); merge it into its base model.")
    raise StartupError(f"{model} has no config.json, so it is not a transformers checkpoint.")


def _download(model: str, settings: EngineSettings) -> Path:
    """In a process of its own.

    The hub's client downloads on threads that Ctrl-C cannot stop, and logs URLs with their
    passwords. A process can be ended, and its log turned off.
    """
    patterns = SETTINGS_FILES + OLD_TOKENIZER_FILES + _CODE_FILES * settings.trust_remote_code
    request = json.dumps([model, settings.revision, patterns])
    with subprocess.Popen(
        [sys.executable, "-c", _BOOTSTRAP, request, *filter(None, sys.path)],
        stdin=subprocess.PIPE,  # it ends when this closes, however this process ends
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        assert process.stdout
        for kind, text in map(json.loads, process.stdout):
            match kind:
                case "folder":
                    return Path(text)
                case "error":
                    raise StartupError(text)
                case _:
                    log.log(logging.WARNING if kind == "warning" else logging.INFO, "%s", text)
    raise StartupError(f"The download of {model} ended with status {process.returncode}.")
