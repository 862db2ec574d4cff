"""Turns MODEL into a local folder, downloading only what is needed."""

import logging
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from ..config import EngineSettings
from ..errors import StartupError, first_line
from .files import INDEX_SUFFIX, QUANTIZER_FILES, WEIGHT_FILES, quantizer_weight_file, shard_names

log = logging.getLogger(__name__)

SETTINGS_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    *QUANTIZER_FILES,
)
OLD_TOKENIZER_FILES = ("vocab.*", "merges.txt", "*.model", "*.tiktoken")


def fetch_model(model: str, settings: EngineSettings) -> Path:
    path = Path(model).expanduser()
    if path.is_file():
        raise StartupError(f"{model} is a file; give the folder that holds config.json.")
    code = ("*.py",) if settings.trust_remote_code else ()
    folder = path.absolute() if path.is_dir() else _download(model, settings.revision, code)
    if not (folder / "config.json").exists():
        raise StartupError(f"{model} has no config.json, so it is not a transformers checkpoint.")
    return folder


def _download(model: str, revision: str | None, extras: tuple[str, ...]) -> Path:
    try:
        return _download_needed_files(model, revision, extras)
    except errors.HFValidationError:
        problem = "is neither a folder nor a hub id such as openai-community/gpt2"
    except errors.GatedRepoError:
        problem = "is gated: accept its terms on the hub, and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision}; check --revision"
    except errors.RepositoryNotFoundError:
        problem = "is not a folder and not on the hub: check the spelling, or set HF_TOKEN"
    except Exception as error:  # offline, refused or cut off: the client raises many types
        # The weights come last, so a download that was cut off leaves a folder without them.
        if (cached := _cached_folder(model, revision)) and _holds_weights(cached):
            return cached
        problem = (
            f"is not a folder or in the cache, and could not be downloaded ({first_line(error)}): "
            "check the spelling, HF_TOKEN and the connection"
        )
    raise StartupError(f"{model} {problem}.")


def _download_needed_files(model: str, revision: str | None, extras: tuple[str, ...]) -> Path:
    folder = _cached_folder(model, revision)
    # A silent hub must not hold up a model that is already here.
    patience = 2 if folder and _holds_weights(folder) else 10
    info = hub.model_info(model, revision=revision, timeout=patience)
    offered = {file.rfilename for file in info.siblings or ()}
    patterns = (
        SETTINGS_FILES + extras + (() if "tokenizer.json" in offered else OLD_TOKENIZER_FILES)
    )
    wanted = sorted(
        name
        for name in offered
        if any(fnmatch(name, p) and name.count("/") == p.count("/") for p in patterns)
    )
    for name in WEIGHT_FILES:
        if name in offered:
            wanted.append(name)
            break
        if (index := name + INDEX_SUFFIX) in offered:
            wanted += [
                index,
                *shard_names(Path(hub.hf_hub_download(model, index, revision=revision))),
            ]
            break
    else:
        wanted += filter(None, [quantizer_weight_file(offered)])
    if folder and folder.name == info.sha:
        wanted = [name for name in wanted if not (folder / name).exists()]
    # One at a time on this thread, where Ctrl-C can interrupt it. Bars show only on a terminal.
    for number, name in enumerate(wanted, 1):
        log.info("Downloading %s (file %d of %d)", name, number, len(wanted))
        hub.hf_hub_download(model, name, revision=revision)
    if not (folder := _cached_folder(model, revision)):
        raise FileNotFoundError("it has no config.json")
    return folder


def _holds_weights(folder: Path) -> bool:
    for name in WEIGHT_FILES:
        if (folder / name).exists():
            return True
        if (index := folder / (name + INDEX_SUFFIX)).exists():
            return all((folder / shard).exists() for shard in shard_names(index))
    return bool(quantizer_weight_file([file.name for file in folder.iterdir()]))


def _cached_folder(model: str, revision: str | None) -> Path | None:
    config = hub.try_to_load_from_cache(model, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) else None
