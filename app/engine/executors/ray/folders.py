"""Finds the front process's model folder on another node."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from ....config import EngineSettings
from ....errors import StartupError
from ....loading.files import ADAPTER_FILE

_HUB_PREFIX = "models--"  # the hub's cache is laid out as models--OWNER--NAME/snapshots/COMMIT


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    files: tuple[str, ...]  # those that show a copy to be whole
    hub_id: str | None

    @classmethod
    def at(cls, path: Path) -> Self:
        repository = path.parent.parent.name
        if path.parent.name != "snapshots" or not repository.startswith(_HUB_PREFIX):
            settings = ADAPTER_FILE if (path / ADAPTER_FILE).exists() else "config.json"
            return cls(path, (settings,), None)
        hub_id = repository.removeprefix(_HUB_PREFIX).replace("--", "/")
        return cls(path, tuple(file.name for file in path.iterdir()), hub_id)

    def find_or_fetch(self, settings: EngineSettings) -> Path:
        """A download is of the same commit, even if the branch has moved since."""
        if all((self.path / name).exists() for name in self.files):
            return self.path
        if not self.hub_id:
            raise StartupError(
                f"there is no model in {self.path}; put it at that path on every node, "
                "or give a hub id."
            )
        from ....loading.hub import fetch_folder  # its import would slow every restart

        return fetch_folder(self.hub_id, replace(settings, revision=self.path.name))
