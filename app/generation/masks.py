"""Limits on tokens other than a grammar: allowed ids, bans, and a budget for thinking."""

import copy
from array import array
from collections.abc import Collection
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ..errors import RequestError
from ..text.tokenizer import Tokenizer
from .bans import Phrases
from .guide import Guide, bit_set
from .options import Options
from .thoughts import Thoughts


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
        self.bans = options.bans
        self.mask_bytes = max(vocab_size, tokenizer.size) // 8 + 8
        self._allowed = (1 << min(vocab_size, tokenizer.size)) - 1
        if options.allowed_token_ids is not None:
            self._allowed &= bit_set(options.allowed_token_ids)
        forms = (space + word.lstrip() for word in options.bad_words for space in ("", " "))
        self.words = Phrases(filter(None, (tokenizer.encode(form, False) for form in forms)))
        self._allowed &= ~bit_set(self.words.always_banned)
        self.thought_end = tokenizer.encode(self.thoughts.end, False) if self.thoughts else []

    def allows_any_but(self, tokens: Collection[int]) -> bool:
        return bool(self._allowed & ~bit_set(tokens))

    def allowed_after(self, tokens: list[int]) -> int:
        banned = self.words.banned_after(tokens)
        return self._allowed & ~bit_set(banned) if banned else self._allowed


class _Budget:
    """Counts the tokens of one sequence's thought, and then spells out its end."""

    def __init__(self, limits: Limits, thoughts: Thoughts, tokens: int) -> None:
        self._limits, self._thoughts, self.left = limits, thoughts, tokens
        self._texts: list[str] = []
        self._tracker = thoughts.new_tracker()
        self._tracker.feed("", False)
        self._ended = 0  # tokens of the thought's end that have been forced

    @property
    def is_over(self) -> bool:
        return self._tracker.answer_at is not None

    @property
    def forced(self) -> int | None:
        end = self._limits.thought_end
        spent = self.left <= 0 and self._tracker.thinking
        return end[self._ended] if spent and self._ended < len(end) else None

    def add(self, token: int) -> None:
        self._ended += token == self.forced
        self.left -= self._tracker.thinking
        self._texts.append(self._limits.tokenizer.pieces[token].decode(errors="replace"))
        self._tracker.feed(self._texts[-1], False)
        if not self._tracker.thinking:
            self._ended = 0

    def fork(self) -> "_Budget":
        """A tracker cannot be copied, so a new one reads the text again."""
        other = copy.copy(self)
        other._texts, other._tracker = [], self._thoughts.new_tracker()
        other._tracker.feed("".join(self._texts), False)
        return other


class LimitedMasks:
    """The limits, on top of a grammar if there is one."""

    def __init__(
        self, limits: Limits, guide: Guide | None, prompt: NDArray[np.int32] | None = None
    ) -> None:
        """`prompt` is needed only for the checkpoint's bans."""
        self._limits, self._guide, self._prompt = limits, guide, prompt
        self._output = array("i")
        self._budget = None
        if (thoughts := limits.thoughts) and thoughts.budget is not None:
            self._budget = _Budget(limits, thoughts, thoughts.budget)

    def mask(self, produced: int) -> bytes:
        grammar = _as_bits(self._guide.mask(produced)) if self._guide else -1
        if not (allowed := self._allowed([], grammar, self._budget)):
            raise RequestError(
                "allowed_token_ids and bad_words leave no token that may come next.",
                "allowed_token_ids",
            )
        return allowed.to_bytes(self._limits.mask_bytes, "little")

    def masks_after(self, drafts: list[int], produced: int) -> list[bytes]:
        grammars, masks = [-1] * len(drafts), []
        if self._guide:
            grammars = list(map(_as_bits, self._guide.masks_after(drafts, produced)))
        budget = self._budget
        budget = budget.fork() if budget and budget.left <= len(drafts) else None
        for count, grammar in enumerate(grammars, 1):
            if budget:
                budget.add(drafts[count - 1])
            allowed = self._allowed(drafts[:count], grammar, budget)
            masks.append(allowed.to_bytes(self._limits.mask_bytes, "little"))
        return masks

    def completes(self, token: int) -> bool:
        self._output.append(token)
        if self._budget:
            self._budget.add(token)
            self._budget = None if self._budget.is_over else self._budget
        return bool(self._guide and self._guide.completes(token))

    def close(self) -> None:
        if self._guide:
            self._guide.close()

    def _allowed(self, drafts: list[int], grammar: int, budget: _Budget | None) -> int:
        # A grammar may need the rest of a character before the thought can end.
        if budget and (forced := budget.forced) is not None and grammar >> forced & 1:
            return 1 << forced
        limits = self._limits
        recent = self._output[max(len(self._output) - limits.words.longest_start, 0) :].tolist()
        allowed = limits.allowed_after(recent + drafts) & grammar
        if limits.bans and self._prompt is not None:  # they give way if they would leave no token
            banned = limits.bans.banned_after(self._prompt, self._output + array("i", drafts))
            return allowed & ~bit_set(banned) or allowed
        return allowed


def _as_bits(mask: bytes) -> int:
    return int.from_bytes(mask, "little")
