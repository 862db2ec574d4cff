"""llguidance's matchers: their limits, and their failures in a client's words."""

import functools
import re

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# Looking ahead for forced text has no bound: /(a{9999}){9999}/ would stall every stream.
NO_FORCING = '%llguidance {"no_forcing": true}\n'

# One mask may take about 0.1 s. The other limits would fail a text midway that is cheap enough,
# or would depend on what earlier texts left in the lexer, whose size SharedLexer bounds.
_LIMITS = LLParserLimits(
    step_lexer_fuel=2_000_000,
    step_max_items=2_000_000,
    max_items_in_row=2_000_000,
    max_lexer_states=2**31,
    verbose_errors=False,
)
_OVER_A_LIMIT = re.compile(
    r"lexer error|Too many items|Current row has|fuel|limits\.|too (big|large)|stack level|^panic"
)


def new_matcher(vocabulary: LLTokenizer, source: str) -> LLMatcher:
    matcher = LLMatcher(vocabulary, source, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()  # finds a grammar that allows nothing, and warms the lexer
    if matcher.is_error():
        raise ValueError(describe_failure(matcher))
    return matcher


def try_out(source: str) -> None:
    """For the sandbox: a grammar can overflow the compiler's stack, or occupy it for minutes."""
    source = re.sub(r"<\[\d+\]>", "<[0]>", source)  # this vocabulary has only bytes
    LLMatcher(byte_vocabulary(), source, log_level=0, limits=_LIMITS).compute_bitmask()


@functools.cache
def byte_vocabulary() -> LLTokenizer:
    return LLTokenizer("byte")


def describe_failure(matcher: LLMatcher) -> str:
    """The cause alone, without the listing of a grammar that the client never saw."""
    first, *rest = matcher.get_error().splitlines()
    if first.startswith("NoExtension"):
        return "none of this model's tokens can continue it"
    if first.startswith("at "):
        first = first.partition(": ")[2]
    first = first.removeprefix("failed to compile JSON schema: ")
    if causes := [line.removeprefix("error: ") for line in rest if line.startswith("error: ")]:
        return f"invalid regex: {causes[0]}"[:240].rstrip(".")
    if _OVER_A_LIMIT.search(first):
        return "it is too complex"
    return first.replace("Unimplemented keys", "unsupported keywords")[:240].rstrip(".")
