"""Decides which sequences draft and how far, by what a step would gain and cost.

Costs are in plain steps. All sequences of a step pay for any one's drafts, so it decides for all.
"""

from ..protocol import MAX_DRAFTS, Drafter, Drafts, Verdict
from .acceptance import Acceptance
from .ngram import NgramIndex
from .sequence import Sequence

PROBE_SHARE = 0.01  # of the time, spent on finding out whether drafts have begun to pay
INDEXED_PER_STEP = 1024  # tokens; a long prompt must not hold up the event loop


class DraftPolicy:
    def __init__(self, drafter: Drafter) -> None:
        self.drafter = drafter
        self._overall = Acceptance(rate=0.8, memory=0.98, evidence=8)  # what a newcomer expects
        self._savings = 0.0  # towards the next probe

    def offer(self, decoding: list[Sequence], room: int) -> dict[Sequence, Drafts]:
        """Drafts for some of the step's decoding sequences, `room` tokens at most."""
        deepest = min(MAX_DRAFTS, room // len(decoding)) if decoding else 0
        if not deepest:
            return {}
        offers = {}
        for seq in decoding:
            start = seq.computed + seq.unverified_drafts  # at the latest
            count = min(deepest, min(seq.final_len - 1, self.drafter.max_position) - start)
            if snapshot := seq.table.next_snapshot:  # the step that gets there must be sure to
                count = min(count, snapshot - 1 - start)
            if count > 0 and (drafts := self._propose(seq, start, count, len(decoding))):
                offers[seq] = drafts
        if not offers:
            return {}
        depth = self._best_depth(offers, deepest, len(decoding)) or self._probe(offers)
        for seq, drafts in offers.items():
            drafts.count = min(drafts.count, depth)
            if depth and not seq.acceptance:
                seq.acceptance = Acceptance(self._overall.rate, memory=0.9)
        return offers if depth else {}

    def record(self, seq: Sequence, verdict: Verdict) -> None:
        assert seq.acceptance
        seq.acceptance.record(verdict)
        self._overall.record(verdict)

    def _propose(self, seq: Sequence, start: int, count: int, batch_size: int) -> Drafts | None:
        if self.drafter.is_model:
            return Drafts(count)
        index = seq.ngrams = seq.ngrams or NgramIndex()
        index.extend(seq.tokens, INDEXED_PER_STEP // batch_size)
        guess = index.guess(seq.tokens, start + count - len(seq.tokens))
        return Drafts(count, guess, len(seq.tokens)) if guess else None

    def _best_depth(self, offers: dict[Sequence, Drafts], deepest: int, batch_size: int) -> int:
        rates = [(seq.acceptance or self._overall).rate for seq in offers]
        best, best_speed, tokens = 0, 1.0, 1.0
        for depth in range(1, deepest + 1):
            tokens += sum(rate**depth for rate in rates) / batch_size
            speed = tokens / (1 + self._cost(depth, len(offers)))
            if speed > best_speed:
                best, best_speed = depth, speed
        return best

    def _probe(self, offers: dict[Sequence, Drafts]) -> int:
        """One draft each, once enough plain steps have paid for it."""
        unread = sum(len(seq.tokens) for seq in offers if not seq.acceptance)
        self._savings += PROBE_SHARE
        if self._savings < self._cost(1, len(offers)) + unread * self.drafter.prefill_cost:
            return 0
        self._savings = 0.0
        return 1

    def _cost(self, depth: int, sequences: int) -> float:
        drafter = self.drafter
        return drafter.wait_cost + depth * (drafter.pass_cost + sequences * drafter.token_cost)
