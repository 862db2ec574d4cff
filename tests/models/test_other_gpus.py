"""The Triton kernels, compiled here for GPUs that need not be here, and their cache on disk."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

SCRIPT = Path(__file__).parents[2] / "scripts/cross_compile.py"


def cross_compile(cache, chip, *jobs):
    """In a process of its own, since this one may have Triton's interpreter for a compiler."""
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    command = [sys.executable, SCRIPT, "--chips", str(chip), "--jobs", *jobs]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"sm_{chip} {job} " in done.stdout for job in jobs)
    return done.stdout


def test_the_largest_kernels_fit_the_least_shared_memory(tmp_path):
    cross_compile(tmp_path, 120, "fp8", "int8", "latent-attention")


def test_attention_keeps_to_one_kind_of_tensor_core_instruction(tmp_path):
    cross_compile(tmp_path, 100, "attention-64")


def test_a_damaged_cache_is_compiled_again(tmp_path):
    wanted = cross_compile(tmp_path, 86, "dense")
    binaries = {path: path.read_bytes() for path in sorted(tmp_path.glob("*/*.cubin"))}
    cut, gone, bad_metadata, bad_listing, *whole = binaries
    cut.write_bytes(binaries[cut][:1000])
    gone.unlink()
    bad_metadata.with_suffix(".json").write_text("{")
    bad_listing.with_suffix(".json.group").write_text("")
    written = [path.stat().st_mtime_ns for path in whole]
    assert cross_compile(tmp_path, 86, "dense") == wanted
    assert all(path.stat().st_size == len(code) for path, code in binaries.items())
    assert [path.stat().st_mtime_ns for path in whole] == written != []
