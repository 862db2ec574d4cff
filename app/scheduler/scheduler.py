"""Continuous batching on one token budget. Pure: no I/O, no clock, no tensors."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Literal

from ..kv_cache.manager import CacheManager
from ..protocol import Admission, Drafter, StepPlan, Verdict
from .drafting import DraftPolicy
from .sequence import NO_ROW, Sequence

FinishReason = Literal["stop", "length"]

# Cached tokens cost no budget, but are still hashed and sent, which holds up the event loop.
MAX_ADMITTED_TOKENS = 2**18


@dataclass(slots=True)
class Step:
    plan: StepPlan = field(default_factory=StepPlan)
    sequences: list[Sequence] = field(default_factory=list)  # one for each chunk of the plan
    first_admitted: list[Sequence] = field(default_factory=list)


class Scheduler:
    """Serves in order of arrival, and preempts in the opposite order, so nobody starves.

    Steps run in the order they are planned. A block or row that is freed here may therefore be
    handed out at once, even while a step in flight still uses it. With drafts, at most one step
    may be in flight when the next is planned.
    """

    def __init__(
        self,
        cache: CacheManager,
        max_seqs: int,
        token_budget: int,
        drafter: Drafter | None = None,
        row_tile: int = 1,
    ) -> None:
        self.cache = cache
        self.token_budget, self.row_tile = token_budget, row_tile
        self.running: list[Sequence] = []
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.free_rows = list(reversed(range(max_seqs)))
        self.preemptions = 0
        self.isolated: Sequence | None = None  # if set, nothing else runs
        self.out_of_room = False  # the queue's head is waiting for blocks
        self._drafting = DraftPolicy(drafter) if drafter else None

    def add(self, seq: Sequence) -> None:
        self.waiting[seq] = None

    def finish(self, seq: Sequence) -> None:
        if seq.row != NO_ROW:
            self._evict(seq)
        self.waiting.pop(seq, None)
        seq.finished, seq.ngrams = True, None

    def settle(self, seq: Sequence, offered: int, verdict: Verdict | None) -> None:
        """Record how a step's drafts fared, before any of its tokens is confirmed."""
        seq.unsettled -= offered
        if verdict and self._drafting:
            self._drafting.record(seq, verdict)
            seq.pending += len(verdict.tokens)
            if seq.row != NO_ROW:
                seq.computed += len(verdict.tokens)

    def confirm(self, seq: Sequence, token: int) -> FinishReason | None:
        """Record a sampled token, and finish the sequence if that was its last."""
        seq.pending -= 1
        seq.tokens.append(token)
        if token in seq.sampling.stop_ids and seq.max_tokens:
            self.finish(seq)
            return "stop"
        if len(seq.tokens) == seq.final_len:
            self.finish(seq)
            return "length"
        return None

    def start_over(self) -> None:
        """The workers were lost, and with them the cache and the steps in flight."""
        while self.running:
            self._send_back_newest()
        for seq in self.waiting:
            seq.pending = seq.unsettled = 0
        self.cache.forget()

    def isolate(self, seq: Sequence | None) -> None:
        """Run this sequence alone, or with None everyone again. No step may be in flight."""
        if seq and seq is not self.isolated:
            while self.running:
                self._send_back_newest()
            self.waiting.move_to_end(seq, last=False)
        self.isolated = seq

    def schedule(self) -> Step | None:
        step, budget, preemptions = Step(), self.token_budget, self.preemptions
        plan, sequences, block_size = step.plan, step.sequences, self.cache.block_size
        for seq in self.running:  # preemption shortens the list from its far end
            known = len(seq.tokens) + seq.pending
            if known < seq.routine_until and budget:
                plan.sampled.append(len(sequences))
                sequences.append(seq)
                plan.rows.append(seq.row)
                plan.starts.append(seq.computed)
                plan.counts.append(1)
                seq.computed = known
                seq.pending += 1
                budget -= 1
                continue
            longest = known + seq.unsettled
            if longest == seq.final_len:
                continue  # its last token may be on the way
            fits = longest <= len(seq.table.blocks) * block_size
            if not budget or not (fits or self._make_room(step, seq, longest)):
                break
            if seq.unsettled:
                plan.unsettled.append(len(sequences))
            budget -= self._add_chunk(step, seq, known, budget)
        self.out_of_room = self.preemptions > preemptions
        if not self.out_of_room:
            self._admit_waiting(step, budget)
        if self._drafting and not self.out_of_room:
            self._add_drafts(step, self._drafting)
        return step if step.sequences else None

    def _add_drafts(self, step: Step, policy: DraftPolicy) -> None:
        """Drafts take only the tokens and blocks that nobody else wants."""
        plan, cache = step.plan, self.cache
        room = min(self.token_budget, policy.drafter.rows) - sum(plan.counts)
        if room <= 0:
            return
        decoding = {
            step.sequences[chunk]: index
            for index, chunk in enumerate(plan.sampled)
            if plan.counts[chunk] == 1 and plan.starts[chunk] >= step.sequences[chunk].prompt_len
        }
        for seq, drafts in policy.offer(list(decoding), room).items():
            tokens = seq.computed + seq.unsettled + drafts.count
            missing = cache.blocks_for(tokens) - len(seq.table.blocks)
            if missing > cache.pool.free:
                continue
            if missing > 0:
                self._make_room(step, seq, tokens)
            plan.drafts[decoding[seq]] = drafts
            seq.unsettled += drafts.count

    def _admit_waiting(self, step: Step, budget: int) -> None:
        encoder_budget, admitted_tokens = self.token_budget, 0
        while budget and self.waiting and self.free_rows and admitted_tokens < MAX_ADMITTED_TOKENS:
            seq = next(iter(self.waiting))
            encoder_budget -= len(seq.source)  # a source is encoded whole, in a pass of its own
            # A preempted sequence first waits for its token in flight, which the new row must hold.
            if encoder_budget < 0 or seq.pending or self.isolated not in (None, seq):
                return
            if not self._admit(step, seq):
                self.out_of_room = True
                return
            budget -= self._add_chunk(step, seq, len(seq.tokens), budget)
            admitted_tokens += len(seq.tokens)

    def _make_room(self, step: Step, seq: Sequence, tokens: int) -> bool:
        """Grow the sequence's table at the cost of newer ones; false if it had to go itself."""
        held = len(seq.table.blocks)
        while not self.cache.grow(seq.table, tokens):
            self.preemptions += 1
            if self._send_back_newest() is seq:
                return False
        step.plan.new_blocks.append((seq.row, held, seq.table.blocks[held:]))
        return True

    def _admit(self, step: Step, seq: Sequence) -> bool:
        if not self.cache.grow(seq.source_table, len(seq.source)):
            return False
        cached = self.cache.admit(seq.table, seq.tokens, seq.reusable)
        if cached is None:
            self.cache.release(seq.source_table)
            return False
        del self.waiting[seq]
        self.running.append(seq)
        seq.row, seq.computed = self.free_rows.pop(), cached
        if seq.cached_tokens is None:
            seq.cached_tokens, seq.tokens = cached, seq.tokens[:]
            step.first_admitted.append(seq)
        source = seq.source, seq.source_table.blocks
        admission = Admission(seq.row, seq.tokens[:], seq.prompt_len, seq.sampling, *source)
        step.plan.admissions.append(admission)
        step.plan.new_blocks.append((seq.row, 0, seq.table.blocks[:]))
        return True

    def _add_chunk(self, step: Step, seq: Sequence, known: int, budget: int) -> int:
        plan, index, start = step.plan, len(step.sequences), seq.computed
        if (count := known - start) > 1:
            count = min(count, budget)
            if plan.sampled and not self.waiting:
                count = self._in_whole_tiles(count, self.token_budget - budget)
        step.sequences.append(seq)
        plan.rows.append(seq.row)
        plan.starts.append(start)
        plan.counts.append(count)
        if start < seq.prompt_len - 1 and seq.needs_scoring:
            plan.scored.append(index)
        seq.computed += count
        if seq.computed == known:
            plan.sampled.append(index)
            plan.awaits_masks |= seq.constrained
            seq.pending += 1
        if seq.computed // self.cache.block_size > seq.table.published:
            # Even this step's later chunks may read these blocks: a layer writes before it attends.
            self.cache.publish(seq.table, seq.tokens, seq.computed)
        if seq.computed == known and not (seq.constrained or self._drafting):
            seq.routine_until = min(self.cache.next_change(seq.table), seq.final_len)
        return count

    def _in_whole_tiles(self, count: int, planned: int) -> int:
        """Leave a prompt's odd end to the next step, where it rides along with decoding cheaply."""
        tiles, odd = divmod(planned + count, self.row_tile)
        return count - odd if tiles >= 2 and odd < count else count

    def _send_back_newest(self) -> Sequence:
        newest = self.running[-1]
        self._evict(newest)
        self.waiting[newest] = None
        self.waiting.move_to_end(newest, last=False)
        return newest

    def _evict(self, seq: Sequence) -> None:
        self.cache.publish(seq.table, seq.tokens, seq.computed)
        self.cache.release(seq.table)
        self.cache.release(seq.source_table)
        self.running.remove(seq)
        self.free_rows.append(seq.row)
        seq.row, seq.computed, seq.routine_until = NO_ROW, 0, 0
