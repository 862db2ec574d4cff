"""Verifies drafts. The model draws after each, and a draft stands if it is what was drawn.

The front process plans a step before it knows how many of the last step's drafts stood. So a step
that follows drafts waits for them here, with its plan in hand, and no round trip delays it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from msgspec import structs

from ...models.batch import Packing
from ...models.decoder import Decoder
from ...ops.base import Ints, Limits, Ops
from ...protocol import Drafter, Progress, StepPlan, StepResult, Verdict
from ..native import DecoderRunner
from ..runner import Forward
from ..sampler import Sampler
from .draft_model import DraftModel


@dataclass(frozen=True)
class _Drafted:
    """The drafts that follow one chunk."""

    index: int  # into the plan's `sampled`
    row: int
    start: int  # the first draft's position
    count: int


@dataclass(frozen=True)
class _Verification(Forward):
    drafted: list[_Drafted]


@dataclass(frozen=True)
class _Outcome:
    """How a row's drafts fared."""

    accepted: int
    last_token: int | None = None  # drawn after them; None if they are only hoped to stand


class SpeculativeRunner(DecoderRunner):
    """Takes its drafts from the plan's guesses."""

    drafter: Drafter

    def __init__(
        self, model: Decoder, ops: Ops, limits: Limits, tokenizer_size: int, drafter: Drafter
    ) -> None:
        super().__init__(model, ops, limits, tokenizer_size, drafter.rows)
        self.drafter = drafter
        self._in_flight: tuple[list[_Drafted], Callable[[], StepResult]] | None = None

    def forward(self, plan: StepPlan) -> Forward:
        if not (plan.drafts or self._in_flight):
            return super().forward(plan)
        self.table.update(plan)
        plan, drafted, packing = self._prepare(plan)
        return _Verification(plan, self._decode(packing), packing.spans.cu_seqlens, drafted)

    def sample(self, step: Forward, masks: dict[int, bytes]) -> Callable[[], StepResult]:
        if not (isinstance(step, _Verification) and step.drafted):
            return super().sample(step, masks)
        drafted, sampled = step.drafted, len(step.plan.sampled)
        places = [(d, depth) for d in drafted for depth in range(d.count)]
        cells = [d.row * self.table.tokens.shape[1] + d.start + depth for d, depth in places]
        # Copied now, since the draws take their places.
        drafts = self.table.tokens.view(-1)[self.ops.upload(np.array(cells))]
        drafts = drafts.to("cpu", non_blocking=True)
        keys = [*range(sampled), *(d.index + (depth + 1) * sampled for d, depth in places)]
        draws = super().sample(step, {at: masks[k] for at, k in enumerate(keys) if k in masks})

        @cache
        def result() -> StepResult:
            return _judge(draws(), drafted, drafts.tolist())

        self._in_flight = drafted, result
        return result

    def _draws(self, step: Forward) -> tuple[Ints, Ints, Ints]:
        """Each chunk's own draw, and then one after each draft."""
        sources, rows, lengths = super()._draws(step)
        if not (isinstance(step, _Verification) and step.drafted):
            return sources, rows, lengths
        further = []
        for d in step.drafted:
            sources[d.index] -= d.count
            further += [(sources[d.index] + n, d.row, d.start + n) for n in range(1, d.count + 1)]
        draws = np.hstack([[sources, rows, lengths], np.transpose(further)], dtype=np.int32)
        return draws[0], draws[1], draws[2]

    def _prepare(self, plan: StepPlan) -> tuple[StepPlan, list[_Drafted], Packing]:
        """Prepare as if every draft in flight will stand, while the device is busy with them."""
        hopes = {d.row: _Outcome(d.count) for d in self._in_flight[0]} if self._in_flight else {}
        hoped = _follow_guesses(plan, hopes)
        packing = self._place_guesses(*hoped)
        if hopes and (actual := _follow_guesses(plan, self._settle())) != hoped:
            return *actual, self._place_guesses(*actual)
        return *hoped, packing

    def _settle(self) -> dict[int, _Outcome]:
        """Wait for the drafts in flight, if there are any."""
        if not self._in_flight:
            return {}
        (drafted, wait), self._in_flight = self._in_flight, None
        result, outcomes = wait(), {}
        for d in drafted:
            tokens = [result.tokens[d.index], *result.verdicts[d.index].tokens]
            outcomes[d.row] = _Outcome(len(tokens) - 1, tokens[-1])
        return outcomes

    def _place_guesses(self, plan: StepPlan, drafted: list[_Drafted]) -> Packing:
        if drafted:
            guesses = [plan.drafts[d.index].guessed(d.start) for d in drafted]
            self.table.set_tokens([d.row for d in drafted], guesses, [d.start for d in drafted])
        return self._pack_with_drafts(plan, drafted)

    def _pack_with_drafts(self, plan: StepPlan, drafted: list[_Drafted]) -> Packing:
        counts = plan.counts[:]
        for d in drafted:
            counts[plan.sampled[d.index]] += d.count
        packing = self.table.pack(plan.rows, plan.starts, counts)
        self._attention.plan(packing.spans)
        return packing


