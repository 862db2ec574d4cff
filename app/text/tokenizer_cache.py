"""Tokenizers as transformers builds them: once, in a subprocess, since that takes seconds."""

import contextlib
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import msgspec
import tokenizers

from ..errors import StartupError
from ..loading import build_tokenizer
from ..loading.files import read_json

_VOCABULARIES = (
    *("tokenizer.json", "tokenizer.*.json", "tekken.json", "vocab.*", "merges.txt"),
    *("*.model", "*.model.v*", "*.tiktoken"),
)
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_MODEL_KEYS = ("model_type", "model_name", "tokenizer_class", "transformers_version")
_DIGEST_BYTES = 32


class Built(msgspec.Struct):
    backend: str  # in the format of tokenizer.json
    size: int
    special_tokens: dict[str, str]
    split_special_tokens: bool
    truncation_side: Literal["left", "right"]
    gives_token_types: bool
    warning: str


def build(folder: Path, trust_remote_code: bool, on_wait: Callable[[int], None] | None) -> Built:
    """`on_wait` gets the likely vocabulary size, where one is known before a slow build ends."""
    inputs = _read_inputs(folder)
    repository = re.search(r"/models--([^/]+)/snapshots/[^/]+$", str(folder))
    name = repository[1].replace("--", "/") if repository else ""

    def meanwhile() -> None:
        if on_wait and (size := _likely_size(inputs)):
            on_wait(size)

    if trust_remote_code and "auto_map" in json.loads(inputs["tokenizer_config.json"]):
        # Remote code may read anything, so what it builds is never kept.
        return _decode(_run(folder, name, True, meanwhile, folder))
    entry = _cache_folder() / _key(inputs, name)
    with contextlib.suppress(OSError):
        stored = entry.read_bytes()
        digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if hashlib.sha256(content).digest() == digest:
            return _decode(content)
    # transformers sees a copy, so nothing that is missing from the key can change the result.
    with tempfile.TemporaryDirectory() as copy:
        for file, data in inputs.items():
            Path(copy, file).write_bytes(data)
        content = _run(Path(copy), name, False, meanwhile, folder)
    with contextlib.suppress(OSError):
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
            Path(scratch, "entry").write_bytes(hashlib.sha256(content).digest() + content)
            Path(scratch, "entry").replace(entry)
    return _decode(content)


def _read_inputs(folder: Path) -> dict[str, bytes]:
    """All that shapes a tokenizer, by file name."""
    settings = {name: read_json(folder / name) for name in _SETTINGS if (folder / name).exists()}
    settings.setdefault("tokenizer_config.json", {}).pop("chat_template", None)
    config = read_json(folder / "config.json", optional=True)
    settings["config.json"] = {key: config[key] for key in _MODEL_KEYS if key in config}
    inputs = {name: json.dumps(content).encode() for name, content in settings.items()}
    for path in sorted(path for pattern in _VOCABULARIES for path in folder.glob(pattern)):
        try:
            if path.is_file():
                inputs[path.name] = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
        except OSError as error:
            raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    return inputs


def _key(inputs: dict[str, bytes], name: str) -> str:
    script = Path(build_tokenizer.__file__).read_bytes()
    parts = inputs, name, script, version("transformers"), tokenizers.__version__
    return hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest()


def _cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "tailrace", "tokenizers")


def _likely_size(inputs: dict[str, bytes]) -> int | None:
    def parse(name: str) -> Any:
        return msgspec.json.decode(inputs.get(name, b"{}"))

    with contextlib.suppress(ValueError, LookupError, TypeError):  # the build names the fault
        saved = parse("tokenizer.json")
        return 1 + max(
            len(saved["model"]["vocab"]) - 1,
            *(int(token["id"]) for token in saved["added_tokens"]),
            *map(int, parse("tokenizer_config.json").get("added_tokens_decoder", ())),
            *map(int, parse("added_tokens.json").values()),
            0,
        )
    return None


def _run(
    source: Path, name: str, trusted: bool, meanwhile: Callable[[], None], shown: Path
) -> bytes:
    with tempfile.NamedTemporaryFile() as output:
        arguments = str(source), name, output.name, "trusted" if trusted else "untrusted"
        with subprocess.Popen(
            [sys.executable, "-P", build_tokenizer.__file__, *arguments],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
        ) as process:
            try:
                meanwhile()
                errors = process.communicate()[1].decode(errors="replace")
            finally:
                process.kill()
        if not process.returncode:
            return output.read()
    # The last exception in the traceback, whose message may have several lines.
    raised = re.findall(r"^[\w.]*(?:Error|Exception): (.*)", errors, re.MULTILINE)
    cause = raised[-1] if raised else f"transformers ended with status {process.returncode}"
    raise unusable(shown, cause.replace(str(source), str(shown)).rstrip(".: "))


def unusable(folder: Path, cause: str) -> StartupError:
    if (folder / "tokenizer.json").exists():
        return StartupError(f"Cannot read {folder / 'tokenizer.json'} or its settings: {cause}.")
    return StartupError(
        f"{folder} has no tokenizer.json and no other usable tokenizer ({cause}); "
        "copy the model's tokenizer files into it."
    )


def _decode(content: bytes) -> Built:
    return msgspec.json.decode(content, type=Built)
