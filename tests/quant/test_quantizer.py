"""`tailrace quantize`, and the Python function."""

import itertools
import json
import math
import os
import re
import signal
import subprocess
import sys
from pydoc_data.topics import topics
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import tailrace
from tailrace.chat.template import ChatTemplate
from tailrace.quantizer import output
from tailrace.quantizer.dataset import read_pieces
from tailrace.quantizer.gptq import gptq
from tailrace.text.tokenizer import Tokenizer
from tests.quant import foreign
from tests.quant.test_formats import PROMPT, assert_matches
from tests.support import tiny
from tests.support.offline import Offline, logprob_errors
from tests.support.variants import VARIANTS

SMALL = {"samples": 8, "sample_length": 48, "device": "cpu"}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(topics["types"][:4000], "utf-8")
    return path


def unpack_with_autoround(model, folder, bits, size):
    tensors = load_file(folder / "model.safetensors")
    for name, weight in foreign.layer_matrices(model):
        layer = foreign.gptq_layer(bits, size, *reversed(weight.shape))
        layer.load_state_dict({part: tensors[f"{name}.{part}"] for part in layer.state_dict()})
        weight.copy_(foreign.unpack_gptq(layer))


def perplexity(model, pieces):
    with torch.no_grad():
        return math.exp(model(torch.tensor(pieces), labels=torch.tensor(pieces)).loss)


@pytest.mark.parametrize(
    ("family", "bits", "size"),
    [
        ("qwen2-window", 4, 64),
        ("gpt2", 8, -1),
        ("falcon-40b", 4, 32),
        ("bloom", 4, 128),
        ("neox", 8, 32),
    ],
)
def test_autoround_reads_the_result_and_transformers_finds_the_perplexities(
    family, bits, size, text, tmp_path
):
    source, out = tmp_path / "source", tmp_path / "new" / "out"
    model = foreign.FAMILIES[family].save(source)
    result = tailrace.quantize(source, out, dataset=text, bits=bits, group_size=size, **SMALL)
    _, held_out = read_pieces(str(text), Tokenizer.load(out), None, 8, 48)
    assert result.perplexity_before == pytest.approx(perplexity(model, held_out), 1e-3)
    unpack_with_autoround(model, out, bits, size)
    assert result.perplexity_after == pytest.approx(perplexity(model, held_out), 1e-3)
    assert_matches(model, out)
    assert os.listdir(out.parent) == ["out"]


@pytest.mark.parametrize("name", ["santacoder", "gpt2-no-prefix", "llama-tied-pickled", "llama"])
def test_other_layouts_keep_their_output(name, text, tmp_path):
    model = VARIANTS[name].save(source := tmp_path / "source")
    tailrace.quantize(source, tmp_path / "out", dataset=text, bits=8, group_size=32, **SMALL)
    [got] = Offline(tmp_path / "out").run([PROMPT], 4, score=True)
    assert logprob_errors(model, PROMPT, got).mean() < 0.05


def test_gptq_beats_rounding_to_nearest_on_inputs_that_it_did_not_see():
    torch.manual_seed(0)
    weight, mixing = (
        torch.randn(64, 300),
        torch.randn(300, 300) / torch.arange(1, 301)[:, None] ** 0.5,
    )
    mixing[:, 7] = 0  # an input that is never active
    seen, unseen = (torch.randn(2, 2000, 300) @ mixing).unbind()
    learned, nearest = (
        gptq(weight, h, 4, 128).dequantize() for h in (seen.T @ seen, torch.eye(300))
    )
    assert (unseen @ (learned - weight).T).norm() < 0.75 * (unseen @ (nearest - weight).T).norm()


