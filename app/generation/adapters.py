"""The adapters that requests can name, and how they come and go while the model runs."""

import asyncio
import logging
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from ..config import EngineSettings
from ..engine.engine import Engine
from ..errors import (
    RequestError,
    StartupError,
    TailraceError,
    UnknownModelError,
    excerpt,
    first_line,
)
from ..loading.files import ADAPTER_FILE, find_weights
from ..loading.served import NAME_TAKEN, Served, about_adapter, fetch_adapter
from ..protocol import NO_ADAPTER, Command, DropAdapter, LoadAdapter

log = logging.getLogger(__name__)

_MAX_NAME = 256
_MAX_BYTES = 2**31  # in one message to the workers


def first_commands(served: Served) -> dict[str, Command]:
    """They load the adapters that were given at the start, where adapters may change."""
    commands: dict[str, Command] = {}
    for number, (name, folder) in enumerate(served.adapters.items()):
        with about_adapter(name):
            commands[_key(number)] = _read(number, name, folder)
    return commands


class AdapterRegistry:
    """A number is given out once, since it starts the hashes of the adapter's cached prefixes."""

    def __init__(
        self, served: Served, own_names: Collection[str], settings: EngineSettings, engine: Engine
    ) -> None:
        self.folders = dict(served.adapters)  # by name
        self._numbers = {name: number for number, name in enumerate(served.adapters)}
        self._unused_numbers = count(len(self._numbers))
        self._retired: set[int] = set()  # they have no name, but requests may still be open
        self._served, self._own_names, self._settings = served, own_names, settings
        self._engine, self._control = engine, engine.control
        for number in self._numbers.values():
            if isinstance(command := self._control.standing.get(_key(number)), LoadAdapter):
                self._keep(command)

    def number(self, name: str) -> int:
        return self._numbers.get(name, NO_ADAPTER)

    async def load(self, name: str, path: str, replaces: bool) -> None:
        if not self._settings.changes_adapters:
            raise RequestError("There is no room for adapters; start with --enable-lora.")
        if not 0 < len(name) <= _MAX_NAME:
            raise RequestError(f"lora_name must have 1 to {_MAX_NAME} characters.", "lora_name")
        if not path:
            raise RequestError("lora_path must be a folder or a hub id.", "lora_path")
        if name in (self._served.base, *self._own_names) and name not in self._numbers:
            raise RequestError(NAME_TAKEN, "lora_name")
        try:
            command = await asyncio.to_thread(self._fetch, next(self._unused_numbers), name, path)
        except StartupError as error:
            raise RequestError(str(error), "lora_path") from None
        await self._control.exclusively(partial(self._load, command, replaces))

    async def unload(self, name: str) -> None:
        await self._control.exclusively(partial(self._unload, name))

    async def _load(self, command: LoadAdapter, replaces: bool) -> None:
        name = command.name
        if name in self._numbers and not replaces:
            raise RequestError(
                f"The adapter {excerpt(name)} is loaded already; load_inplace replaces it.",
                "lora_name",
            )
        await self._control.command(command)
        self._keep(command)
        self._retired |= {self.number(name)} - {NO_ADAPTER}
        self._numbers[name], self.folders[name] = command.number, Path(command.folder)
        log.info("Loaded the adapter %r from %r.", name, command.folder)
        await self._drop_idle()

    async def _unload(self, name: str) -> None:
        if name not in self._numbers:
            raise UnknownModelError(
                f"There is no adapter {excerpt(name)}.", "lora_name", "model_not_found"
            )
        if name in self._own_names:
            raise RequestError(f"{excerpt(name)} is the model that is served.", "lora_name")
        self._retired.add(self._numbers.pop(name))
        del self.folders[name]
        log.info("Unloaded the adapter %r.", name)
        await self._drop_idle()

    async def _drop_idle(self) -> None:
        """One that still has requests stays in memory until the next change."""
        for number in self._retired - self._engine.adapters_in_use():
            self._control.standing.pop(_key(number), None)
            with suppress(
                TailraceError
            ):  # new workers never get it, and sleeping ones drop it later
                await self._control.command(DropAdapter(number))
                self._retired.remove(number)

    def _keep(self, command: LoadAdapter) -> None:
        self._control.standing[_key(command.number)] = replace(command, vetted=True)

    def _fetch(self, number: int, name: str, path: str) -> LoadAdapter:
        with about_adapter(name):
            try:
                folder = fetch_adapter(path, self._served.folder, self._settings)
            except (OSError, RuntimeError, ValueError) as error:  # too long, or of no user's home
                raise StartupError(f"Its path is invalid: {first_line(error)[:80]}") from None
            return _read(number, name, folder)


def _read(number: int, name: str, folder: Path) -> LoadAdapter:
    """A trainer soon overwrites or deletes the files, and a new worker needs them as they were."""
    try:
        files = folder / ADAPTER_FILE, find_weights(folder)
        if sum(file.stat().st_size for file in files) > _MAX_BYTES:
            raise StartupError("It has over 2 GiB; merge it into its base model.")
        return LoadAdapter(number, name, str(folder), {f.name: f.read_bytes() for f in files})
    except OSError as error:
        raise StartupError(f"Cannot read {error.filename}: {error.strerror}.") from None


def _key(number: int) -> str:
    return f"adapter {number}"
