"""Has glibc give freed pixels back. Left alone, it keeps up to 64 MiB for each thread."""

import ctypes
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 2**23  # a full-HD image still reuses memory, and pays for no page faults

_libc = ctypes.CDLL(None)
with suppress(AttributeError):  # another C library
    _libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
    _libc.mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES)


def trim() -> None:
    """Small images leave holes that a large one cannot use."""
    with suppress(AttributeError):
        _libc.malloc_trim(0)
