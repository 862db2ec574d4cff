"""The scheduler and the cache under random arrivals, cancellations, drafts and pressure."""

import random
from collections import Counter, deque

import pytest

from tailrace.kv_cache.manager import BlockTable, CacheManager
from tailrace.protocol import Drafter, Logprobs, Sampling, StepResult, Verdict
from tailrace.scheduler.scheduler import Scheduler
from tailrace.scheduler.sequence import Sequence

STOP = 0


def next_token(history):
    """Often a repeat, so that n-grams find something."""
    return history[-2:][0] if hash(history) % 3 else hash(history) % 13


def expected_tokens(seq):
    tokens = seq.tokens[: seq.prompt_len]
    for _ in range(seq.max_tokens):
        tokens.append(next_token((*seq.source, *tokens)))
        if tokens[-1] == STOP:
            break
    return tokens


class Worker:
    """Knows only what the plans say. Each cache slot holds the whole history that it stands for,
    so a block that is stale, unwritten or wrongly shared shows as soon as it is read."""

    def __init__(self, block_size, rng):
        self.block_size, self.rng, self.slots, self.rows = block_size, rng, {}, {}
        self.accepted = {}  # by row, in the last step

    def run(self, plan, salts):
        for admission in plan.admissions:
            self.rows[admission.row] = admission, admission.tokens[:], []
        for row, first, blocks in plan.new_blocks:
            self.rows[row][2][first:] = blocks
        starts, counts, drafted = plan.starts[:], plan.counts[:], {}
        for chunk in plan.unsettled:
            starts[chunk] += self.accepted[plan.rows[chunk]]
        for index, drafts in plan.drafts.items():
            chunk = plan.sampled[index]
            drafted[index] = self.draft(plan.rows[chunk], starts[chunk] + counts[chunk], drafts)
            counts[chunk] += drafted[index]
        chunks = list(zip(plan.rows, starts, counts, salts, strict=True))
        admitted, written = {admission.row for admission in plan.admissions}, []
        for row, start, count, salt in chunks:
            entries = self.entries(row, salt, start + count)
            written += entries[0 if row in admitted and not start else -count :]
        assert len(dict(written)) == len(written), "two tokens share a slot"
        self.slots |= written
        for row, start, count, salt in chunks:
            assert all(
                self.slots[slot] == held for slot, held in self.entries(row, salt, start + count)
            )
        result, self.accepted = StepResult([]), {}
        for index, chunk in enumerate(plan.sampled):
            row, end = plan.rows[chunk], starts[chunk] + plan.counts[chunk]
            first, *further = self.sample(row, end, drafted.get(index, 0))
            result.tokens.append(first)
            self.accepted[row] = len(further)
            if drafted.get(index):
                result.verdicts[index] = Verdict(drafted[index], further, [None] * len(further))
        return result

    def draft(self, row, length, drafts):
        """Like the real one, it may draft nothing. A draft model is right three times in four."""
        if self.rng.random() < 0.1:
            return 0
        tokens = self.rows[row][1]
        assert len(tokens) == length
        for depth in range(drafts.count):
            modelled = next_token(tuple(tokens)) + (self.rng.random() < 0.25)
            tokens.append(drafts.guessed(length)[depth] if drafts.guess else modelled)
        return drafts.count

    def sample(self, row, length, drafted):
        admission, tokens, _ = self.rows[row]
        drafts, tokens[length:] = tokens[length : length + drafted], []
        for draft in [*drafts, None]:
            tokens.append(next_token((*admission.source, *tokens)))
            if tokens[-1] != draft:
                return tokens[length:]

    def entries(self, row, salt, length):
        admission, tokens, blocks = self.rows[row]
        source, size = tuple(admission.source), self.block_size
        return [
            ((admission.source_blocks[at // size], at % size), (source, at))
            for at in range(len(source))
        ] + [
            ((blocks[at // size], at % size), (salt, source, tuple(tokens[: at + 1])))
            for at in range(length)
        ]


def random_sequence(rng, room, encoded):
    max_tokens = rng.randint(1, min(room - 1, 12))
    length = rng.randint(1, min(room - max_tokens, 24))
    shared = [rng.randint(1, 2)] * rng.randint(0, length)
    prompt = shared + [rng.randint(1, 2) for _ in range(length - len(shared))]
    sampling = Sampling(stop_ids=frozenset([STOP]))
    if encoded:
        return Sequence([1], max_tokens, sampling, source=prompt)
    scored = [] if rng.random() < 0.2 else None
    return Sequence(prompt, max_tokens, sampling, BlockTable(rng.choice([b"", b"a"])), scored)


def audit(scheduler, max_seqs):
    pool, running = scheduler.cache.pool, scheduler.running
    held = Counter(block for seq in running for block in seq.table.blocks + seq.source_table.blocks)
    assert pool.holders == [held[block] for block in range(pool.size)]
    assert pool.free == pool.size - len(held)
    assert sorted(scheduler.free_rows + [seq.row for seq in running]) == list(range(max_seqs))


def simulate(seed, speculate):
    rng = random.Random(seed)
    encoded, block_size = rng.random() < 0.2 and not speculate, rng.choice([1, 2, 4])
    num_blocks, max_seqs = rng.randint(4, 30), rng.randint(1, 6)
    budget = 24 if encoded else rng.randint(1, 20)
    drafter = speculate and Drafter(speculate == "model", 16, rng.randint(20, 40), 0.01, 0, 0, 0)
    cache = CacheManager(num_blocks, block_size, not encoded)
    row_tile, depth = 1 + seed % 3, 2 if drafter else 2 + seed % 2
    scheduler, counted = Scheduler(cache, max_seqs, budget, drafter, row_tile), Counter()
    room = num_blocks // (1 + encoded) * block_size
    worker, in_flight, arrivals, cancelled = Worker(block_size, rng), deque(), [], set()
    while len(arrivals) < 40 or in_flight or scheduler.running or scheduler.waiting:
        while len(arrivals) < 40 and rng.random() < 0.4:
            arrivals.append(random_sequence(rng, room, encoded))
            scheduler.add(arrivals[-1])
        live = [seq for seq in arrivals if not seq.finished]
        if live and rng.random() < 0.03:
            cancelled.add(victim := live.pop(rng.randrange(len(live))))
            scheduler.finish(victim)
        if rng.random() < 0.01:  # the workers are lost, with their cache and the steps in flight
            worker, in_flight = Worker(block_size, rng), deque()
            scheduler.start_over()

        while len(in_flight) < depth and (step := scheduler.schedule()):
            drafts = sum(drafts.count for drafts in step.plan.drafts.values())
            assert sum(step.plan.counts) + drafts <= (min(budget, 16) if drafts else budget)
            counted["unsettled"] += len(step.plan.unsettled)
            assert sum(len(admission.source) for admission in step.plan.admissions) <= budget
            salts = [seq.table.salt for seq in step.sequences]
            in_flight.append((step, worker.run(step.plan, salts)))
        assert [*scheduler.running, *scheduler.waiting] == live, "somebody was overtaken"
        if live and not any(live[0] in step.sequences for step, _ in in_flight):
            assert len(in_flight) == depth, "the oldest is starving"
            assert live[0].computed == 0, "the oldest was passed over"
        audit(scheduler, max_seqs)
        if in_flight:
            apply(scheduler, *in_flight.popleft(), counted)

    audit(scheduler, max_seqs)
    assert scheduler.cache.usage == 0
    for seq in set(arrivals) - cancelled:
        assert seq.tokens == expected_tokens(seq)
        if seq.prompt_logprobs is not None:
            assert [entry.chosen for entry in seq.prompt_logprobs] == [*range(1, seq.prompt_len)]
    hits = sum(seq.cached_tokens or 0 for seq in arrivals)
    return counted + Counter(preemptions=scheduler.preemptions, hits=hits)


def apply(scheduler, step, result, counted):
    plan = step.plan
    for chunk in plan.scored:
        seq, start = step.sequences[chunk], plan.starts[chunk]
        positions = range(start + 1, min(start + plan.counts[chunk] + 1, seq.prompt_len))
        seq.add_prompt_logprobs(start, [Logprobs(position, [], []) for position in positions])
    for index, chunk in enumerate(plan.sampled):
        seq, verdict = step.sequences[chunk], result.verdicts.get(index)
        further = verdict.tokens if verdict else []
        if index in plan.drafts and not seq.finished:
            scheduler.settle(seq, plan.drafts[index].count, verdict)
            counted["accepted"] += len(further)
            counted["rejected"] += verdict.drafted - len(further) if verdict else 0
            counted["preempted with drafts"] += seq in scheduler.waiting
        for token in [result.tokens[index], *further]:
            if not seq.finished:
                scheduler.confirm(seq, token)


@pytest.mark.parametrize("first_seed", range(0, 300, 50))
def test_every_sequence_gets_its_tokens_and_no_block_leaks(first_seed):
    counted = sum((simulate(first_seed + seed, None) for seed in range(50)), Counter())
    assert counted["preemptions"] > 50
    assert counted["hits"] > 500


@pytest.mark.parametrize("speculate", ["ngram", "model"])
def test_drafts_change_no_token_and_leak_no_block(speculate):
    counted = sum((simulate(seed, speculate) for seed in range(150)), Counter())
    assert min(counted[name] for name in ("accepted", "rejected", "unsettled", "hits")) > 500
    assert counted["preempted with drafts"] > 10


def test_a_prefill_shares_its_step_with_decodes():
    scheduler = Scheduler(CacheManager(100, 4), max_seqs=4, token_budget=10)
    scheduler.add(Sequence([1, 2, 3], 5))
    scheduler.schedule()
    scheduler.add(Sequence([4] * 20, 5))
    plans = [scheduler.schedule().plan for _ in range(3)]
    assert [plan.counts for plan in plans] == [[1, 9], [1, 9], [1, 2]]
    assert [plan.sampled for plan in plans] == [[0], [0], [0, 1]]


def test_a_prompt_leaves_its_odd_end_to_the_next_step_only_beside_decodes():
    scheduler = Scheduler(CacheManager(100, 4), max_seqs=4, token_budget=64, row_tile=8)
    scheduler.add(Sequence([1] * 21, 5))
    assert scheduler.schedule().plan.counts == [21]
    scheduler.add(Sequence([4] * 20, 5))
    assert [scheduler.schedule().plan.counts for _ in range(2)] == [[1, 15], [1, 5]]


def test_the_least_recently_used_prefix_goes_first():
    cache = CacheManager(num_blocks=4, block_size=2)

    def cached(tokens):
        hit = cache.admit(table := BlockTable(), tokens, len(tokens))
        cache.publish(table, tokens, len(tokens))
        cache.release(table)
        return hit

    a, b, c = [1, 1, 1, 1], [2, 2], [3, 3, 3, 3]
    assert [cached(tokens) for tokens in (a, b, a, c, a, b)] == [0, 0, 4, 0, 4, 0]
