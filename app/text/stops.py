"""Finds stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Sequence


class StopScanner:
    """Holds back text for as long as it may turn out to start a stop string that is cut off."""

    def __init__(self, stops: Sequence[str], include_stop: bool = False) -> None:
        self.matched: str | None = None
        self._stops, self._include_stop = sorted(stops), include_stop
        self._held = ""

    def add(self, piece: str, armed: bool = True) -> str:
        """Return the text that is now safe to show. Only a match that ends in `piece` counts."""
        text, old = self._held + piece, len(self._held)
        found = [(text.find(stop, max(0, old - len(stop) + 1)), stop) for stop in self._stops]
        if armed and (matches := [match for match in found if match[0] >= 0]):
            start, self.matched = min(matches)
            self._held = ""
            return text[old : start + len(self.matched)] if self._include_stop else text[:start]
        safe = next((at for at in range(len(text)) if self._may_start(text[at:])), len(text))
        self._held = text[safe:]
        return piece if self._include_stop else text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return "" if self._include_stop else held

    def _may_start(self, tail: str) -> bool:
        at = bisect_left(self._stops, tail)
        return at < len(self._stops) and self._stops[at].startswith(tail)
