"""Keeps a request's files or pixels in memory while they are few, and the rest in TMPDIR."""

import os
import tempfile
import threading
import weakref
from functools import cached_property

from ..errors import EngineError


class Spool:
    """Any thread may use it. Its unnamed file goes with the last thing that it keeps."""

    def __init__(self, in_memory: int) -> None:
        self._room, self._end, self._lock = in_memory, 0, threading.Lock()

    def keep(self, data: bytes) -> "bytes | Spooled":
        with self._lock:
            if len(data) <= self._room:
                self._room -= len(data)
                return data
            start, rest = self._end, memoryview(data)
            try:
                while rest:
                    written = os.pwrite(self.descriptor, rest, self._end)
                    self._end, rest = self._end + written, rest[written:]
            except OSError as error:
                raise EngineError(
                    f"The server cannot keep images in its temporary folder ({error.strerror})."
                ) from None
            return Spooled(self, start, len(data))

    @cached_property
    def descriptor(self) -> int:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file.fileno()


class Spooled:
    """Not a dataclass, whose fields msgspec would encode in place of its bytes."""

    def __init__(self, spool: Spool, start: int, size: int) -> None:
        self._spool, self._start, self._size = spool, start, size

    def __len__(self) -> int:
        return self._size

    def __bytes__(self) -> bytes:
        return os.pread(self._spool.descriptor, self._size, self._start)
