"""Drafts are verified under the masks that their tokens would have had one by one."""

import pytest

from tailrace.generation.masks import LimitedMasks, Limits
from tailrace.generation.options import Options
from tailrace.generation.thoughts import Thoughts
from tests.chat.templates import load, new_parser, template


@pytest.mark.parametrize("special", [False, True])
def test_masks_for_drafts(special):
    source = template("Hermes", thought="<think></think>" * special)
    tokenizer, _ = load(source)
    thoughts = Thoughts(lambda: new_parser(source), "</think>", budget=4)
    limits = Limits(Options(bad_words=["abb"], thoughts=thoughts), tokenizer, tokenizer.size)
    tokens, masks = tokenizer.encode("<think>abab</think>abab"), LimitedMasks(limits, None)
    single, drafted = [], []
    for at, token in enumerate(tokens):
        single.append(masks.mask(at))
        drafted.append(masks.masks_after(tokens[at : at + 3], at))
        masks.completes(token)
    for at, after in enumerate(drafted[:-3]):
        assert after == single[at + 1 : at + 4]

    allowed = [int.from_bytes(mask, "little") for mask in single]
    forced = [token for token, bits in zip(tokens, allowed, strict=True) if bits == 1 << token]
    assert tokenizer.decode(forced) == "</think>"
    assert [bits >> ord("b") & 1 for bits in allowed[-4:]] == [1, 1, 0, 1]
