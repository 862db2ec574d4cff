"""A running estimate of how often drafts are right."""

from dataclasses import dataclass

from ..protocol import Verdict


@dataclass(slots=True)
class Acceptance:
    rate: float  # the chance that a draft is accepted, given that those before it were
    memory: float  # the share of its evidence that outlasts a verdict
    evidence: float = 2.0  # in drafts

    def record(self, verdict: Verdict) -> None:
        accepted, kept = len(verdict.tokens), self.evidence * self.memory
        self.evidence = kept + min(accepted + 1, verdict.drafted)  # none counts after a miss
        self.rate = (self.rate * kept + accepted) / self.evidence
