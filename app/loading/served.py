"""Turns MODEL and --lora-modules into a base model's folder, and one for each adapter."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ..config import EngineSettings
from ..errors import StartupError
from .adapter_config import AdapterConfig
from .files import ADAPTER_FILE, ADAPTER_WEIGHTS, WEIGHT_FILES, find_weights, weight_files
from .heads import verifier_of
from .hub import check_model_folder, fetch_folder, fetch_model

log = logging.getLogger(__name__)

NAME_TAKEN = "The model has that name too; give the adapter another."
_FORM = re.compile(
    r"meta|hf|unsloth|safetensors|sharded|quantized|dynamic|static|block|kv|sym|asym|"
    r"awq|gptq|bnb|autoround|gemm|marlin|(int|nf|bf|(mx|nv)?fp)\d+|\d+bits?|w\d+(a\d+)?|g\d+|\d+g"
)


@dataclass(frozen=True)
class Served:
    base: str  # MODEL, or the base that MODEL names if it is an adapter
    folder: Path
    adapters: dict[str, Path]  # by their names in the API
    tokenizer_folder: Path
    head: Path | None = None  # if MODEL is a draft head, which names its base


@contextmanager
def about_adapter(name: str) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise StartupError(f"The adapter {name} is unusable. {error}") from None


def fetch_served(model: str, settings: EngineSettings) -> Served:
    name, adapters = settings.served_model_name or model, {}
    base, head = model, None
    folder = tokenizer_folder = fetch_folder(model, settings)
    if _is_lone_adapter(folder):
        adapters[name] = folder
        with about_adapter(model):
            base, folder = _fetch_base(_read_adapter(folder), settings)
        if not (tokenizer_folder / "tokenizer.json").exists():  # else it was trained with its own
            tokenizer_folder = folder
    else:
        check_model_folder(model, folder)
        if verifier := verifier_of(model, folder):
            base, head = verifier, folder
            folder = tokenizer_folder = fetch_model(base, replace(settings, revision=None))
    for own, path in settings.adapter_paths.items():
        with about_adapter(own):
            if own in (name, base, *(settings.model_alias or ())):
                raise StartupError(NAME_TAKEN)
            adapters[own] = fetch_adapter(path, folder, settings)
    return Served(base, folder, adapters, tokenizer_folder, head)


def fetch_adapter(path: str, base_folder: Path, settings: EngineSettings) -> Path:
    """A hub id may end in @REVISION."""
    if Path(path).expanduser().is_file():
        raise StartupError(f"{path} is a file; give the folder that holds {ADAPTER_FILE}.")
    repository, at, revision = path.partition("@")
    if at and not Path(path).expanduser().exists():
        folder = fetch_folder(repository, replace(settings, revision=revision))
    else:
        folder = fetch_folder(path, replace(settings, revision=None))
    _check_base_name(_read_adapter(folder).base, base_folder)
    return folder


def local_model(model: str) -> Path | None:
    """If its weights are in that folder, or in the hub's cache."""
    from huggingface_hub import try_to_load_from_cache  # slow, and only adapters need it

    with suppress(StartupError, OSError, ValueError):
        if not (folder := Path(model)).is_dir():
            if not isinstance(config := try_to_load_from_cache(model, "config.json"), str):
                return None
            folder = Path(config).parent
        return folder if all(map(Path.exists, weight_files(find_weights(folder)))) else None
    return None


def other_base(base: str) -> StartupError:
    return StartupError(
        f"It was made for another base model, {base}; "
        f"to apply it even so, take that name out of {ADAPTER_FILE}."
    )


def _check_base_name(named: str, base_folder: Path) -> None:
    """Where the named model is at hand, the workers compare the weights instead."""
    if not named or local_model(named):
        return
    theirs, ours = _hub_id(named), _hub_id(str(base_folder))
    if theirs and ours:
        if not _same_model(theirs, ours):
            raise other_base(f"{theirs}, and not {ours}")
    elif not _same_model(named, ours or str(base_folder)):  # a folder may be called anything
        log.warning("An adapter was made for %r, which may not be the model that is served.", named)


def _hub_id(name: str) -> str | None:
    if cached := re.search(r"models--([\w.-]+?)--([\w.-]+)/snapshots/", name):
        return "/".join(cached.groups())
    return name if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) else None


def _same_model(first: str, second: str) -> bool:
    """A mirror and a quantized copy have the original's name, with words for how they are kept."""
    paths = Path(first.lower()), Path(second.lower())
    owners = {word for path in paths for word in re.split("[-_.]", path.parent.name)}
    one, other = (
        "".join(w for w in re.split("[-_.]", p.name) if not (w in owners or _FORM.fullmatch(w)))
        for p in paths
    )
    return one == other


def _is_lone_adapter(folder: Path) -> bool:
    """Beside a model's weights it may or may not be merged into them, so that is refused."""
    has_model = any(any(folder.glob(f"{file}*")) for file in WEIGHT_FILES)
    return (folder / ADAPTER_FILE).exists() and not has_model


def _read_adapter(folder: Path) -> AdapterConfig:
    config = AdapterConfig(folder)
    if not any((folder / file).exists() for file in ADAPTER_WEIGHTS):
        raise StartupError(f"{folder} holds no {' or '.join(ADAPTER_WEIGHTS)}.")
    return config


def _fetch_base(config: AdapterConfig, settings: EngineSettings) -> tuple[str, Path]:
    cure = "Serve the base model, and give the adapter to --lora-modules."
    if not config.base:
        raise StartupError(f"{ADAPTER_FILE} names no base model. {cure}")
    try:
        return config.base, fetch_model(config.base, replace(settings, revision=config.revision))
    except StartupError as error:
        raise StartupError(f"Its base model {error} {cure}") from None
