"""Finds a model's reply format from its template, which is its own oracle."""

import json
import operator
from collections.abc import Collection
from itertools import takewhile

from ...text.tokenizer import Tokenizer
from ..conversation import Tool
from ..probes import CALL, TOOL, Traits
from .format import ReplyFormat
from .known import CALLS, COMMON, HERMES, THINK, THOUGHTS
from .parser import Expected, ReplyParser
from .syntax import CallSyntax


def detect_format(source: str, traits: Traits, tokenizer: Tokenizer) -> ReplyFormat:
    added = {token.content for token in tokenizer.backend.get_added_tokens_decoder().values()}
    shown = next((thought for thought in THOUGHTS if thought.end in source), None)
    thought = shown or next((thought for thought in THOUGHTS if thought.end in added), THINK)
    calls = _written(traits) if traits.shows_calls else _mentioned(source, added)

    markers = [thought.start, thought.end, THINK.start, THINK.end]
    markers += [marker for syntax in (calls, *COMMON) if syntax for marker in syntax.markers]
    joined = "\0".join(markers)
    special = {str(tokenizer.backend.id_to_token(token)): token for token in tokenizer.special_ids}
    used = {text: token for text, token in special.items() if text in joined}
    return ReplyFormat(thought, shown is not None, calls, used)


def _written(traits: Traits) -> CallSyntax | None:
    """Of the syntaxes that give the template's call back, the one that explains most of it."""
    sample, fits = traits.call_sample, []
    same = takewhile(bool, map(operator.eq, sample, traits.new_turn_sample))
    turn = sum(same)  # where the assistant's own text begins
    tools = {TOOL["name"]: Tool(**TOOL)}
    for rank, syntax in enumerate(CALLS):
        starts = [sample.find(opener) for opener in syntax.openers] + [turn] * bool(syntax.bare)
        for start in filter((0).__le__, starts):
            parser = ReplyParser(Expected([THINK], [syntax], tools))
            parser.feed(sample[start:], last=True)
            if parser.calls and _parsed(parser.calls[0].arguments) == CALL["arguments"]:
                exact = syntax.write([(CALL["name"], CALL["arguments"])]) in sample
                fits.append((not exact, start, rank))
    return CALLS[min(fits)[2]] if fits else None


def _mentioned(source: str, added_tokens: Collection[str]) -> CallSyntax:
    """A template that writes no calls may still ask for them, or the vocabulary have a marker."""
    for place in source, added_tokens:
        for syntax in CALLS:
            if syntax.openers[0] in place and syntax.openers[0][0] in "<[":
                return syntax
    return HERMES


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return None