class DraftModelRunner(SpeculativeRunner):
    """Takes its drafts from a smaller model."""

    def __init__(
        self,
        model: Decoder,
        draft: Decoder,
        ops: Ops,
        limits: Limits,
        tokenizer_size: int,
        drafter: Drafter,
    ) -> None:
        super().__init__(model, ops, limits, tokenizer_size, drafter)
        sampler = Sampler(draft.predict, ops, self.table, self.draw_sizes, tokenizer_size)
        self._draft = DraftModel(draft, ops, self._attention_limits, self.table, sampler)
        self.block_bytes += self._draft.layout.block_bytes

    def allocate_cache(self, num_blocks: int) -> None:
        super().allocate_cache(num_blocks)
        self._draft.allocate_cache(num_blocks)

    def capture_graphs(self, report: Callable[[Progress], None]) -> None:
        super().capture_graphs(report)
        self._draft.capture_graphs(report)

    def forward(self, plan: StepPlan) -> Forward:
        self._draft.update(plan)
        return super().forward(plan)

    def _prepare(self, plan: StepPlan) -> tuple[StepPlan, list[_Drafted], Packing]:
        before = self._in_flight[0] if self._in_flight else []
        outcomes = self._settle()
        for d in before:
            self._draft.rewind(d.row, d.start + outcomes[d.row].accepted)
        plan, drafted = _follow(plan, outcomes)
        if drafted:
            ready = self._draft.draft([(d.row, d.start, d.count) for d in drafted])
            drafted = [d for d in drafted if d.row in ready]
        return plan, drafted, self._pack_with_drafts(plan, drafted)


def _follow(plan: StepPlan, outcomes: dict[int, _Outcome]) -> tuple[StepPlan, list[_Drafted]]:
    """The plan with its true starts, and the drafts that it asks for."""
    starts, drafted = plan.starts[:], []
    for chunk in plan.unsettled:
        if outcome := outcomes.get(plan.rows[chunk]):
            starts[chunk] += outcome.accepted
    for index, drafts in plan.drafts.items():
        chunk = plan.sampled[index]
        end = starts[chunk] + plan.counts[chunk]
        drafted.append(_Drafted(index, plan.rows[chunk], end, drafts.count))
    return structs.replace(plan, starts=starts), drafted


def _follow_guesses(
    plan: StepPlan, outcomes: dict[int, _Outcome]
) -> tuple[StepPlan, list[_Drafted]]:
    """The same, without the guesses that the text has left since they were made."""
    plan, drafted = _follow(plan, outcomes)

    def still_holds(d: _Drafted) -> bool:
        if plan.sampled[d.index] not in plan.unsettled or d.row not in outcomes:
            return True
        return outcomes[d.row].last_token in (None, plan.drafts[d.index].guessed(d.start - 1)[0])

    return plan, list(filter(still_holds, drafted))


def _judge(draws: StepResult, drafted: list[_Drafted], drafts: list[int]) -> StepResult:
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
