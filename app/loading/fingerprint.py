"""Tells whether the files that workers load are still the same, without reading them whole."""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from ..errors import StartupError
from .files import (
    ADAPTER_FILE,
    POOLING_FILES,
    PROCESSOR_FILES,
    QUANTIZER_FILES,
    find_weights,
    weight_files,
)

_SAMPLES, _SAMPLE_BYTES = 16, 4096


class Stamp(NamedTuple):
    content: str  # a digest of the size and of samples, which copies on other hosts share
    modified: int  # catches the changes that the samples miss


Fingerprint = dict[str, Stamp]


def fingerprint(folder: Path, with_code: bool = False) -> Fingerprint:
    """Files that cannot be read are left out: the workers report those."""
    files = [folder / name for name in ("config.json", ADAPTER_FILE, *QUANTIZER_FILES)]
    files += (folder / name for name in PROCESSOR_FILES)
    files += (file for pattern in POOLING_FILES for file in folder.glob(pattern))
    files += folder.glob("*.py") if with_code else ()
    with contextlib.suppress(StartupError, OSError):
        files.append(weights := find_weights(folder))
        files += weight_files(weights)
    stamps = {}
    for file in dict.fromkeys(files):
        with contextlib.suppress(OSError):
            stamp = Stamp(sampled_digest(file), file.stat().st_mtime_ns)
            stamps[os.path.relpath(file, folder)] = stamp
    return stamps


def check_unchanged(folder: Path, first: Fingerprint, now: Fingerprint) -> None:
    if changed := {name for name, _ in first.items() ^ now.items()}:
        raise StartupError(
            f"{folder / min(changed)} has changed since the model began to load; "
            "start Tailrace again to serve the new files."
        )


def first_difference(ours: Fingerprint, copy: Fingerprint) -> str | None:
    """A file that another host's copy of the folder lacks, adds, or has other contents in."""
    left, right = ({(name, stamp.content) for name, stamp in each.items()} for each in (ours, copy))
    return min((name for name, _ in left ^ right), default=None)


def sampled_digest(file: Path, samples: int = _SAMPLES) -> str:
    """Of the size and of evenly spaced pieces, which cover a small file whole."""
    with file.open("rb", buffering=0) as opened:
        size = os.fstat(opened.fileno()).st_size
        digest = hashlib.sha256(str(size).encode())
        for offset in range(0, size, max(size // samples, _SAMPLE_BYTES)):
            digest.update(os.pread(opened.fileno(), _SAMPLE_BYTES, offset))
    return digest.hexdigest()
