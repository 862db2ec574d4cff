"""Compiles the kernels for this host, keeps the result on disk, and loads it."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

SOURCES = Path(__file__).parent
# Without contraction, two copies of one loop round alike however the compiler treats each.
FLAGS = ["-std=gnu11", "-O2", "-fPIC", "-pthread", "-ffp-contract=off", "-fno-math-errno"]

_TYPES = {"p": ctypes.c_void_p, "f": ctypes.c_float, "i": ctypes.c_int, "l": ctypes.c_long}
_SIGNATURES = {
    "set_threads": "i",
    "multiply": "pppii",
    "multiply_heads": "ppplliii",
    "mix_experts": "ppppi",
    "add_lora": "ppppppllllliiiiil",
    "read_rows": "ppipi",
    "norm": "ppppppffiiii",
    "activate": "ppiiiii",
    "rotate_and_cache": "ppppppppppfiiiiiiii",
    "rotate_and_cache_latent": "pppppppppfllliiiiii",
    "attend": "pppppppffiiii",
    "gated_delta": "ppppppppflli",
    "sample": "pppiiii",
    "truncate_scores": "ppii",
}


class BuildError(Exception):
    """The kernels cannot be built or loaded. The message is one line."""


def load_kernels() -> ctypes.CDLL:
    try:
        return _load(os.environ.get("CC") or "cc")
    except (OSError, ValueError) as error:
        raise BuildError(str(error)) from None


@cache
def _load(compiler: str) -> ctypes.CDLL:
    # Every 64-bit Arm has NEON, which is all that the kernels use there.
    native = ["-march=native"] if platform.machine() == "x86_64" else []
    command = [*shlex.split(compiler), *FLAGS, *native]
    name = f"cpu-{_fingerprint(command)}.so"
    with suppress(OSError):  # there may be nowhere to keep it
        folder = _cache_folder()
        if _is_whole(folder / name):
            return _open(folder / name)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            return _open(_build(command, Path(scratch)).replace(folder / name))
    with tempfile.TemporaryDirectory() as scratch:
        return _open(_build(command, Path(scratch)))


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tailrace")


def _fingerprint(command: list[str]) -> str:
    """The predefined macros name the compiler's version and each feature of the CPU."""
    macros = _run([*command, "-dM", "-E", "-x", "c", os.devnull])
    digest = hashlib.sha256(repr((command, sorted(macros.splitlines()))).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:24]


def _build(command: list[str], scratch: Path) -> Path:
    def compile_one(source: Path) -> str:
        target = str(scratch / f"{source.stem}.o")
        _run([*command, "-c", str(source), "-o", target])
        return target

    with ThreadPoolExecutor() as threads:
        objects = list(threads.map(compile_one, sorted(SOURCES.glob("*.c"))))
    library = scratch / "kernels.so"
    _run([*command, "-shared", *objects, "-lm", "-o", str(library)])
    code = library.read_bytes()
    library.write_bytes(code + hashlib.sha256(code).digest())  # the loader ignores what follows
    return library


def _is_whole(library: Path) -> bool:
    """The loader does not check: a library that was cut short kills the process with SIGBUS."""
    content = library.read_bytes() if library.exists() else b""
    return hashlib.sha256(content[:-32]).digest() == content[-32:]


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
        )
    except OSError as error:
        raise BuildError(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        lines = [*done.stderr.splitlines(), f"status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[0])
        raise BuildError(f"{command[0]} failed: {cause}")
    return done.stdout


def _open(path: Path) -> ctypes.CDLL:
    kernels = ctypes.CDLL(str(path))
    for name, letters in _SIGNATURES.items():
        getattr(kernels, name).argtypes = [_TYPES[letter] for letter in letters]
    return kernels
