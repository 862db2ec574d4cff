"""What makes two runs the same job. Every output line carries it, so that a rerun can tell."""

import dataclasses
import os
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec

from ...config import EngineSettings
from ...errors import TailraceError
from ...loading.hub import SETTINGS_FILES, fetch_model

# These choose where and how fast a job runs, or let a failed line pass, so a rerun may change
# them. Every other setting counts as a change to the answers.
_FREE_SETTINGS = {
    "attention",
    "device",
    "enable_prefix_caching",
    "enforce_eager",
    "executor",
    "gpu_memory_utilization",
    "kv_cache_tokens",
    "max_model_len",
    "max_num_batched_tokens",
    "max_num_seqs",
    "max_waiting_requests",
    "model_alias",
    "revision",  # the files that it selects are compared instead
    "served_model_name",
    "speculate",
    "step_timeout",
    "tensor_parallel_size",
    "trust_remote_code",
}
_MODEL_FILES = *SETTINGS_FILES, "*.safetensors", "*.bin"
_SAMPLES, _SAMPLE_BYTES = 256, 4096


class Job(NamedTuple):
    """A digest for each part, so that a refusal can say which one differs."""

    input: str
    model: str
    flags: str

    def __str__(self) -> str:
        return "-".join(self)

    @classmethod
    def of(
        cls, lines: dict[int, bytes], model: str, settings: EngineSettings, sampling: dict[str, Any]
    ) -> Self:
        folder = fetch_model(model, settings)
        name = folder.resolve() if Path(model).expanduser().is_dir() else model
        flags = {key: value for key, value in sampling.items() if value is not None} | {
            field.name: value
            for field in dataclasses.fields(settings)
            if field.name not in _FREE_SETTINGS
            and (value := getattr(settings, field.name)) != field.default
        }
        try:
            if (template := settings.chat_template) and os.path.isfile(template):
                flags["chat_template"] = _digest(_sample(Path(template)))
            files = sorted({file for pattern in _MODEL_FILES for file in folder.glob(pattern)})
            contents = [_digest(_sample(file)).encode() for file in files if file.is_file()]
        except OSError as error:
            raise TailraceError(f"Cannot read {error.filename}: {error.strerror}.") from None
        return cls(
            _digest(b"%d %b\n" % numbered for numbered in lines.items()),
            _digest([os.fsencode(name), *contents]),
            _digest([msgspec.json.encode(flags, order="sorted")]),
        )

    def difference(self, other: str) -> str:
        """In words, given another job's string."""
        words = "another input", "another model", "other flags"
        parts = zip(words, self, other.split("-"), strict=True)
        return " and ".join(word for word, ours, theirs in parts if ours != theirs)


def _digest(pieces: Iterable[bytes]) -> str:
    digest = blake2b(digest_size=5)
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


def _sample(path: Path) -> Iterator[bytes]:
    """A small file whole, and evenly spaced pieces of a large one, which is too slow to hash."""
    size = path.stat().st_size
    yield b"%d " % size
    with path.open("rb", buffering=0) as file:
        for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
            yield os.pread(file.fileno(), _SAMPLE_BYTES, offset)
