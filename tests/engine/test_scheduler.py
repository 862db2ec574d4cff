"""The scheduler and the cache under random arrivals, cancellations and pressure."""

import random
from collections import Counter, deque

import pytest

from tailrace.kv_cache.manager import BlockTable, CacheManager
from tailrace.protocol import Logprobs, Sampling
from tailrace.scheduler.scheduler import Scheduler
from tailrace.scheduler.sequence import Sequence

STOP = 0


def next_token(history):
    return hash(history) % 13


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

    def __init__(self, block_size):
        self.block_size, self.slots, self.rows = block_size, {}, {}

    def run(self, plan, salts):
        for admission in plan.admissions:
            self.rows[admission.row] = admission, admission.tokens[:], []
        for row, first, blocks in plan.new_blocks:
            self.rows[row][2][first:] = blocks
        chunks = list(zip(plan.rows, plan.starts, plan.counts, salts, strict=True))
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
        sampled = []
        for row, start, count, _ in (chunks[index] for index in plan.sampled):
            admission, tokens, _ = self.rows[row]
            tokens[start + count :] = [next_token((*admission.source, *tokens[: start + count]))]
            sampled.append(tokens[-1])
        return sampled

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


def simulate(seed):
    rng = random.Random(seed)
    encoded, block_size = rng.random() < 0.2, rng.choice([1, 2, 4])
    num_blocks, max_seqs = rng.randint(4, 30), rng.randint(1, 6)
    budget = 24 if encoded else rng.randint(1, 20)
    scheduler = Scheduler(CacheManager(num_blocks, block_size, not encoded), max_seqs, budget)
    room = num_blocks // (1 + encoded) * block_size
    worker, in_flight, arrivals, cancelled = Worker(block_size), deque(), [], set()
    while len(arrivals) < 40 or in_flight or scheduler.waiting:
        while len(arrivals) < 40 and rng.random() < 0.4:
            arrivals.append(random_sequence(rng, room, encoded))
            scheduler.add(arrivals[-1])
        live = [seq for seq in arrivals if not seq.finished]
        if live and rng.random() < 0.03:
            cancelled.add(victim := live.pop(rng.randrange(len(live))))
            scheduler.finish(victim)
        if rng.random() < 0.01:  # the workers are lost, with their cache and the steps in flight
            worker, in_flight = Worker(block_size), deque()
            scheduler.start_over()

        while len(in_flight) < 2 and (step := scheduler.schedule()):
            assert sum(step.plan.counts) <= budget
            assert sum(len(admission.source) for admission in step.plan.admissions) <= budget
            salts = [seq.table.salt for seq in step.sequences]
            in_flight.append((step, worker.run(step.plan, salts)))
        assert [*scheduler.running, *scheduler.waiting] == live, "somebody was overtaken"
        if live and not any(live[0] in step.sequences for step, _ in in_flight):
            assert len(in_flight) == 2, "the oldest is starving"
            assert live[0].computed == 0, "the oldest was passed over"
        audit(scheduler, max_seqs)
        if in_flight:
            apply(scheduler, *in_flight.popleft())

    audit(scheduler, max_seqs)
    assert scheduler.cache.usage == 0
    for seq in set(arrivals) - cancelled:
        assert seq.tokens == expected_tokens(seq)
        if seq.prompt_logprobs is not None:
            assert [entry.chosen for entry in seq.prompt_logprobs] == [*range(1, seq.prompt_len)]
    return scheduler.preemptions, sum(seq.cached_tokens or 0 for seq in arrivals)


def apply(scheduler, step, tokens):
    plan = step.plan
    for chunk in plan.scored:
        seq, start = step.sequences[chunk], plan.starts[chunk]
        positions = range(start + 1, min(start + plan.counts[chunk] + 1, seq.prompt_len))
        seq.add_prompt_logprobs(start, [Logprobs(position, [], []) for position in positions])
    for chunk, token in zip(plan.sampled, tokens, strict=True):
        if not step.sequences[chunk].finished:
            scheduler.confirm(step.sequences[chunk], token)


@pytest.mark.parametrize("first_seed", range(0, 300, 50))
def test_every_sequence_gets_its_tokens_and_no_block_leaks(first_seed):
    preemptions, hits = zip(*map(simulate, range(first_seed, first_seed + 50)), strict=True)
    assert sum(preemptions) > 50
    assert sum(hits) > 500


def test_a_prefill_shares_its_step_with_decodes():
    scheduler = Scheduler(CacheManager(100, 4), max_seqs=4, token_budget=10)
    scheduler.add(Sequence([1, 2, 3], 5))
    scheduler.schedule()
    scheduler.add(Sequence([4] * 20, 5))
    plans = [scheduler.schedule().plan for _ in range(3)]
    assert [plan.counts for plan in plans] == [[1, 9], [1, 9], [1, 2]]
    assert [plan.sampled for plan in plans] == [[0], [0], [0, 1]]


def test_the_least_recently_used_prefix_goes_first():
    cache = CacheManager(num_blocks=4, block_size=2)

    def cached(tokens):
        hit = cache.admit(table := BlockTable(), tokens, len(tokens))
        cache.publish(table, tokens, len(tokens))
        cache.release(table)
        return hit

    a, b, c = [1, 1, 1, 1], [2, 2], [3, 3, 3, 3]
    assert [cached(tokens) for tokens in (a, b, a, c, a, b)] == [0, 0, 4, 0, 4, 0]
