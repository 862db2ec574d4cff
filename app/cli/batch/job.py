"""What makes two runs the same job. Every output line carries it, so that a rerun can tell."""

import dataclasses
import os
from collections.abc import Iterable
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec

from ...config import EngineSettings
from ...errors import TailraceError
from ...loading.fingerprint import sampled_digest
from ...loading.hub import SETTINGS_FILES
from ...loading.served import fetch_served

# These choose where and how fast a job runs, or let a failed line pass, so a rerun may change
# them. Every other setting counts as a change to the answers.
_FREE_SETTINGS = {
    "allowed_media_domains",
    "attention",
    "device",
    "enable_admin",
    "enable_lora",
    "enable_prefix_caching",
    "enforce_eager",
    "executor",
    "gpu_memory_utilization",
    "kv_cache_tokens",
    "language_model_only",
    "limit_mm_per_prompt",
    "max_lora_rank",
    "max_loras",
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
_SAMPLES = 256  # a rerun has no dates to go by, so it reads more of each file than a restart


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
        served = fetch_served(model, settings)
        folders = served.folder, *served.adapters.values()
        name = path.resolve() if (path := Path(model).expanduser()).is_dir() else model
        flags = {key: value for key, value in sampling.items() if value is not None} | {
            field.name: value
            for field in dataclasses.fields(settings)
            if field.name not in _FREE_SETTINGS
            and (value := getattr(settings, field.name)) != field.default
        }
        try:
            for flag, path in _named_files(settings).items():
                flags[flag] = sampled_digest(path, _SAMPLES)
            files = [file for folder in folders for file in _model_files(folder)]
            contents = [sampled_digest(f, _SAMPLES).encode() for f in files if f.is_file()]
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


def _named_files(settings: EngineSettings) -> dict[str, Path]:
    """The flags that name a file. It may be edited between runs, so its contents count."""
    names = {"chat_template": settings.chat_template or ""}
    if settings.generation_config not in ("auto", "vllm"):
        names["generation_config"] = f"{settings.generation_config}/generation_config.json"
    paths = {flag: os.path.expanduser(name) for flag, name in names.items()}
    return {flag: Path(path) for flag, path in paths.items() if os.path.isfile(path)}


def _model_files(folder: Path) -> list[Path]:
    return sorted({file for pattern in _MODEL_FILES for file in folder.glob(pattern)})


def _digest(pieces: Iterable[bytes]) -> str:
    digest = blake2b(digest_size=5)
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()
