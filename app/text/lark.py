"""Checks a finished text against a client's Lark grammar."""

from llguidance import LLMatcher

from . import sandbox
from .matchers import byte_vocabulary, new_matcher


def fits(text: str, grammar: str) -> bool:
    """Blocks, so keep it off the event loop. A grammar that cannot be used is a ValueError."""
    return sandbox.call(_fits, text.encode(), grammar)


def _fits(text: bytes, grammar: str) -> bool:
    matcher = new_matcher(byte_vocabulary(), LLMatcher.grammar_from_lark(grammar))
    return matcher.consume_tokens(list(text)) and matcher.is_accepting()
