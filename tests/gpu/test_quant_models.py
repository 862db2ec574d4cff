"""Quantized models on the tuned path, against the reference ops."""

import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest

import tailrace
from tests.gpu.test_families import GPU, distance, logprobs_of
from tests.support import tiny
from tests.support.offline import Offline
from tests.support.variants import VARIANTS

pytestmark = pytest.mark.gpu

SCRIPT = Path(__file__).parents[2] / "scripts" / "random_gptq.py"


def assert_agrees_and_repeats(folder, **settings):
    engine = Offline(folder, dtype="bfloat16", **GPU, **settings)
    outputs = logprobs_of(engine)
    exact, rounded = (
        logprobs_of(Offline(folder, dtype=name, **settings)) for name in ("float32", "bfloat16")
    )
    assert distance(outputs, exact) < 3 * distance(rounded, exact)
    budget = 13 if engine.ready.decoder_start is None else None
    assert logprobs_of(engine.reset(budget=budget, blocks=11)) == outputs


@pytest.mark.parametrize("bits", ["4", "8"])
def test_a_gptq_checkpoint(bits, tmp_path):
    model = tiny.tiny_llama(hidden_size=192, intermediate_size=1088, mlp_bias=True)
    source, folder = tiny.save(model, tmp_path / "source"), tmp_path / "gptq"
    subprocess.run([sys.executable, SCRIPT, source, folder, "--bits", bits], check=True)
    assert_agrees_and_repeats(folder)


@pytest.mark.parametrize("family", ["llama-biases-wide-heads", "falcon-7b", "flan-t5"])
@pytest.mark.parametrize("kind", ["int8", "nf4", "fp4", "fp8"])
def test_rounding_while_loading(kind, family, tmp_path):
    VARIANTS[family].save(tmp_path)
    assert_agrees_and_repeats(tmp_path, quantize=kind)


def test_making_a_gptq_checkpoint(tmp_path):
    source = tiny.save(tiny.tiny_llama(hidden_size=192, intermediate_size=320), tmp_path / "source")
    (text := tmp_path / "text.txt").write_text(topics["types"], "utf-8")
    options = {"dataset": text, "bits": 8, "samples": 16, "sample_length": 200}
    on_gpu, on_cpu = (
        tailrace.quantize(source, tmp_path / device, device=device, **options)
        for device in ("cuda", "cpu")
    )
    assert on_gpu.perplexity_before == pytest.approx(on_cpu.perplexity_before, 0.03)
    assert on_gpu.perplexity_after == pytest.approx(on_cpu.perplexity_after, 0.03)
    assert_agrees_and_repeats(tmp_path / "cuda")