def test_the_command(tiny_folder, text, tmp_path):
    command = [sys.executable, "-m", "tailrace", "quantize", tiny_folder, tmp_path / "out"]
    command += ["--dataset", text, "--samples", "4", "--sample-length", "32", "--device", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert re.search(r"31 held-out tokens: [\d.]+ before, [\d.]+ after", done.stdout)
    assert "Quantizing layers: 2/2" in done.stderr
    assert "128 does not divide the 48 inputs of layers.0.self_attn.q_proj" in done.stderr


SIGNALLED_WHILE_WRITING = """
import os, signal, sys
from tailrace.main import main
from tailrace.quantizer import output

def save(*arguments, real=output.save_torch_state_dict, **options):
    real(*arguments, **options)
    os.kill(os.getpid(), number)

number, output.save_torch_state_dict = int(sys.argv.pop(1)), save
main()
"""


@pytest.mark.parametrize(
    ("prefix", "number", "status", "left"),
    [
        ([], signal.SIGTERM, 143, []),
        ([], signal.SIGHUP, 129, []),
        (["nohup"], signal.SIGHUP, 0, ["out"]),
    ],
    ids=["SIGTERM", "SIGHUP", "nohup"],
)
def test_a_signal_leaves_nothing_half_written(
    prefix, number, status, left, tiny_folder, text, tmp_path
):
    command = [
        "env",
        "--default-signal=HUP",
        *prefix,
        sys.executable,
        "-c",
        SIGNALLED_WHILE_WRITING,
    ]
    command += [str(int(number)), "quantize", tiny_folder, tmp_path / "out", "--dataset", text]
    command += ["--samples", "1", "--sample-length", "8", "--device", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, os.listdir(tmp_path)) == (status, left), done.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_lines(encoding, tiny_folder, tmp_path):
    chat = {"messages": [{"role": "user", "content": "f"}]}
    records = ["a", {"text": "b"}, {"prompt": "c", "completion": "d"}, {"prompt": "e"}, chat]
    (path := tmp_path / "data.jsonl").write_text("\n\n".join(map(json.dumps, records)), encoding)
    tokenizer, template = Tokenizer.load(tiny_folder), "[{{ messages[0].content }}]"
    pieces = read_pieces(str(path), tokenizer, ChatTemplate({"default": template}, {}), 1, 7)
    texts = [tokenizer.decode(piece) for [piece] in pieces]
    assert texts == ["<s>a</s>b</s>cd", "<s></s>e</s>[f]"]


def test_a_hub_data_set(tiny_folder, monkeypatch):
    def load_dataset(*name, split, streaming):
        assert (name, split) == (("owner/corpus", "part-1.0"), "train")
        return itertools.repeat({"text": "abc"})

    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(load_dataset=load_dataset))
    pieces = read_pieces("owner/corpus:part-1.0", Tokenizer.load(tiny_folder), None, 2, 5)
    assert pieces == ([[tiny.BOS, *b"abc", tiny.EOS]] * 2, [[tiny.BOS, *b"abc", tiny.EOS]])
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(tailrace.TailraceError, match="pip install datasets"):
        read_pieces("owner/corpus", Tokenizer.load(tiny_folder), None, 2, 5)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b'"abc"', {}, "has 4 tokens, too few"),
        (b'"abc"\n{oops', {}, "Line 2 of .* is not JSON"),
        (b'{"body": 1}', {}, "Line 1 of .* has no text"),
        (b"\xff\xfe\x00", {}, "not UTF-8"),
        (b"", {"dataset": "absent.txt"}, "Cannot read absent.txt"),
        (b"", {"dataset": None}, "--dataset"),
        (b"", {"bits": 3}, "--bits must be 4 or 8"),
        (b"", {"group_size": 100}, "--group-size must be a multiple of 32"),
    ],
)
def test_bad_input(content, options, message, tiny_folder, tmp_path):
    (path := tmp_path / "data.jsonl").write_bytes(content)
    with pytest.raises(tailrace.TailraceError, match=message):
        tailrace.quantize(tiny_folder, tmp_path / "out", **{"dataset": path} | options)
    assert os.listdir(tmp_path) == ["data.jsonl"]


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (VARIANTS["t5"].save, "does not take 't5'"),
        (lambda to: foreign.gptq(foreign.LLAMA.save(to), to), "already quantized"),
        (lambda to: tiny.save(tiny.tiny_llama(intermediate_size=90), to), "gate_proj is 90 by 48"),
    ],
)
def test_unsuitable_models(save, message, text, tmp_path):
    save(tmp_path)
    with pytest.raises(tailrace.TailraceError, match=message):
        tailrace.quantize(tmp_path, tmp_path / "out", dataset=text, **SMALL)


def test_layers_that_the_config_leaves_out_are_refused(tiny_model, text, tmp_path):
    tiny.edit_json(tiny.save(tiny_model, tmp_path) / "config.json", num_hidden_layers=1)
    with pytest.raises(tailrace.TailraceError, match=r"no use for .*layers\.1\."):
        tailrace.quantize(tmp_path, tmp_path / "out", dataset=text, **SMALL)


def test_nothing_is_overwritten_or_left_half_written(tiny_folder, text, tmp_path, monkeypatch):
    with pytest.raises(tailrace.TailraceError, match="already exists"):
        tailrace.quantize(tiny_folder, tmp_path, dataset=text, **SMALL)

    def fill_the_disk(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(output, "save_torch_state_dict", fill_the_disk)
    with pytest.raises(tailrace.TailraceError, match="No space left"):
        tailrace.quantize(tiny_folder, tmp_path / "out", dataset=text, **SMALL)
    assert os.listdir(tmp_path) == []

    def take_the_name(*_, **__):
        (tmp_path / "out").mkdir()
        (tmp_path / "out" / "theirs").touch()

    monkeypatch.setattr(output, "save_torch_state_dict", take_the_name)
    with pytest.raises(tailrace.TailraceError, match="Cannot write"):
        tailrace.quantize(tiny_folder, tmp_path / "out", dataset=text, **SMALL)
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "theirs"]
