"""Continuous batching on one token budget. Pure: no I/O, no clock, no tensors."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, islice, takewhile
from operator import attrgetter
from typing import Literal

from msgspec import structs

from ..kv_cache.manager import CacheManager
from ..protocol import (
    NO_ADAPTER,
    NO_TOKEN,
    Admission,
    Drafter,
    Image,
    Logprobs,
    StepPlan,
    StepResult,
    Verdict,
)
from .adapters import AdapterPool
from .drafting import DraftPolicy
from .sequence import NOT_RUNNING, Sequence

FinishReason = Literal["stop", "length"]
Confirmed = tuple[Sequence, int, Logprobs | None, FinishReason | None]

# Cached tokens cost no budget, but are still hashed and sent, which holds up the event loop.
MAX_ADMITTED_TOKENS = 2**18
MAX_STEP_PIXEL_BYTES = 2**25  # for the same reason; a larger image travels alone
MAX_PASSED = 256  # how far to look past a sequence that waits for its adapter

_priority = attrgetter("priority")


@dataclass(slots=True)
class Step:
    plan: StepPlan = field(default_factory=StepPlan)
    sequences: list[Sequence] = field(default_factory=list)  # one for each chunk of the plan
    first_admitted: list[Sequence] = field(default_factory=list)
    paused: list[Sequence] = field(default_factory=list)  # in mid-prompt, for a snapshot
    left_an_image: bool = False  # to the next step; a choice admitted now could not share it


class Scheduler:
    """Serves in order of priority, and preempts in the opposite order, so nobody starves.

    Steps run in the order they are planned. A block or seq_index that is freed here may therefore
    be handed out at once, even while a step in flight still uses it. With drafts, at most one step
    may be in flight when the next is planned.
    """

    def __init__(
        self,
        cache: CacheManager,
        max_seqs: int,
        token_budget: int,
        drafter: Drafter | None = None,
        token_tile: int = 1,
        max_adapters: int = 1,
    ) -> None:
        self.cache, self._adapters = cache, AdapterPool(max_adapters)
        self.token_budget, self.token_tile = token_budget, token_tile
        self.running: list[Sequence] = []  # both by priority
        self.waiting: list[Sequence] = []
        self.in_flight: deque[Step] = deque()
        self.free_indices = list(reversed(range(max_seqs)))
        self.preemptions = 0
        self.isolated: Sequence | None = None  # if set, nothing else runs
        self.out_of_room = False  # the queue's head is waiting for blocks
        self._drafting = DraftPolicy(drafter) if drafter else None
        self._requests, self._serials = count(), count()
        self._fair_share = max(min(max_seqs, token_budget) // 4, 1)

    def add(self, *sequences: Sequence) -> None:
        """Queue one request. Choices past a fair share queue as if later requests had made them."""
        arrival = next(self._requests)
        for index, seq in enumerate(sequences):
            seq.priority = arrival + index - index % self._fair_share, next(self._serials)
            insort(self.waiting, seq, key=_priority)

    def schedule(self) -> Step | None:
        """Plan the next step, which is in flight until `update` gets its result."""
        self._make_way()
        step, budget, preemptions = Step(), self.token_budget, self.preemptions
        plan, sequences = step.plan, step.sequences
        for seq in self.running:  # preemption shortens the list from its far end
            known = len(seq.tokens) + seq.pending
            if known < seq.fast_decode_until and budget:
                plan.sampled.append(len(sequences))
                sequences.append(seq)
                plan.seq_indices.append(seq.seq_index)
                plan.starts.append(seq.computed)
                plan.counts.append(1)
                seq.computed = known
                seq.pending += 1
                budget -= 1
            elif known + seq.unverified_drafts < seq.final_len:  # else its last may be on the way
                if not budget:
                    break
                budget -= self._add_chunk(step, seq, budget)
        self.out_of_room = self.preemptions > preemptions
        if not self.out_of_room:
            self._admit_waiting(step, budget)
        if self._drafting and not self.out_of_room:
            self._add_drafts(step, self._drafting)
        if not sequences:
            return None
        self.in_flight.append(step)
        return step

    def update(self, result: StepResult) -> Iterator[Confirmed]:
        """Confirm the oldest step's tokens, and finish the sequences that they end.

        Yields each token, so that the caller can `finish` its sequence before the next one.
        NO_TOKEN is yielded too, and ends its sequence with no reason.
        """
        step = self.in_flight.popleft()
        plan, sequences = step.plan, step.sequences
        for chunk, entries in zip(plan.scored, result.prompt_logprobs, strict=True):
            known = sequences[chunk].prompt_logprobs
            assert known is not None
            known += entries[len(known) - plan.starts[chunk] :]  # a preempted one repeats some
        for index, drafts in plan.drafts.items():
            self._verify(sequences[plan.sampled[index]], drafts.count, result.verdicts.get(index))
        sampled = [sequences[chunk] for chunk in plan.sampled]
        for seq, vector in zip(sampled, result.vectors, strict=False):
            seq.vector = vector
        tokens = list(zip(sampled, result.tokens, map(result.logprobs.get, count()), strict=False))
        for index, verdict in result.verdicts.items():
            accepted = zip(verdict.tokens, verdict.logprobs, strict=True)
            tokens += ((sampled[index], token, entry) for token, entry in accepted)
        for seq, token, entry in tokens:
            if seq.finished:
                continue
            seq.pending -= 1
            if token == NO_TOKEN:
                self.finish(seq)
                yield seq, token, None, None
                continue
            seq.tokens.append(token)
            reason: FinishReason | None = None
            if token in seq.sampling.stop_ids and seq.max_tokens:
                reason = "stop"
            elif len(seq.tokens) == seq.final_len:
                reason = "length"
            if reason:
                self.finish(seq)
            yield seq, token, entry, reason

    def finish(self, seq: Sequence) -> None:
        if seq.seq_index != NOT_RUNNING:
            self._evict(seq)
        elif not seq.finished:
            _remove(self.waiting, seq)
        seq.finished, seq.ngrams = True, None

    def start_over(self) -> None:
        """The workers were lost, and with them the cache and the steps in flight."""
        self.in_flight.clear()
        while self.running:
            self._requeue_last()
        for seq in self.waiting:
            seq.pending = seq.unverified_drafts = 0
        self.cache.forget()

    def isolate(self, seq: Sequence | None) -> None:
        """Run this sequence alone, or with None everyone again. No step may be in flight."""
        while seq and seq is not self.isolated and self.running:
            self._requeue_last()
        self.isolated = seq

    def _make_way(self) -> None:
        """A request's surplus choices give way to a newcomer that would have to wait for them."""
        running, waiting = self.running, self.waiting
        if not (running and waiting) or waiting[0].priority > running[-1].priority:
            return
        is_full = self.out_of_room or not self.free_indices or len(running) >= self.token_budget
        newcomer = is_full and not self.isolated and self._next_to_admit()
        if newcomer and newcomer.priority < running[-1].priority:
            self.preemptions += 1
            self._requeue_last()

    def _next_to_admit(self) -> Sequence | None:
        if self._adapters.has_room(self.waiting[0].adapter):
            return self.waiting[0]
        return self._adapters.may_pass(islice(self.waiting, MAX_PASSED))

    def _admit_waiting(self, step: Step, budget: int) -> None:
        encoder_budget, admitted_tokens = self.token_budget, 0
        while budget and self.waiting and self.free_indices and not step.left_an_image:
            if not (seq := self.isolated or self._next_to_admit()):
                return
            encoder_budget -= len(seq.source)  # a source is encoded whole, in a pass of its own
            if seq.finished or seq.seq_index != NOT_RUNNING:  # the isolated one
                return
            # A preempted sequence first waits for its token in flight, which the workers need.
            if encoder_budget < 0 or seq.pending or admitted_tokens >= MAX_ADMITTED_TOKENS:
                return
            if seq.whole and len(seq.tokens) > budget:
                return
            if step.paused and self._awaits_snapshot(seq, step.paused):
                return
            if not self._admit(step, seq):
                self.out_of_room = True
                return
            budget -= self._add_chunk(step, seq, budget)
            admitted_tokens += len(seq.tokens)

    def _awaits_snapshot(self, seq: Sequence, paused: list[Sequence]) -> bool:
        """The next step takes a snapshot of this sequence's prefix, which it need not compute."""
        return any(
            other.computed <= seq.reusable
            and self.cache.shares_prefix(seq.table, seq.tokens, other.table, other.computed)
            for other in paused
        )

    def _admit(self, step: Step, seq: Sequence) -> bool:
        table, plan = seq.table, step.plan
        reserved = sum(len(other.tokens) - other.computed for other in step.paused)
        cached = self.cache.admit(
            table, seq.tokens, seq.reusable, self.token_budget, len(seq.source), reserved
        )
        if cached is None:
            return False
        _remove(self.waiting, seq)
        insort(self.running, seq, key=_priority)
        seq.seq_index, seq.computed = self.free_indices.pop(), cached
        if seq.cached_tokens is None:
            seq.cached_tokens, seq.tokens = cached, seq.tokens[:]
            step.first_admitted.append(seq)
        admission = Admission(
            seq.seq_index, seq.tokens[:], seq.prompt_len, seq.sampling, seq.source, split=seq.split
        )
        if seq.images:
            admission.images = [structs.replace(image, pixels=b"") for image in seq.images]
            seq.next_image = sum(image.end <= cached for image in seq.images)
        plan.admissions.append(admission)
        if seq.adapter != NO_ADAPTER:
            admission.adapter = seq.adapter
            admission.adapter_index = self._adapters.hold(seq.adapter)
        if state := table.state:
            admission.state = state.blocks
            if cached:
                plan.state_copies.append((state.restored_from, state.blocks))
        for group, held in enumerate(table.groups):
            if held.blocks:
                plan.new_blocks.append((seq.seq_index, group, held.first, held.blocks[:]))
        return True

    def _add_chunk(self, step: Step, seq: Sequence, budget: int) -> int:
        """Returns its size, or 0 if the sequence was preempted, or its image must wait for room."""
        plan, chunk, start = step.plan, len(step.sequences), seq.computed
        known = len(seq.tokens) + seq.pending
        table, size = seq.table, known - start
        if not (room := _before_unsent_pixels(step, seq, budget) if seq.images else budget):
            return 0
        if at_snapshot := 0 < start == table.next_snapshot:
            self.cache.plan_snapshot(table, start)
        if size > 1:
            size = min(size, room)
            if plan.sampled and not (self.waiting or seq.whole):
                size = self._in_whole_tiles(size, self.token_budget - budget)
            if table.next_snapshot:
                size = min(size, table.next_snapshot - start)
            if seq.images and not (size := _in_whole_images(seq, size, room)):
                return 0
        while not self._allocate(plan, seq, start, start + size + seq.unverified_drafts):
            self.preemptions += 1
            if self._requeue_last() is seq:
                return 0
        if at_snapshot and (copy := self.cache.take_snapshot(table, start)):
            plan.state_copies.append(copy)
        step.sequences.append(seq)
        plan.seq_indices.append(seq.seq_index)
        plan.starts.append(start)
        plan.counts.append(size)
        if seq.unverified_drafts:
            plan.after_drafts.append(chunk)
        if start < seq.prompt_len - 1 and seq.lacks_prompt_logprobs:
            plan.scored.append(chunk)
        seq.computed += size
        if seq.images:
            for image in _unsent(seq, seq.computed):
                plan.pixels[image.digest] = image.pixels
                seq.next_image += 1
        if seq.computed == table.next_snapshot < len(seq.tokens):
            step.paused.append(seq)
        if seq.computed // self.cache.block_size > table.published:
            # Even this step's later chunks may read these blocks: a layer writes before it attends.
            self.cache.publish(table, seq.tokens, seq.computed)
        if seq.computed == known:
            plan.sampled.append(chunk)
            plan.awaits_masks |= seq.constrained
            seq.pending += 1
            if not (seq.constrained or self._drafting):
                seq.fast_decode_until = min(self.cache.next_change(table), seq.final_len)
        return size

    def _in_whole_tiles(self, size: int, planned: int) -> int:
        """Leave a prompt's odd end to the next step, where it rides along with decoding cheaply."""
        tiles, odd = divmod(planned + size, self.token_tile)
        return size - odd if tiles >= 2 and odd < size else size

    def _allocate(self, plan: StepPlan, seq: Sequence, start: int, end: int) -> bool:
        added = self.cache.allocate(seq.table, start, end)
        for blocks in added or ():
            plan.new_blocks.append((seq.seq_index, *blocks))
        return added is not None

    def _add_drafts(self, step: Step, policy: DraftPolicy) -> None:
        """Drafts take only the tokens and blocks that nobody else wants."""
        plan = step.plan
        room = min(self.token_budget, policy.drafter.max_tokens) - sum(plan.counts)
        if room <= 0:
            return
        admitted = {admission.seq_index for admission in plan.admissions}  # no head has read them
        decoding = {
            seq: index
            for index, chunk in enumerate(plan.sampled)
            if plan.counts[chunk] == 1
            and plan.starts[chunk] >= (seq := step.sequences[chunk]).prompt_len
            and seq.seq_index not in admitted
        }
        for seq, drafts in policy.offer(list(decoding), room).items():
            end = seq.computed + seq.unverified_drafts + drafts.count
            if self._allocate(plan, seq, seq.computed - 1, end):
                plan.drafts[decoding[seq]] = drafts
                plan.reports_drafts |= seq.constrained and policy.drafter.is_model
                seq.unverified_drafts += drafts.count

    def _verify(self, seq: Sequence, offered: int, verdict: Verdict | None) -> None:
        """Record how a step's drafts fared, before any of its tokens is confirmed."""
        seq.unverified_drafts -= offered
        if verdict and self._drafting and not seq.finished:
            self._drafting.record(seq, verdict)
            seq.pending += len(verdict.tokens)
            if seq.seq_index != NOT_RUNNING:
                seq.computed += len(verdict.tokens)

    def _requeue_last(self) -> Sequence:
        last = self.running[-1]
        self._evict(last)
        insort(self.waiting, last, key=_priority)
        return last

    def _evict(self, seq: Sequence) -> None:
        self.cache.publish(seq.table, seq.tokens, seq.computed)
        self.cache.release(seq.table)
        if seq.adapter != NO_ADAPTER:
            self._adapters.release(seq.adapter)
        _remove(self.running, seq)
        self.free_indices.append(seq.seq_index)
        seq.seq_index, seq.computed, seq.fast_decode_until = NOT_RUNNING, 0, 0


def _unsent(seq: Sequence, end: int) -> Iterator[Image]:
    return takewhile(lambda image: image.start < end, seq.images[seq.next_image :])


def _before_unsent_pixels(step: Step, seq: Sequence, budget: int) -> int:
    """How many tokens a chunk may have, if it is to reach only images that the plan can carry."""
    sizes = {digest: len(pixels) for digest, pixels in step.plan.pixels.items()}
    for image in _unsent(seq, seq.computed + budget):
        sizes[image.digest] = len(image.pixels)
        if len(sizes) > 1 and sum(sizes.values()) > MAX_STEP_PIXEL_BYTES:
            step.left_an_image = True
            return max(image.start - seq.computed, 0)
    return budget


def _in_whole_images(seq: Sequence, size: int, budget: int) -> int:
    """A chunk takes the rest of a bidirectional image, or else stops before it."""
    start = seq.computed
    for image in seq.images:
        if image.bidirectional and image.start < start + size < image.end:
            return image.end - start if image.end - start <= budget else max(image.start - start, 0)
    return size


def _remove(sequences: list[Sequence], seq: Sequence) -> None:
    del sequences[bisect_left(sequences, seq.priority, key=_priority)]
