"""Turns MODEL and --lora-modules into a base model's folder, and one for each adapter."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ..config import EngineSettings
from ..errors import StartupError
from .adapter_config import AdapterConfig
from .files import ADAPTER_FILE, ADAPTER_WEIGHTS, WEIGHT_FILES
from .hub import check_model_folder, fetch_folder, fetch_model

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Served:
    base: str  # MODEL, or the base that MODEL names if it is an adapter
    folder: Path
    adapters: dict[str, Path]  # by their names in the API
    tokenizer_folder: Path


@contextmanager
def about_adapter(name: str) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise StartupError(f"The adapter {name} is unusable. {error}") from None


def fetch_served(model: str, settings: EngineSettings) -> Served:
    name, adapters = settings.served_model_name or model, {}
    base = model
    folder = tokenizer_folder = fetch_folder(model, settings)
    if _is_lone_adapter(folder):
        adapters[name] = folder
        with about_adapter(model):
            base, folder = _fetch_base(_read_adapter(folder), settings)
        if not (tokenizer_folder / "tokenizer.json").exists():  # else it was trained with its own
            tokenizer_folder = folder
    else:
        check_model_folder(model, folder)
    taken, strangers = {name, base, *(settings.model_alias or ())}, list[str]()
    for own, path in settings.adapter_paths.items():
        with about_adapter(own):
            if own in taken:
                raise StartupError("The model has that name too; give the adapter another.")
            adapters[own] = _fetch_adapter(path, settings)
            named = _read_adapter(adapters[own]).base
        if named and not _same_name(named, base):
            strangers.append(f"{own} ({named})")
    if strangers:  # a copy, a mirror and a quantized version of the right base all look like this
        log.warning("These adapters name another base than %s: %s.", base, ", ".join(strangers))
    return Served(base, folder, adapters, tokenizer_folder)


def _is_lone_adapter(folder: Path) -> bool:
    """Beside a model's weights it may or may not be merged into them, so that is refused."""
    has_model = any(any(folder.glob(f"{file}*")) for file in WEIGHT_FILES)
    return (folder / ADAPTER_FILE).exists() and not has_model


def _fetch_adapter(path: str, settings: EngineSettings) -> Path:
    """A hub id may end in @REVISION."""
    if Path(path).expanduser().is_file():
        raise StartupError(f"{path} is a file; give the folder that holds {ADAPTER_FILE}.")
    repository, at, revision = path.partition("@")
    if at and not Path(path).expanduser().exists():
        return fetch_folder(repository, replace(settings, revision=revision))
    return fetch_folder(path, replace(settings, revision=None))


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


def _same_name(first: str, second: str) -> bool:
    return Path(first).name.lower() == Path(second).name.lower()
