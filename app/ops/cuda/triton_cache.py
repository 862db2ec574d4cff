"""Triton's cache on disk, with a checksum for each file.

Triton trusts what it finds there, so a file that a power cut left short would break every later
start. Here a damaged file is a miss, and is compiled again.
"""

import json
import zlib
from pathlib import Path
from typing import Any

from triton.runtime.cache import FileCacheManager


class CheckedCache(FileCacheManager):  # type: ignore[misc]
    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        path: str = super().put(data, filename, binary)
        super().put(_checksum(Path(path)), f"{filename}.crc")
        return path

    def get_file(self, filename: str) -> str | None:
        path = Path(self.cache_dir, filename)
        try:
            return str(path) if Path(f"{path}.crc").read_bytes() == _checksum(path) else None
        except OSError:
            return None

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        return self.put(json.dumps(list(group)), f"{filename}.group")

    def get_group(self, filename: str) -> dict[str, str | None] | None:
        """A kernel's files, if all of them are whole."""
        if not (listing := self.get_file(f"{filename}.group")):
            return None
        group = {name: self.get_file(name) for name in json.loads(Path(listing).read_bytes())}
        return group if all(group.values()) else None


def _checksum(path: Path) -> bytes:
    return b"%08x" % zlib.crc32(path.read_bytes())
