"""Verifies drafts. The model draws after each, and a draft is accepted if it is what was drawn.

The front process plans a step before it knows how many of the last step's drafts were accepted. So
a step that follows drafts waits for them here, with its plan in hand, and no round trip delays it.
"""

from collections.abc import Callable
from functools import cache
from itertools import islice

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from ...models.batch import Chunks
from ...ops.base import Ops
from ...protocol import Proposed, StepPlan, StepResult, Verdict
from ..paged_model import PagedModel, Prepared
from ..sampler import Draws
from ..tables import TokenTable
from .proposer import Drafted, Outcome, Proposer

Pending = Callable[[], StepResult]


class Verifier:
    def __init__(self, proposer: Proposer, model: PagedModel, ops: Ops, table: TokenTable) -> None:
        self._proposer, self._model, self._ops, self._table = proposer, model, ops, table
        self._in_flight: tuple[list[Drafted], Pending] | None = None

    def prepare(self, plan: StepPlan) -> tuple[StepPlan, list[Drafted], Prepared]:
        """The plan with its true starts, its drafts, and the step that computes both."""
        if not (self._in_flight and self._proposer.runs_ahead):
            return self._propose(*self._select(plan, self._await_outcomes()))
        # As if every draft in flight will be accepted, while the device is busy with them.
        assumed_accepted = {d.seq_index: Outcome(d, d.count) for d in self._in_flight[0]}
        assumed = self._select(plan, assumed_accepted)
        prepared, actual = self._propose(*assumed), self._select(plan, self._await_outcomes())
        return prepared if actual == assumed else self._propose(*actual)

    def report(self, drafted: list[Drafted]) -> Callable[[], Proposed]:
        """Returns a function that waits for the drafts, and not for the step that follows them."""
        drafts = self._fetch(drafted)
        done = torch.cuda.current_stream().record_event() if self._table.tokens.is_cuda else None

        def proposed() -> Proposed:
            if done:
                done.synchronize()
            tokens = iter(drafts.tolist())
            return Proposed({d.index: list(islice(tokens, d.count)) for d in drafted})

        return proposed

    def verify(
        self, drafted: list[Drafted], draws: Draws, launch: Callable[[Draws], Pending]
    ) -> Pending:
        """Launch each chunk's own draw, and then one after each draft."""
        drafts, sampled = self._fetch(drafted), len(draws.sources)  # the draws take their places
        places = [(d, depth) for d in drafted for depth in range(d.count)]
        sources, further = draws.sources.copy(), []
        for d in drafted:
            sources[d.index] -= d.count
            depths = range(1, d.count + 1)
            further += [(sources[d.index] + n, d.seq_index, d.start + n) for n in depths]
        own = [sources, draws.seq_indices, draws.positions]
        columns = np.hstack([own, np.transpose(further)], dtype=np.int32)
        keys = [*range(sampled), *(d.index + (depth + 1) * sampled for d, depth in places)]
        masks = {at: draws.masks[key] for at, key in enumerate(keys) if key in draws.masks}
        drawn = launch(Draws(columns[0], columns[1], columns[2], masks))

        @cache
        def result() -> StepResult:
            return _accept(drawn(), drafted, drafts.tolist())

        self._in_flight = drafted, result
        return result

    def _fetch(self, drafted: list[Drafted]) -> Tensor:
        """Start copying the drafts to the host."""
        tokens = self._table.tokens
        firsts = [(d.seq_index * tokens.shape[1] + d.start, d.count) for d in drafted]
        cells = [first + depth for first, count in firsts for depth in range(count)]
        picked = tokens.view(-1)[self._ops.upload(np.array(cells, np.int64))]
        return picked.to("cpu", non_blocking=True)

    def _await_outcomes(self) -> dict[int, Outcome]:
        if not self._in_flight:
            return {}
        (drafted, wait), self._in_flight = self._in_flight, None
        result, outcomes = wait(), {}
        for d in drafted:
            tokens = [result.tokens[d.index], *result.verdicts[d.index].tokens]
            outcomes[d.seq_index] = Outcome(d, len(tokens) - 1, tokens[-1])
        return outcomes

    def _select(
        self, plan: StepPlan, outcomes: dict[int, Outcome]
    ) -> tuple[StepPlan, list[Drafted]]:
        starts, wanted = plan.starts[:], []
        for chunk in plan.after_drafts:
            if outcome := outcomes.get(plan.seq_indices[chunk]):
                starts[chunk] += outcome.accepted
        for index, drafts in plan.drafts.items():
            chunk = plan.sampled[index]
            end = starts[chunk] + plan.counts[chunk]
            wanted.append(Drafted(index, plan.seq_indices[chunk], end, drafts.count))
        plan = structs.replace(plan, starts=starts)
        return plan, self._proposer.select(plan, wanted, outcomes)

    def _propose(
        self, plan: StepPlan, selected: list[Drafted]
    ) -> tuple[StepPlan, list[Drafted], Prepared]:
        drafted, counts = selected and self._proposer.propose(plan, selected), plan.counts[:]
        drafts = [0] * len(counts) if drafted else []
        for d in drafted:
            counts[plan.sampled[d.index]] += d.count
            drafts[plan.sampled[d.index]] = d.count
        chunks = Chunks(plan.seq_indices, plan.starts, counts, plan.scored)
        return plan, drafted, self._model.prepare(chunks, drafts)


def _accept(draws: StepResult, drafted: list[Drafted], drafts: list[int]) -> StepResult:
    """Keep each draw that follows only drafts which the model drew too."""
    sampled = len(draws.tokens) - len(drafts)
    verdicts, first = {}, 0
    for d in drafted:
        verdict, token = Verdict(d.count, [], []), draws.tokens[d.index]
        for at in range(first, first + d.count):
            if token != drafts[at]:
                break
            token = draws.tokens[sampled + at]
            verdict.tokens.append(token)
            verdict.logprobs.append(draws.logprobs.get(sampled + at))
        verdicts[d.index], first = verdict, first + d.count
    logprobs = {index: entry for index, entry in draws.logprobs.items() if index < sampled}
    return StepResult(draws.tokens[:sampled], logprobs, draws.prompt_logprobs, verdicts)
