"""The matchers of one grammar, and the lexer that they all share.

llguidance builds a lexer's states as texts reach them, and every copy of a matcher uses the same
lexer. That makes masks cheap, but the lexer only grows, and once one text overtaxes it, it fails
for all. So it is replaced in both cases, and each sequence replays its tokens on the new one.
"""

import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from weakref import WeakKeyDictionary

from llguidance import LLMatcher

from ..text.sandbox import TooComplexError

# CPU time stands in for memory, which llguidance does not report: up to about 150 MB a second.
_MAX_GROWTH_SECONDS = 2.0
_WARM_MASK_SECONDS = 0.001  # a quicker mask has added next to nothing
_QUICK_BUILD_SECONDS = 0.05  # the event loop can wait that long
_MAX_REPLAY_SECONDS = 0.2
_ALLOWANCE_SECONDS = 0.02  # well within the work that llguidance allows between two masks


class SharedLexer:
    """Made on a thread, and then used on the event loop alone."""

    def __init__(self, build: Callable[[], LLMatcher], threads: Executor) -> None:
        began = time.thread_time()
        self._start = build()  # never advanced
        self._build, self._threads = build, threads
        self._build_seconds = time.thread_time() - began
        self._growth_seconds = 0.0
        self._worn = False  # it has failed or grown too large, and is to be replaced
        self._matchers: WeakKeyDictionary[object, LLMatcher] = WeakKeyDictionary()
        self._spare = self._order_spare()

    @property
    def weight(self) -> float:
        """The CPU seconds that went into what it holds."""
        return self._build_seconds * (2 if self._spare else 1) + self._growth_seconds

    @property
    def is_usable(self) -> bool:
        return not self._worn or self._can_renew

    @property
    def _can_renew(self) -> bool:
        return not self._spare or self._spare.done()

    def matcher(self, owner: object, tokens: list[int]) -> LLMatcher:
        """The owner's own matcher, which has consumed `tokens`. May raise TooComplexError."""
        if self._worn and self._can_renew:
            self._start = self._spare.result() if self._spare else self._build()
            self._matchers.clear()
            self._spare, self._growth_seconds, self._worn = self._order_spare(), 0.0, False
        if (matcher := self._matchers.get(owner)) is None:
            matcher = self._matchers[owner] = self._replay(tokens)
        return matcher

    def release(self, owner: object) -> None:
        self._matchers.pop(owner, None)

    def mask(self, matcher: LLMatcher) -> bytes:
        began = time.thread_time()
        mask = matcher.compute_bitmask()
        if (spent := time.thread_time() - began) > _WARM_MASK_SECONDS:
            self._growth_seconds += spent
            self._worn |= self._growth_seconds > _MAX_GROWTH_SECONDS
        self.check(matcher)
        return mask

    def check(self, matcher: LLMatcher) -> None:
        """Call after any work that could have broken the lexer."""
        if matcher.is_error() and matcher.get_error().startswith(("lexer error", "panic")):
            self._worn = True

    def _replay(self, tokens: list[int]) -> LLMatcher:
        matcher = self._start.deep_copy()
        began = masked = time.thread_time()
        for first in range(0, len(tokens), 8):
            if (now := time.thread_time()) - began > _MAX_REPLAY_SECONDS:
                raise TooComplexError
            if now - masked > _ALLOWANCE_SECONDS:
                matcher.compute_bitmask()
                masked = time.thread_time()
            matcher.consume_tokens(tokens[first : first + 8])
        return matcher

    def _order_spare(self) -> Future[LLMatcher] | None:
        slow = self._build_seconds > _QUICK_BUILD_SECONDS
        return self._threads.submit(self._build) if slow else None
