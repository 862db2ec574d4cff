"""Reads text that arrives in pieces. No answer depends on where the pieces were cut."""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]  # yields whenever it needs more text
Sink = Callable[[str], object]

LOOKAHEAD = 320  # room for a call's markers and the longest name; bounded, so time stays linear
_SPACE = re.compile(r"\s*")


class Scanner:
    def __init__(self) -> None:
        self.text, self.at, self._dropped = "", 0, 0
        self.ended = False
        self.cut = False  # it was ended for the model, by a limit or a stop string

    def add(self, piece: str, last: bool, cut: bool) -> None:
        self._dropped += self.at
        self.text, self.at, self.ended, self.cut = self.text[self.at :] + piece, 0, last, cut

    def put_back(self, text: str) -> None:
        """The last text that was passed."""
        self._dropped += self.at - len(text)
        self.text, self.at = text + self.text[self.at :], 0

    @property
    def position(self) -> int:
        return self._dropped + self.at

    @property
    def exhausted(self) -> bool:
        return self.ended and self.at == len(self.text)

    def advance(self, count: int) -> str:
        self.at += count
        return self.text[self.at - count : self.at]

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """Hand text to `sink` up to the first marker, which is returned but not passed."""
        whole, whole_or_begun = _patterns(markers)
        while True:
            text, at = self.text, self.at
            found = (whole if self.ended else whole_or_begun).search(text, at) if markers else None
            self.at = end = found.start() if found else len(text)
            if end > at:
                sink(text[at:end])
            if found and found.lastindex:
                return found[0]
            if self.ended:
                return None
            yield

    def space(self) -> Reading[str]:
        """Pass white space, and return it."""
        passed = []
        while True:
            run = _SPACE.match(self.text, self.at)
            passed.append(self.advance(len(run[0]) if run else 0))
            if self.ended or self.at < len(self.text):
                return "".join(passed)
            yield

    def peek(self, *literals: str) -> Reading[str | None]:
        """The longest of the literals that comes next."""
        whole, whole_or_begun = _patterns(literals)
        while True:
            found = (whole if self.ended else whole_or_begun).match(self.text, self.at)
            if found and found.lastindex:
                return found[0]
            if self.ended or (not found and self.at < len(self.text)):
                return None
            yield

    def take(self, *literals: str) -> Reading[str | None]:
        literal = yield from self.peek(*literals)
        self.at += len(literal or "")
        return literal

    def match(self, pattern: re.Pattern[str]) -> Reading[re.Match[str] | None]:
        """Look ahead. Once the pattern matches, more text must not be able to change the match."""
        while True:
            found = pattern.match(self.text, self.at, self.at + LOOKAHEAD)
            if found or self.ended or len(self.text) - self.at >= LOOKAHEAD:
                return found
            yield

    def window(self) -> Reading[str]:
        """As much as `match` may see."""
        while not self.ended and len(self.text) - self.at < LOOKAHEAD:
            yield
        return self.text[self.at : self.at + LOOKAHEAD]


@lru_cache(256)
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Group 1 is a whole marker. The second pattern also finds one that the text breaks off in."""
    whole = "|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)"
    starts = sorted({marker[:end] for marker in markers for end in range(1, len(marker))})
    begun = "|".join(map(re.escape, starts)) or "(?!)"
    first = "|".join(sorted({re.escape(marker[0]) for marker in markers}))
    return re.compile(f"({whole})"), re.compile(rf"(?={first})(?:(?:{begun})\Z|({whole}))")
