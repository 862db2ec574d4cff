"""Each key of generation_config.json is honoured as transformers does it, or refused."""

import json
import random

import numpy as np
import pytest
import torch
from transformers import NoBadWordsLogitsProcessor, NoRepeatNGramLogitsProcessor

from tailrace import LLM
from tailrace.config import EngineSettings
from tailrace.errors import RequestError
from tailrace.generation.bans import Bans
from tailrace.generation.defaults import Defaults
from tailrace.generation.options import Options
from tailrace.text.tokenizer import Tokenizer
from tests.support import tiny


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_bans_equal_those_of_transformers(size):
    draw, phrases = random.Random(size), [[0, 1], [2, 2, 3], [1, 2, 0]]
    bans = Bans(phrases, size)
    for _ in range(100):
        tokens = draw.choices(range(4), k=draw.randint(3, 16))
        scores = torch.zeros(1, 4)
        for processor in NoBadWordsLogitsProcessor(phrases), NoRepeatNGramLogitsProcessor(size):
            scores = processor(torch.tensor([tokens]), scores)
        cut = draw.randint(1, len(tokens))
        banned = bans.banned_after(np.array(tokens[:cut], np.int32), tokens[cut:])
        assert set(banned) == set(scores[0].isinf().nonzero().flatten().tolist())


def test_a_model_with_bans_writes_what_transformers_writes(tiny_model, tmp_path):
    prompt = [5, 6, 7, 5, 6]

    def reference(**rules):
        output = tiny_model.generate(
            torch.tensor([prompt]), do_sample=False, max_new_tokens=40, min_new_tokens=40, **rules
        )
        return output[0, len(prompt) :].tolist()

    free = reference()
    rules = {"bad_words_ids": [[prompt[-1], free[0]]], "no_repeat_ngram_size": 1}
    folder = tiny.save(tiny_model, tmp_path)
    (folder / "generation_config.json").write_text(json.dumps(rules | {"num_beams": 4}))
    with LLM(folder, device="cpu", speculate="ngram") as llm:
        [result] = llm.generate(prompt, temperature=0, max_tokens=40, min_tokens=40)
        assert result.token_ids == reference(**rules) != reference(no_repeat_ngram_size=1)
        with pytest.raises(RequestError, match="asks for num_beams"):
            llm.generate(prompt)


@pytest.mark.parametrize(
    "rule", [{"penalty_alpha": 0.6}, {"min_length": 9}, {"sequence_bias": [[[1, 2], 3.0]]}]
)
def test_a_way_to_decode_that_is_lacking(rule, tmp_path):
    tiny.save_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "generation_config.json").write_text(json.dumps(rule | {"num_beams": 1}))

    def fill(options, **flags):
        defaults = Defaults.read(tmp_path, Tokenizer.load(tmp_path), EngineSettings(**flags))
        return defaults.fill(options)

    with pytest.raises(RequestError, match=f"asks for {next(iter(rule))}[ ,]"):
        fill(Options())
    assert fill(Options(temperature=1)) == Options(temperature=1)
    assert fill(Options(), generation_config="vllm") == Options()
