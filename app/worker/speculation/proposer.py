"""Where draft tokens come from."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from ...protocol import Progress, StepPlan
from ..tables import TokenTable


@dataclass(frozen=True)
class Drafted:
    """The drafts that follow one chunk."""

    index: int  # into the plan's `sampled`
    seq_index: int
    start: int  # the first draft's position
    count: int


@dataclass(frozen=True)
class Outcome:
    """How a sequence's drafts fared."""

    drafted: Drafted
    accepted: int
    last_token: int | None = None  # drawn after them; None while they are only assumed accepted


class Proposer(ABC):
    block_bytes = 0  # of a cache of its own
    runs_ahead = False  # it can propose before the last drafts are verified, and again after

    def allocate_cache(self, pool_size: int) -> None:  # noqa: B027
        """For a proposer with a cache."""

    def capture_graphs(self, report: Callable[[Progress], None]) -> None:  # noqa: B027
        """For a proposer with a model."""

    @abstractmethod
    def select(
        self, plan: StepPlan, wanted: list[Drafted], outcomes: dict[int, Outcome]
    ) -> list[Drafted]:
        """Called for every plan. Those of the wanted drafts that are still worth making."""

    @abstractmethod
    def propose(self, plan: StepPlan, selected: list[Drafted]) -> list[Drafted]:
        """Write drafts into the token table, and return those that were written."""


class NgramProposer(Proposer):
    """Takes its drafts from the guesses in the plan."""

    runs_ahead = True

    def __init__(self, table: TokenTable) -> None:
        self._table = table

    def select(
        self, plan: StepPlan, wanted: list[Drafted], outcomes: dict[int, Outcome]
    ) -> list[Drafted]:
        def text_follows_guess(d: Drafted) -> bool:
            if plan.sampled[d.index] not in plan.after_drafts or d.seq_index not in outcomes:
                return True
            guessed = plan.drafts[d.index].guessed(d.start - 1)[0]
            return outcomes[d.seq_index].last_token in (None, guessed)

        return list(filter(text_follows_guess, wanted))

    def propose(self, plan: StepPlan, selected: list[Drafted]) -> list[Drafted]:
        guesses = [plan.drafts[d.index].guessed(d.start) for d in selected]
        starts = [d.start for d in selected]
        self._table.set_tokens([d.seq_index for d in selected], guesses, starts)
        return selected
