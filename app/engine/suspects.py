"""Finds the sequence that crashes the workers, if there is one."""

from dataclasses import dataclass

from ..scheduler.sequence import Sequence

# Most crashes are nobody's fault, so the first one only leads to a plain retry.
STRIKES_TO_ISOLATE = 2


@dataclass(slots=True)
class _Record:
    strikes: int = 0
    reach: int = 0  # how far it was being computed; getting there clears it


class Suspects:
    """The sequences that were in a step that crashed, and have not got past that point since."""

    def __init__(self) -> None:
        self._records: dict[Sequence, _Record] = {}

    def __bool__(self) -> bool:
        return bool(self._records)

    def accuse(self, in_flight: list[Sequence]) -> None:
        for seq in dict.fromkeys(in_flight):
            record = self._records.setdefault(seq, _Record())
            record.strikes += 1
            record.reach = max(record.reach, seq.computed + seq.unverified_drafts)

    def survived(self, seq: Sequence, computed: int) -> None:
        if seq in self._records and computed >= self._records[seq].reach:
            del self._records[seq]

    def forget(self, seq: Sequence) -> None:
        self._records.pop(seq, None)

    def next_to_isolate(self) -> Sequence | None:
        """Whoever crashes the workers while running alone is the cause."""
        records = self._records.items()
        return next((seq for seq, r in records if r.strikes >= STRIKES_TO_ISOLATE), None)
