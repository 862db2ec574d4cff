"""What a checkpoint's settings do to a request that leaves them open."""

import json
import os
import shutil

import pytest

from tailrace.config import EngineSettings
from tailrace.errors import StartupError
from tailrace.generation.defaults import Defaults
from tailrace.generation.options import Options
from tailrace.text.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.server import Server


@pytest.fixture
def read(tmp_path):
    tiny.save_tokenizer(tmp_path)

    def read(config=None, flags=None, **generation):
        (tmp_path / "config.json").write_text(json.dumps(config or {}))
        (tmp_path / "generation_config.json").write_text(json.dumps(generation))
        return Defaults.read(tmp_path, Tokenizer.load(tmp_path), EngineSettings(**flags or {}))

    return read


def test_every_eos_counts(read):
    config = {"eos_token_id": 0, "text_config": {"eos_token_id": [1]}}
    assert read(config, eos_token_id=2).eos_ids == {0, 1, 2, tiny.EOS}


def test_a_request_outranks_the_checkpoint(read):
    defaults = read(stop_strings="END", min_new_tokens=4, sequence_bias=[[[5], 2.0], [[6], 1.0]])
    filled = defaults.fill(Options())
    assert (filled.stop, filled.min_tokens) == (("END",), 4)
    filled = defaults.fill(Options(stop=["x"], max_tokens=2))
    assert (filled.stop, filled.min_tokens) == (["x"], 2)
    assert defaults.resolve(Options(logit_bias={6: -1}), tiny.VOCAB).logit_bias == {5: 2, 6: -1}


def test_the_flags_outrank_the_checkpoint_but_keep_its_eos(read, tmp_path):
    def with_flags(**flags):
        defaults = read(flags=flags, do_sample=False, top_k=7, eos_token_id=2)
        assert defaults.eos_ids == {2, tiny.EOS}
        return defaults.sampling["temperature"], defaults.sampling["top_k"]

    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "generation_config.json").write_text('{"top_k": 3}')
    assert with_flags() == (0, 7)
    assert with_flags(generation_config="vllm") == (1, 0)
    assert with_flags(generation_config=str(tmp_path / "other")) == (1, 3)
    assert with_flags(override_generation_config='{"temperature": 0.5}') == (0.5, 7)
    with pytest.raises(StartupError, match="--generation-config takes"):
        with_flags(generation_config=str(tmp_path / "missing"))
    with pytest.raises(StartupError, match="--override-generation-config takes"):
        with_flags(override_generation_config="[]")


def test_an_invalid_token_is_named(read):
    with pytest.raises(StartupError, match="invalid suppress_tokens"):
        read(suppress_tokens=[-1])


def test_a_new_eos_ends_the_text_and_suppressed_tokens_never_come(tiny_folder, tmp_path):
    """The new token also makes the vocabulary larger than the workers were first told."""
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token": "<end>"}))
    banned = {"suppress_tokens": list(range(98)), "bad_words_ids": [[i] for i in range(99, 257)]}
    (folder / "generation_config.json").write_text(json.dumps(banned))
    # With no compiler, the empty cache does not cost a build of the kernels too.
    cold = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "CC": "false"}
    with Server(folder, env=os.environ | cold) as server:
        body = {"prompt": "x", "return_token_ids": True, "max_tokens": 20}
        choice = server.choice(**body, logit_bias={tiny.VOCAB: 100})
        assert (choice["token_ids"], choice["finish_reason"]) == ([tiny.VOCAB], "stop")
        assert set(server.choice(**body, ignore_eos=True)["text"]) == {"b"}
