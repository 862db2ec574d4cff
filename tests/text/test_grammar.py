"""Whatever path a model takes through the masks, its decoded text meets the constraint."""

import asyncio
import random
import re

import pytest

from tailrace.config import EngineSettings
from tailrace.errors import RequestError
from tailrace.generation import lexer
from tailrace.generation.grammar import GrammarCompiler
from tailrace.generation.guide import Endings, Guide
from tailrace.generation.options import Options
from tailrace.loading.hub import fetch_model
from tailrace.text import constraints
from tailrace.text.tokenizer import Tokenizer
from tests.support.server import GPT2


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


@pytest.fixture(scope="module")
def gpt2():
    tokenizer = Tokenizer.load(fetch_model(GPT2, EngineSettings()))
    compiler = GrammarCompiler(tokenizer, frozenset())

    def guide(pattern):
        constraint = constraints.Constraint(lambda: constraints.regex(pattern), "regex")
        grammar = asyncio.run(compiler.compile(constraint, starts_text=False))
        return Guide(grammar, Endings.of(Options(), frozenset()))

    return tokenizer, guide


def follow(guide, tokens):
    masks = []
    for token in tokens:
        masks.append(guide.mask(0))
        assert masks[-1][token // 8] >> token % 8 & 1
        guide.completes(token)
    return masks


def test_a_new_lexer_gives_the_same_masks(gpt2, monkeypatch):
    tokenizer, guide = gpt2
    tokens, pattern = tokenizer.encode("international waters " * 30), r"(\w+\s?){1,200}"
    masks = follow(guide(pattern), tokens)
    monkeypatch.setattr(lexer, "_MAX_GROWTH_SECONDS", 0.05)
    monkeypatch.setattr(lexer, "_WARM_MASK_SECONDS", 0)
    assert follow(guide(pattern + "x{0}"), tokens) == masks


def test_a_text_that_is_too_complex_fails_alone(gpt2):
    tokenizer, guide = gpt2
    pattern, digits = r"=\d+|-((\w{1,30}\s?){1,30}x?){1,30}", tokenizer.encode("=1234567890123")
    running = guide(pattern)
    first = follow(running, digits[:2])
    with pytest.raises(RequestError, match=r"regex cannot be enforced: it is too complex\.$"):
        follow(guide(pattern), tokenizer.encode("-international" + "ization" * 50))
    assert first + follow(running, digits[2:]) == follow(guide(pattern), digits)
