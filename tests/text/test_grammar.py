"""Whatever path a model takes through the masks, its decoded text meets the constraint."""

import asyncio
import random
import re

import pytest

from tailrace.errors import RequestError
from tailrace.generation.grammar import GrammarCompiler
from tailrace.generation.guide import Endings, Guide
from tailrace.generation.options import Options
from tailrace.text import constraints
from tailrace.text.tokenizer import Tokenizer


def walk(tokenizer, grammar, seed):
    eos, pick = tokenizer.role_id("eos_token"), random.Random(seed).choice
    guide, tokens = Guide(grammar, Endings.of(Options(), frozenset({eos}))), []
    while True:
        bits = bin(int.from_bytes(guide.mask(len(tokens)), "little"))[::-1]
        tokens.append(pick([match.start() for match in re.finditer("1", bits)]))
        if tokens[-1] == eos or guide.completes(tokens[-1]):
            return tokenizer.backend.decode(tokens)


def test_a_text_from_its_start(tokenizer_folder):
    tokenizer = Tokenizer.load(tokenizer_folder)
    compiler = GrammarCompiler(tokenizer, frozenset({tokenizer.role_id("eos_token")}))

    def text(pattern, seed):
        constraint = constraints.Constraint(lambda: constraints.regex(pattern), "regex")
        return walk(tokenizer, asyncio.run(compiler.compile(constraint, starts_text=True)), seed)

    for pattern in ("yes|no", r"[a-z]{2,9} é\d+", " the end"):
        for seed in range(5):
            assert re.fullmatch(pattern, text(pattern, seed))
    if tokenizer_folder.name == "unigram":
        with pytest.raises(RequestError, match="none of this model's tokens"):
            text("a🐟", 0)
    else:
        assert text("a🐟", 0) == "a🐟"
