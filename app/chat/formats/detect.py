"""Finds a model's reply format by having its template write a call, and parsing that."""

import json
import operator
import re
from collections.abc import Collection
from itertools import takewhile

from ...text.tokenizer import Tokenizer
from ..conversation import Tool
from ..events import CallStart
from ..probes import CALL, TOOL, Traits
from .format import ReplyFormat
from .functionary import FUNCTIONARY, NO_THOUGHT, PART, FunctionaryFormat
from .harmony import ANALYSIS, HARMONY, HarmonyFormat
from .known import CALLS, COMMON, HERMES, THINK, THOUGHTS
from .parser import Expected, ReplyParser
from .syntax import CallSyntax, fill

_TAGS = re.compile(r'<[^\s<>{]+(?:>| name=")?|\[[A-Z_]+\]|```json')


def detect_format(source: str, traits: Traits, tokenizer: Tokenizer) -> ReplyFormat:
    added = {token.content for token in tokenizer.backend.get_added_tokens_decoder().values()}
    if "<|channel|>" in source and "<|message|>" in source:
        markers = *ANALYSIS.markers, *HARMONY.markers
        return HarmonyFormat(ANALYSIS, True, HARMONY, _special_ids(markers, tokenizer))
    if traits.new_turn_sample.endswith(PART) and f"{PART}{TOOL['name']}" in traits.call_sample:
        return FunctionaryFormat(NO_THOUGHT, False, FUNCTIONARY, {})
    written = source + traits.new_turn_sample  # a template may put a marker together
    shown = next((thought for thought in THOUGHTS if thought.end in written), None)
    thought = shown or next((thought for thought in THOUGHTS if thought.end in added), THINK)
    calls = _written(traits) if traits.call_form else _mentioned(source, added)
    markers = tuple(m for part in (thought, THINK, calls, *COMMON) if part for m in part.markers)
    return ReplyFormat(thought, shown is not None, calls, _special_ids(markers, tokenizer))


def _special_ids(markers: tuple[str, ...], tokenizer: Tokenizer) -> dict[str, int]:
    joined = "\0".join(markers)
    special = {str(tokenizer.backend.id_to_token(token)): token for token in tokenizer.special_ids}
    return {text: token for text, token in special.items() if text in joined}


def _written(traits: Traits) -> CallSyntax | None:
    """Of the syntaxes that give the template's call back, the one that explains most of it."""
    sample, fits = traits.call_sample, []
    turn = sum(takewhile(bool, map(operator.eq, sample, traits.new_turn_sample)))
    turn = len(sample) - len(sample[turn:].lstrip())  # where the assistant's own text begins
    for rank, syntax in enumerate(CALLS):
        openers = re.finditer("|".join(map(re.escape, syntax.openers)), sample)
        starts = [found.start() for found in openers] + [turn] * bool(syntax.bare)
        if starts := [start for start in starts if _gives_call(syntax, sample[start:])]:
            own = re.escape(syntax.write([(CALL["name"], CALL["arguments"])]))
            exact = re.search(own.replace(fill("{id}", "", 0), r"\w+"), sample)
            fits.append((min(starts), not exact, rank))
    return CALLS[min(fits)[2]] if fits else None


def _gives_call(syntax: CallSyntax, text: str) -> bool:
    parser = ReplyParser(Expected([THINK], [syntax], {TOOL["name"]: Tool(**TOOL)}))
    first = next(iter(parser.feed(text, last=True)), None)
    return isinstance(first, CallStart) and _parsed(parser.calls[0].arguments) == CALL["arguments"]


def _mentioned(source: str, added_tokens: Collection[str]) -> CallSyntax:
    """A template that writes no calls may still ask for them, or the vocabulary have a marker."""
    marked = {s: _TAGS.findall(s.start + s.head) for s in CALLS if s.openers[0][0] in "<["}
    if asked := [s for s, tags in marked.items() if all(tag in source for tag in tags)]:
        return max(asked, key=lambda syntax: len(marked[syntax]))
    return next((syntax for syntax in marked if syntax.openers[0] in added_tokens), HERMES)


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return None
