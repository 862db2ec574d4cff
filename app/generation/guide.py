"""Follows one sequence through its grammar, and says which tokens may come next."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from llguidance import LLMatcher

from ..errors import RequestError
from .grammar import Grammar, describe_failure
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
        return cls(_bits(eos_ids), _bits(set(options.stop_token_ids)), eos_from, options.min_tokens)

    def premature(self, produced: int) -> int:
        eos = self.eos if produced < self.eos_from else 0
        return eos | self.stops if produced < self.stops_from else eos


class Guide:
    """`min_tokens` and `ignore_eos` hold only for as long as the grammar offers another token."""

    def __init__(self, grammar: Grammar, endings: Endings) -> None:
        self._grammar, self._endings = grammar, endings

    @cached_property
    def _matcher(self) -> LLMatcher:
        return self._grammar.start.deep_copy()  # not before it runs: a queue can be long

    def mask(self, produced: int) -> bytes:
        mask, endings, end_id = self._matcher.compute_bitmask(), self._endings, self._grammar.end_id
        if self._matcher.is_error():
            param, cause = self._grammar.param, describe_failure(self._matcher)
            raise RequestError(f"{param} cannot be enforced: {cause}.", param)
        may_end = mask[end_id // 8] >> end_id % 8 & 1
        if not may_end and produced >= endings.stops_from:
            return mask
        allowed = int.from_bytes(mask, "little")
        if may_end:
            allowed = (allowed | endings.eos | endings.stops) & (1 << end_id) - 1
        return (allowed & ~endings.premature(produced) or allowed).to_bytes(len(mask), "little")

    def completes(self, token: int) -> bool:
        """Take a token, and say whether nothing can follow it. `mask` reports a failure."""
        return self._matcher.consume_token(token) and self._matcher.is_stopped()


def _bits(ids: Collection[int]) -> int:
    packed = bytearray(max(ids, default=0) // 8 + 1)
    for token in ids:
        packed[token // 8] |= 1 << token % 8
    return int.from_bytes(packed, "little")
