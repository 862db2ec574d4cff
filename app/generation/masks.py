"""Limits on tokens other than a grammar: allowed ids, bad words, and a budget for thinking."""

from collections import defaultdict
from collections.abc import Collection
from typing import Protocol

from ..errors import RequestError
from ..text.tokenizer import Tokenizer
from .guide import Guide
from .options import Options


class Masks(Protocol):
    """Says which tokens may come next in one sequence. `Guide` has the details."""

    def mask(self, produced: int) -> bytes: ...
    def masks_after(self, drafts: list[int], produced: int) -> list[bytes]: ...
    def completes(self, token: int) -> bool: ...
    def close(self) -> None: ...


class Limits:
    """One request's. Sets of tokens are integers, with a bit for each."""

    def __init__(self, options: Options, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.tokenizer, self.thoughts = tokenizer, options.thoughts
        self.mask_bytes = max(vocab_size, tokenizer.size) // 8 + 8
        self._allowed = (1 << min(vocab_size, tokenizer.size)) - 1
        if options.allowed_token_ids is not None:
            self._allowed &= _bits(options.allowed_token_ids)
        # A word's last token is barred wherever its others have just been written.
        self._barred = defaultdict[tuple[int, ...], list[int]](list)
        for word in options.bad_words:
            for form in (word.lstrip(), " " + word.lstrip()):
                if ids := tokenizer.encode(form, add_special_tokens=False):
                    self._barred[tuple(ids[:-1])].append(ids[-1])
        self._allowed &= ~_bits(self._barred.pop((), ()))
        self._lengths = {len(start) for start in self._barred}
        self.longest_start = max(self._lengths, default=0)
        self.thought_end = tokenizer.encode(self.thoughts.end, False) if self.thoughts else []

    def allows_any_but(self, tokens: Collection[int]) -> bool:
        return bool(self._allowed & ~_bits(tokens))

    def allowed_after(self, tokens: list[int]) -> int:
        barred = [t for n in self._lengths for t in self._barred.get(tuple(tokens[-n:]), ())]
        return self._allowed & ~_bits(barred) if barred else self._allowed


class LimitedMasks:
    """The limits, on top of a grammar if there is one."""

    def __init__(self, limits: Limits, guide: Guide | None) -> None:
        self._limits, self._guide = limits, guide
        self._recent: list[int] = []
        self._tracker, self._budget = None, 0
        if (thoughts := limits.thoughts) and thoughts.budget is not None:
            self._tracker, self._budget = thoughts.new_tracker(), thoughts.budget
            self._tracker.feed("", False)
        self._ended = 0  # tokens of the thought's end that have been forced

    def mask(self, produced: int) -> bytes:
        allowed = self._limits.allowed_after(self._recent)
        grammar = _as_bits(self._guide.mask(produced)) if self._guide else -1
        # A grammar may first need the rest of a character.
        if (forced := self._forced) is not None and grammar >> forced & 1:
            return self._as_bytes(1 << forced)
        if not allowed & grammar:
            raise RequestError(
                "allowed_token_ids and bad_words leave no token that may come next.",
                "allowed_token_ids",
            )
        return self._as_bytes(allowed & grammar)

    def masks_after(self, drafts: list[int], produced: int) -> list[bytes]:
        if self._tracker and self._tracker.answer_at is None:  # none may pass the budget
            drafts = drafts[: max(self._budget - 1, 0)]
        grammars = [-1] * len(drafts)
        if self._guide and drafts:
            grammars = list(map(_as_bits, self._guide.masks_after(drafts, produced)))
        return [
            self._as_bytes(self._limits.allowed_after(self._recent + drafts[:count]) & grammar)
            for count, grammar in enumerate(grammars, 1)
        ]

    def completes(self, token: int) -> bool:
        if kept := self._limits.longest_start:
            self._recent = [*self._recent, token][-kept:]
        if (tracker := self._tracker) and tracker.answer_at is None:
            self._ended += token == self._forced
            self._budget -= tracker.thinking
            tracker.feed(self._limits.tokenizer.pieces[token].decode(errors="replace"), False)
            if not tracker.thinking:
                self._ended = 0
        return bool(self._guide and self._guide.completes(token))

    def close(self) -> None:
        if self._guide:
            self._guide.close()

    @property
    def _forced(self) -> int | None:
        end, spent = self._limits.thought_end, self._budget <= 0
        if spent and self._tracker and self._tracker.thinking and self._ended < len(end):
            return end[self._ended]
        return None

    def _as_bytes(self, allowed: int) -> bytes:
        return allowed.to_bytes(self._limits.mask_bytes, "little")


def _as_bits(mask: bytes) -> int:
    return int.from_bytes(mask, "little")


def _bits(ids: Collection[int]) -> int:
    packed = bytearray(max(ids, default=0) // 8 + 1)
    for token in ids:
        packed[token // 8] |= 1 << token % 8
    return _as_bits(bytes(packed))
