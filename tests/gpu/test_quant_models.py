"""Quantized models on the tuned path, against the reference ops."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.test_families import GPU, distance, logprobs_of
from tests.support import tiny
from tests.support.offline import Offline

pytestmark = pytest.mark.gpu

SCRIPT = Path(__file__).parents[2] / "scripts" / "random_gptq.py"


def assert_agrees_and_repeats(folder, **settings):
    engine = Offline(folder, dtype="bfloat16", **GPU, **settings)
    outputs = logprobs_of(engine)
    exact, rounded = (
        logprobs_of(Offline(folder, dtype=name, **settings)) for name in ("float32", "bfloat16")
    )
    assert distance(outputs, exact) < 3 * distance(rounded, exact)
    assert logprobs_of(engine.reset(budget=13, blocks=11)) == outputs


@pytest.mark.parametrize("bits", ["4", "8"])
def test_a_gptq_checkpoint(bits, tmp_path):
    model = tiny.tiny_llama(hidden_size=192, intermediate_size=1088, mlp_bias=True)
    source, folder = tiny.save(model, tmp_path / "source"), tmp_path / "gptq"
    subprocess.run([sys.executable, SCRIPT, source, folder, "--bits", bits], check=True)
    assert_agrees_and_repeats(folder)
