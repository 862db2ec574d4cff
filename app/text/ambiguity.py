"""Finds patterns that would overtax the lexer partway through a text, so they are refused first.

In a pattern such as `(\\w+\\s?){1,5000}`, a run of letters may be one repeat or many. The lexer
tracks each possible count, so every mask costs more than the last. A trial text shows that.
"""

import random
import re

from llguidance import LLMatcher, LLParserLimits

from .matchers import NO_FORCING, byte_vocabulary

ADVICE = "can match one text in too many ways; lower its counts, or separate its repeats"

_COUNT = re.compile(r"\{\s*,?\d")
# Less fuel than a real matcher has, since a mask over single bytes visits far fewer states.
_LIMITS = LLParserLimits(step_lexer_fuel=350_000, max_lexer_states=2**31)
_TRIALS, _RUNS, _RUN_BYTES = 4, 170, 24


def has_counts(pattern: str) -> bool:
    """Only such a pattern needs a trial."""
    return bool(_COUNT.search(pattern))


def is_too_ambiguous(expression: str) -> bool:
    """For the sandbox. An expression that does not compile is left for the compiler to report."""
    source = f"{NO_FORCING}start: {expression}"
    start = LLMatcher(byte_vocabulary(), source, log_level=0, limits=_LIMITS)
    start.compute_bitmask()
    return not start.is_error() and any(
        _overtaxes(start.deep_copy(), random.Random(seed)) for seed in range(_TRIALS)
    )


def _overtaxes(matcher: LLMatcher, choices: random.Random) -> bool:
    """Writes runs of one character, since those can be divided in the most ways."""
    for _ in range(_RUNS):
        mask = int.from_bytes(matcher.compute_bitmask(), "little")
        allowed = [byte for byte in range(128) if mask >> byte & 1]
        if matcher.is_error() or not allowed:
            break
        inside_string = [byte for byte in allowed if byte != ord('"')]
        matcher.try_consume_tokens([choices.choice(inside_string or allowed)] * _RUN_BYTES)
    return matcher.is_error() and matcher.get_error().startswith("lexer error")
