"""Finds the front process's model folder on another node."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from ....config import EngineSettings
from ....errors import StartupError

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
            return cls(path, ("config.json",), None)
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
        from ....loading.hub import fetch_model  # its import would slow every restart

        return fetch_model(self.hub_id, replace(settings, revision=self.path.name))
