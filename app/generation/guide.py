"""Follows one sequence through its grammar, and says which tokens may come next."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from llguidance import LLMatcher

from ..errors import RequestError
from ..text.matchers import describe_failure
from .grammar import Grammar
from .options import Options


@dataclass(frozen=True)
class Endings:
    """The tokens that end a request's texts, as bit sets."""

    eos: int
    stops: int
    eos_from: float  # how many tokens must come first
    stops_from: int

    @classmethod
    def of(cls, options: Options, eos_ids: frozenset[int]) -> "Endings":
        eos_from = math.inf if options.ignore_eos else options.min_tokens
        return cls(
            bit_set(eos_ids), bit_set(set(options.stop_token_ids)), eos_from, options.min_tokens
        )

    def premature(self, produced: int) -> int:
        eos = self.eos if produced < self.eos_from else 0
        return eos | self.stops if produced < self.stops_from else eos


class Guide:
    """`min_tokens` and `ignore_eos` hold only for as long as the grammar offers another token."""

    def __init__(self, grammar: Grammar, endings: Endings) -> None:
        self._grammar, self._lexer, self._endings = grammar, grammar.lexer, endings
        self._tokens: list[int] = []

    def _matcher(self) -> LLMatcher:
        try:
            return self._lexer.matcher(self, self._tokens)
        except ValueError as error:
            raise self._failure(str(error)) from None

    def _failure(self, cause: str) -> RequestError:
        param = self._grammar.param
        return RequestError(f"{param} cannot be enforced: {cause}.", param)

    def close(self) -> None:
        """Free the matcher, which can be large, while the request's other choices go on."""
        self._lexer.release(self)

    def mask(self, produced: int) -> bytes:
        matcher = self._matcher()
        mask = self._lexer.mask(matcher)
        if matcher.is_error():
            raise self._failure(describe_failure(matcher))
        return self._with_endings(mask, produced)

    def masks_after(self, drafts: list[int], produced: int) -> list[bytes]:
        """The mask after each draft, up to the first that is refused or completes the text."""
        masks: list[bytes] = []
        matcher = self._matcher()
        if not matcher.validate_tokens(drafts[:1]):
            return masks
        matcher = matcher.deep_copy()  # a failure is final, and drafts may never happen
        for count, token in enumerate(drafts, produced + 1):
            if not matcher.consume_token(token) or matcher.is_stopped():
                break
            mask = self._lexer.mask(matcher)
            masks.append(
                bytes(len(mask)) if matcher.is_error() else self._with_endings(mask, count)
            )
        self._lexer.check(matcher)
        return masks

    def _with_endings(self, mask: bytes, produced: int) -> bytes:
        endings, end_id = self._endings, self._grammar.end_id
        may_end = mask[end_id // 8] >> end_id % 8 & 1
        if not may_end and produced >= endings.stops_from:
            return mask
        allowed = int.from_bytes(mask, "little")
        if may_end:
            allowed = (allowed | endings.eos | endings.stops) & (1 << end_id) - 1
        return (allowed & ~endings.premature(produced) or allowed).to_bytes(len(mask), "little")

    def completes(self, token: int) -> bool:
        """Take a token, and say whether nothing can follow it. `mask` reports a failure."""
        matcher = self._matcher()
        self._tokens.append(token)
        consumed = matcher.consume_token(token)
        self._lexer.check(matcher)
        return consumed and matcher.is_stopped()


def bit_set(ids: Collection[int]) -> int:
    """An integer with a bit for each token."""
    packed = bytearray(max(ids, default=0) // 8 + 1)
    for token in ids:
        packed[token // 8] |= 1 << token % 8
    return int.from_bytes(packed, "little")
