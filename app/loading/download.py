"""The process that brings the needed files of a hub model into the cache."""

import contextlib
import json
import logging
import os
import re
import sys
import threading
import warnings
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from ..errors import StartupError
from .files import (
    ADAPTER_FILE,
    INDEX_SUFFIX,
    choose_weights,
    find_weights,
    read_weight_map,
    weight_files,
    with_other_shards,
)
from .redact import redacted

_CONFIGS = "config.json", ADAPTER_FILE
_PARALLEL_FILES = 8


def main() -> None:
    """Writes lines of [kind, text] to stdout, and last a folder or an error."""
    logging.disable()
    warnings.simplefilter("ignore")
    if not os.isatty(2):
        disable_progress_bars()
    _exit_with_parent()
    model, revision, patterns = json.loads(sys.argv[1])
    try:
        _report("folder", str(_fetch(model, revision or constants.DEFAULT_REVISION, patterns)))
    except Exception as error:
        _report("error", f"{model} {_explain(error, revision)}.")
    os._exit(0)


def _report(kind: str, text: str) -> None:
    with contextlib.suppress(BrokenPipeError):  # the parent is gone
        os.write(1, json.dumps([kind, text]).encode() + b"\n")


def _exit_with_parent() -> None:
    """Deletes the files that this process has begun, since no later download would resume them."""
    parts: set[str] = set()
    noting = threading.Lock()

    def note_part(event: str, arguments: tuple[object, ...]) -> None:
        if event == "open" and (path := str(arguments[0])).endswith(".incomplete"):
            with noting:
                parts.add(path)

    def watch() -> None:
        try:
            os.read(0, 1)
            with noting:  # exec first ends the other threads, which would go on making files
                os.execlp("rm", "rm", "-f", "--", *parts)
        finally:
            os._exit(1)

    sys.addaudithook(note_part)
    threading.Thread(target=watch, daemon=True).start()


def _fetch(model: str, revision: str, patterns: list[str]) -> Path:
    cached = _cached_folder(model, revision)
    try:
        return _download(model, revision, patterns, cached)
    except errors.RevisionNotFoundError:
        raise
    except Exception as error:  # offline, refused or cut off: the client raises many types
        if not cached:
            raise
        if not isinstance(error, errors.OfflineModeIsEnabled):
            _report("warning", f"Using the cached {model}, not the hub's ({redacted(error)}).")
        return cached


def _download(model: str, revision: str, patterns: list[str], cached: Path | None) -> Path:
    if re.search(r"[/?#].*@", constants.ENDPOINT.partition("://")[2]):
        # The client would take part of the password for a host or a port, and quote it.
        raise ValueError("the password in HF_ENDPOINT must be percent-encoded")
    # A silent hub must not hold up a model that is already here.
    info = hub.model_info(model, revision=revision, timeout=2 if cached else 10)
    assert info.sha
    commit, offered = info.sha, {file.rfilename for file in info.siblings or ()}
    folder = _repository(model) / "snapshots" / commit

    def download(names: Collection[str], what: str) -> None:
        """File by file: `snapshot_download` lists the commit again, which some mirrors cannot."""
        if missing := [name for name in names if name in offered and not (folder / name).exists()]:
            _report("info", f"Downloading the {what} of {model}.")
            with ThreadPoolExecutor(_PARALLEL_FILES) as pool:
                list(pool.map(partial(hub.hf_hub_download, model, revision=commit), missing))

    # The weights come last, so a folder that has them is whole.
    weights = choose_weights(offered)
    wanted = {name for name in offered if _matches(name, patterns)}
    index = {weights.removesuffix(INDEX_SUFFIX) + INDEX_SUFFIX} & offered if weights else set()
    download(wanted | index, "settings")
    if weights and offered.intersection(_CONFIGS):
        shards = read_weight_map(with_other_shards(folder / weights, offered)).values()
        download(set(shards) or {weights}, "weights")
        if revision != commit and folder != cached:
            _point_branch(_repository(model) / "refs" / revision, commit)
    return folder


def _matches(name: str, patterns: list[str]) -> bool:
    """Unlike the hub's own patterns, a star stays within one folder."""
    return any(fnmatchcase(name, each) and name.count("/") == each.count("/") for each in patterns)


def _point_branch(ref: Path, commit: str) -> None:
    """Only now, so that an update that is cut off leaves the last whole commit in use."""
    with contextlib.suppress(OSError):  # the cache may be read-only
        ref.parent.mkdir(parents=True, exist_ok=True)
        draft = ref.with_name(f"{ref.name}.{os.getpid()}.tmp")
        draft.write_text(commit)
        draft.replace(ref)


def _repository(model: str) -> Path:
    return Path(constants.HF_HUB_CACHE, "--".join(["models", *model.split("/")])).absolute()


def _cached_folder(model: str, revision: str) -> Path | None:
    """If it is whole."""
    found = (hub.try_to_load_from_cache(model, name, revision=revision) for name in _CONFIGS)
    if not (config := next((path for path in found if isinstance(path, str)), None)):
        return None
    folder = Path(config).parent.absolute()
    try:
        return folder if all(map(Path.exists, weight_files(find_weights(folder)))) else None
    except StartupError:
        return None


def _explain(error: Exception, revision: str | None) -> str:
    match error:
        case errors.HFValidationError():
            return "is neither a folder nor a hub id such as openai-community/gpt2"
        case errors.GatedRepoError():
            return "is gated: accept its terms on the hub, and set HF_TOKEN"
        case errors.RevisionNotFoundError():
            return f"has no revision {revision}; check --revision"
        case errors.RepositoryNotFoundError():
            return "is not a folder and not on the hub: check the spelling, or set HF_TOKEN"
    cause = redacted(error).removesuffix(".").removesuffix(": None")  # the hub gave no reason
    return (
        f"is not a folder or in the cache, and could not be downloaded ({cause}): "
        "check the spelling, HF_TOKEN and the connection"
    )
