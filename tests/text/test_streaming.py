"""Streamed text is the whole text, and both are what the tokenizer itself decodes."""

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.generation.choice import Choice
from tailrace.generation.options import Options
from tailrace.generation.prompts import Prompt
from tailrace.scheduler.sequence import Sequence
from tailrace.text.detokenizer import Detokenizer
from tailrace.text.stops import StopScanner
from tailrace.text.tokenizer import Tokenizer

FRAGMENTS = ["a", "ab", " the", " ", "  ", "\n", ".", " ,", "é", "日本", "🐟", "👩‍👧", "</s>", "▁"]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=4), max_size=12).map("".join)


@pytest.fixture(scope="module")
def tokenizer(tokenizer_folder):
    return Tokenizer.load(tokenizer_folder)


@pytest.fixture(scope="module")
def reference(tokenizer_folder):
    return tokenizers.Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))


@st.composite
def stops_for(draw, text):
    """Parts of the text, near misses of them, and anything at all."""
    starts = st.integers(0, len(text))
    parts = st.builds(lambda at, size: text[at : at + size], starts, st.integers(1, 6))
    candidates = parts | parts.map(lambda part: part + "§") | st.text(max_size=3)
    return [stop for stop in draw(st.lists(candidates, max_size=4)) if stop]


def produce(tokenizer, prompt, tokens, options, reads):
    """The pieces that a reader gets, if it looks after each of the tokens numbered in `reads`."""
    detokenizer = Detokenizer(tokenizer, options.skipped_ids(tokenizer), starts_text=not prompt)
    seq = Sequence(prompt[:], len(tokens))
    choice = Choice(0, Prompt(prompt), seq, options, detokenizer, lambda _: None)
    pieces = []
    for count, token in enumerate(tokens, 1):
        seq.tokens.append(token)
        finish = "length" if count == len(tokens) else None
        if len(seq.tokens) > choice.quiet_until and choice.on_token(token, None, finish):
            break
        if count in reads:
            pieces.append(choice.take().text)
    return [*pieces, choice.take().text], choice


def expected(reference, prompt, tokens, options):
    """The text and whether it stopped, by decoding every prefix afresh."""

    def decode(count):
        before = reference.decode(prompt, options.skip_special_tokens)
        return reference.decode(prompt + tokens[:count], options.skip_special_tokens)[len(before) :]

    whole = decode(len(tokens))
    for count in range(1, len(tokens) + 1):
        text = decode(count)
        while not whole.startswith(text):  # it ends inside a character
            text = text[:-1]
        if found := [(text.index(stop), stop) for stop in options.stop if stop in text]:
            start, stop = min(found)
            return text[:start] + stop * options.include_stop_str_in_output, True
    return whole, False


@settings(max_examples=400)
@given(text=texts, lead=st.sampled_from(["", "Say:"]), data=st.data())
def test_any_text_streams_as_it_decodes(tokenizer, reference, text, lead, data):
    prompt = reference.encode(lead, add_special_tokens=False).ids
    tokens = reference.encode(text, add_special_tokens=False).ids
    options = Options(
        stop=data.draw(stops_for(reference.decode(tokens))),
        include_stop_str_in_output=data.draw(st.booleans()),
        skip_special_tokens=data.draw(st.booleans()),
    )
    wanted, stopped = expected(reference, prompt, tokens, options)
    for reads in (range(len(tokens)), data.draw(st.sets(st.integers(1, 30))), ()):
        pieces, choice = produce(tokenizer, prompt, tokens, options, reads)
        assert "".join(pieces) == wanted
        assert (choice.finish_reason == "stop") == stopped


@settings(max_examples=300)
@given(data=st.data())
def test_any_tokens_stream_as_they_decode(tokenizer, reference, data):
    ids = st.integers(0, 300) | st.integers(0, tokenizer.size - 1)
    # After one stray fallback byte the library also discards the good bytes around it.
    ids = ids.filter(lambda token: not "<0x80>" <= reference.id_to_token(token) <= "<0xFF>")
    tokens = data.draw(st.lists(ids, min_size=1, max_size=12))
    pieces, _ = produce(tokenizer, [], tokens, Options(), range(len(tokens)))
    assert "".join(pieces) == reference.decode(tokens)


def test_a_continuation_keeps_its_leading_space(tokenizer, reference):
    first, both = (reference.encode(t, add_special_tokens=False).ids for t in ("the", "the name"))
    assert produce(tokenizer, first, both[len(first) :], Options(), ())[0] == [" name"]


@given(st.lists(st.text("abc", max_size=3)), st.lists(st.text("abc", min_size=1), max_size=3))
def test_only_what_may_start_a_stop_string_is_held_back(pieces, stops):
    scanner, seen, shown = StopScanner(stops), "", ""
    for piece in pieces:
        seen, shown = seen + piece, shown + scanner.add(piece)
        if scanner.matched:
            break
        tails = [seen[at:] for at in range(len(seen))]
        held = next((tail for tail in tails if any(s.startswith(tail) for s in stops)), "")
        assert shown + held == seen
    assert not any(stop in shown for stop in stops)


def test_tokens_are_found_in_the_text_as_written(tokenizer):
    text = " the  e\u0301nd of it"
    ids = tokenizer.encode(text)
    starts = tokenizer.starts(text, ids, add_special_tokens=True)
    assert (len(starts), starts[0], starts) == (len(ids), 0, sorted(starts))
    assert text.index(" of") in starts
    assert tokenizer.starts("other", ids, add_special_tokens=True) is None
