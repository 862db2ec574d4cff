"""What generation needs to know of a reply's thought, whose syntax is the chat layer's business."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ..text.stops import StopScanner


class ThoughtTracker(Protocol):
    thinking: bool  # the text so far ends inside a thought
    answer_at: int | None  # where in the text the answer begins, once it has

    def feed(self, text: str, last: bool) -> object: ...


@dataclass(frozen=True)
class Thoughts:
    new_tracker: Callable[[], ThoughtTracker]
    end: str  # the text that ends a thought
    budget: int | None = None  # tokens that it may have


class AnswerStops(StopScanner):
    """Stop strings are meant for the answer. One that fired in the thought would leave none."""

    def __init__(self, stops: Sequence[str], include_stop: bool, tracker: ThoughtTracker) -> None:
        super().__init__(stops, include_stop)
        self._tracker = tracker
        self._undecided, self._passed, self._has_thought = "", 0, False

    def add(self, piece: str, armed: bool = True) -> str:
        tracker = self._tracker
        if tracker.answer_at is not None:
            return super().add(piece, armed)
        tracker.feed(piece, False)
        self._has_thought |= tracker.thinking
        text, self._undecided = self._undecided + piece, ""
        if (answer_at := tracker.answer_at) is not None:
            cut = max(answer_at - self._passed, 0)
            return text[:cut] + super().add(text[cut:], armed)
        if not self._has_thought:
            self._undecided = text
            return ""
        self._passed += len(text)
        return text

    def flush(self) -> str:
        undecided, self._undecided = self._undecided, ""
        return super().add(undecided) + super().flush()
