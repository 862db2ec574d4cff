"""Finds stop strings in text that arrives in pieces, in time linear in the text alone."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary


@dataclass(slots=True)
class _State:
    """The text ends with the first `length` characters of each of `stops`, and with no more."""

    length: int
    stops: Sequence[str]
    fallback: int  # the state of the next shorter ending
    next: dict[str, int] | None = None  # None until a text gets here
    match: str | None = None  # the longest stop string that ends here


class _Automaton:
    """Aho-Corasick's, built only as far as texts lead, since stop strings may be huge.

    States name each other by index. References would form cycles, which outlive the request.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops = stops
        self._states = [_State(0, stops, 0)]

    def enter(self, index: int) -> _State:
        state = self._states[index]
        if state.next is None:
            shorter = self.enter(state.fallback) if index else _State(0, (), 0)
            inherited, state.match = shorter.next or {}, shorter.match
            by_character = defaultdict(list)
            for stop in state.stops:
                if len(stop) == state.length:
                    state.match = stop
                else:
                    by_character[stop[state.length]].append(stop)
            state.next, state.stops = dict(inherited), ()
            for character, stops in by_character.items():
                state.next[character] = len(self._states)
                self._states.append(_State(state.length + 1, stops, inherited.get(character, 0)))
        return state


# The choices of a request bring the same list, and so share an automaton.
_automata = WeakValueDictionary[int, _Automaton]()


class StopScanner:
    """Holds back text for as long as it may turn out to start a stop string that is cut off."""

    def __init__(self, stops: Sequence[str], include_stop: bool = False) -> None:
        self.matched: str | None = None
        self._automaton = _automata.setdefault(id(stops), _Automaton(stops))
        self._state, self._include_stop = self._automaton.enter(0), include_stop
        self._held = ""

    def add(self, piece: str, armed: bool = True) -> str:
        """Return the text that is now safe to show. Only a match that ends in `piece` counts."""
        text, old = self._held + piece, len(self._held)
        state, matches = self._state, []
        for end, character in enumerate(piece, old + 1):
            state = self._automaton.enter(state.next.get(character, 0) if state.next else 0)
            if state.match and armed:
                matches.append((end - len(state.match), state.match))
        if matches:
            start, self.matched = min(matches)
            self._held = ""
            return text[old : start + len(self.matched)] if self._include_stop else text[:start]
        safe = len(text) - state.length
        self._state, self._held = state, text[safe:]
        return piece if self._include_stop else text[:safe]

    def flush(self) -> str:
        held, self._held, self._state = self._held, "", self._automaton.enter(0)
        return "" if self._include_stop else held
