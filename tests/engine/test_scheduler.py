"""The scheduler and the cache under random arrivals, cancellations, drafts and pressure."""

import random
from collections import Counter, deque
from hashlib import sha256
from itertools import chain

import pytest
import torch

from tailrace.kv_cache.groups import group_layers, peak_blocks
from tailrace.kv_cache.manager import BlockTable, CacheManager
from tailrace.ops.base import Heads
from tailrace.protocol import CacheGroup, Drafter, Image, Sampling, StepResult, frame
from tailrace.scheduler import scheduler as scheduling
from tailrace.scheduler.scheduler import Scheduler
from tailrace.scheduler.sequence import Sequence
from tailrace.worker.storage import Storage
from tests.engine.simulation import STOP, Worker, expected_tokens

WINDOWS = [0], [0], [5], [1], [0, 3], [2, 7, 7], [0, 0, 4]  # of each layer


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


def tile(start, tokens, pixels, bidirectional=False):
    return Image(start, 1, tokens, 0, sha256(pixels).digest(), 0, 0, pixels, bidirectional)


def add_images(rng, seq, bidirectional):
    """Of few kinds and in few places, so that prompts still share prefixes."""
    for start in range(0, seq.prompt_len - 3, 3):
        if rng.random() < 0.8:
            size = rng.choice([1, 2, 2, 2, 2, 2, 3])
            seq.images.append(tile(start, size, bytes(size), bidirectional))


def audit(scheduler, max_seqs):
    pool, running = scheduler.cache.pool, scheduler.running
    held = Counter(block for seq in running for own in seq.table.groups for block in own.blocks)
    for state in filter(None, (seq.table.state for seq in running)):
        held.update(chain(state.blocks, *state.unconfirmed.values()))
    assert pool.holders == [held[block] for block in range(pool.size)]
    assert pool.free == pool.size - len(held)
    indices = scheduler.free_indices + [seq.seq_index for seq in running]
    assert sorted(indices) == list(range(max_seqs))


def simulate(seed, speculate, recurrent=False, images=False):
    rng = random.Random(seed)
    encoded, block_size = rng.random() < 0.2 and not (speculate or recurrent), rng.choice([1, 2, 4])
    num_blocks, max_seqs = rng.randint(4, 30), rng.randint(1, 6)
    budget = 24 if encoded else rng.randint(1, 20)
    has_head = speculate == "head"
    drafter = speculate and Drafter(speculate != "ngram", 16, rng.randint(20, 40), 0.01, 0, 0, 0)
    groups = group_layers([0] if encoded else rng.choice(WINDOWS) + [0] * has_head).groups
    groups += [CacheGroup("cross")] * encoded
    if recurrent:
        groups.append(CacheGroup("state", blocks=rng.randint(1, 3)))
        num_blocks *= rng.randint(1, 3)
    cache = CacheManager(num_blocks, block_size, not encoded, groups, has_head)
    token_tile, depth = 1 + seed % 3, 2 if drafter else 2 + seed % 2
    scheduler, counted = Scheduler(cache, max_seqs, budget, drafter, token_tile), Counter()
    room = max(
        length
        for length in range(37)
        if peak_blocks(groups, block_size, length, length, budget) <= cache.pool.size
    )
    worker, results, arrivals, cancelled = (
        Worker(groups, block_size, rng, has_head),
        deque(),
        [],
        set(),
    )
    has_choices = seed % 4 == 0
    while len(arrivals) < 40 or results or scheduler.running or scheduler.waiting:
        while len(arrivals) < 40 and rng.random() < 0.4:
            choices = rng.randint(1, 5) if has_choices else 1
            arrivals += (random_sequence(rng, room, encoded) for _ in range(choices))
            for seq in arrivals[-choices:] if images and not encoded else ():
                add_images(rng, seq, budget >= 3 and seed % 3 == 0 and not recurrent)
            scheduler.add(*arrivals[-choices:])
        live = [seq for seq in arrivals if not seq.finished]
        if live and rng.random() < 0.03:
            cancelled.add(victim := live.pop(rng.randrange(len(live))))
            scheduler.finish(victim)
        if rng.random() < 0.01:  # the workers are lost, with their cache and the steps in flight
            worker, results = Worker(groups, block_size, rng, has_head), deque()
            scheduler.start_over()

        while len(results) < depth and (step := scheduler.schedule()):
            drafts = sum(drafts.count for drafts in step.plan.drafts.values())
            assert sum(step.plan.counts) + drafts <= (min(budget, 16) if drafts else budget)
            assert sum(len(admission.source) for admission in step.plan.admissions) <= budget
            counted["after drafts"] += len(step.plan.after_drafts)
            sent = list(map(len, step.plan.pixels.values()))
            assert len(sent) == 1 or sum(sent) <= scheduling.MAX_STEP_PIXEL_BYTES
            counted["left an image"] += step.left_an_image
            counted["admitted without a chunk"] += any(
                admission.seq_index not in step.plan.seq_indices
                for admission in step.plan.admissions
            )
            counted["paused"] += len(step.paused)
            results.append(worker.run(step.plan, [seq.table.salt for seq in step.sequences]))
        assert results or not live, "nothing moves"
        if not has_choices:
            assert [*scheduler.running, *scheduler.waiting] == live, "somebody was overtaken"
            if live and not any(live[0] in step.sequences for step in scheduler.in_flight):
                assert len(results) == depth, "the oldest is starving"
                assert live[0].computed == 0, "the oldest was passed over"
        audit(scheduler, max_seqs)
        counted["left a window"] += any(t.first for s in scheduler.running for t in s.table.groups)
        states = [seq.table.state for seq in scheduler.running if seq.table.state]
        counted["unconfirmed snapshots"] += any(state.unconfirmed for state in states)
        counted["preempted with drafts"] += any(s.unverified_drafts for s in scheduler.waiting)
        if results:
            for verdict in results[0].verdicts.values():
                counted["accepted"] += len(verdict.tokens)
                counted["rejected"] += verdict.drafted - len(verdict.tokens)
            list(scheduler.update(results.popleft()))

    audit(scheduler, max_seqs)
    assert scheduler.cache.usage == 0
    for seq in set(arrivals) - cancelled:
        assert seq.tokens == expected_tokens(seq)
        if seq.prompt_logprobs is not None:
            assert [entry.chosen for entry in seq.prompt_logprobs] == [*range(1, seq.prompt_len)]
    hits = sum(seq.cached_tokens or 0 for seq in arrivals)
    counted["hits in windows"] += hits * any(group.window for group in groups)
    return counted + Counter(preemptions=scheduler.preemptions, hits=hits)


@pytest.mark.parametrize("first_seed", range(0, 300, 100))
def test_every_sequence_gets_its_tokens_and_no_block_leaks(first_seed):
    counted = sum((simulate(first_seed + seed, None) for seed in range(100)), Counter())
    assert counted["preemptions"] > 50
    assert min(counted[name] for name in ("hits", "hits in windows", "left a window")) > 500


@pytest.mark.parametrize("speculate", ["ngram", "model", "head"])
def test_drafts_change_no_token_and_leak_no_block(speculate):
    counted = sum((simulate(seed, speculate) for seed in range(150)), Counter())
    assert min(counted[name] for name in ("accepted", "rejected", "after drafts", "hits")) > 500
    assert counted["preempted with drafts"] > 10


@pytest.mark.parametrize("speculate", [None, "ngram", "model", "head"])
def test_no_state_is_read_that_other_tokens_went_into(speculate):
    counted = sum((simulate(seed, speculate, recurrent=True) for seed in range(120)), Counter())
    assert min(counted[name] for name in ("hits", "hits in windows", "paused")) > 500
    assert counted["preemptions"] > 20
    assert counted["rejected" if speculate else "unconfirmed snapshots"] > 100


@pytest.mark.parametrize(("speculate", "recurrent"), [(None, False), ("head", True)])
def test_pixels_come_when_they_are_needed_and_few_at_a_time(speculate, recurrent, monkeypatch):
    monkeypatch.setattr(scheduling, "MAX_STEP_PIXEL_BYTES", 3)
    counted = sum((simulate(seed, speculate, recurrent, True) for seed in range(60)), Counter())
    assert min(counted[name] for name in ("hits", "left an image")) > 40
    assert min(counted[name] for name in ("preemptions", "admitted without a chunk")) > 10


def test_choices_share_their_images_work_and_frames(monkeypatch):
    monkeypatch.setattr(scheduling, "MAX_STEP_PIXEL_BYTES", 1000)
    scheduler, frames, computed = Scheduler(CacheManager(1000, 16), 64, 1024), [], 0
    images = [tile(50 * at, 50, bytes([at]) * 2**20) for at in range(4)]
    scheduler.add(*(Sequence([1] * 202, 1, images=images) for _ in range(32)))
    while step := scheduler.schedule():
        frames.append(len(frame(step.plan)) // 2**20)
        computed += sum(step.plan.counts)
        list(scheduler.update(StepResult([2] * len(step.plan.sampled))))
    assert frames == [1] * 4
    assert computed == 202 + 31 * 10


class Hybrid:
    """Serves requests with blocks of 16 tokens and states of 5 blocks, and counts the work."""

    def __init__(self, blocks=2000):
        groups = [CacheGroup("full"), CacheGroup("state", blocks=5)]
        self.scheduler = Scheduler(CacheManager(blocks, 16, groups=groups), 64, 512)

    def serve(self, *prompts, max_tokens=1):
        """Returns the sequences, and how many tokens were computed."""
        sequences, computed = [Sequence(prompt, max_tokens) for prompt in prompts], 0
        self.scheduler.add(*sequences)
        while step := self.scheduler.schedule():
            computed += sum(step.plan.counts)
            list(self.scheduler.update(StepResult([2] * len(step.plan.sampled))))
        return sequences, computed


@pytest.mark.parametrize("length", range(1000, 1016, 3))
def test_the_next_turn_starts_from_a_snapshot(length):
    hybrid, prompt, opening = Hybrid(), list(range(length)), [7] * 19
    (first,), _ = hybrid.serve(prompt + opening, max_tokens=300)
    assert hybrid.serve(first.tokens + [3] * 20)[1] <= 20 + 64, "with the reply as it was"
    assert hybrid.serve(prompt + [3] * 20)[1] <= 20 + 24, "with the thought dropped"


def test_prompts_that_share_a_system_prompt_compute_it_once():
    hybrid, system = Hybrid(), list(range(3000))
    hybrid.serve(system + [1] * 100)
    assert hybrid.serve(system + [2] * 100)[1] <= 256 + 16
    assert hybrid.serve(system + [3] * 100)[1] <= 100 + 16, "a snapshot lies where they part"


def test_choices_wait_for_the_snapshot_of_their_prompt():
    sequences, computed = Hybrid().serve(*[list(range(700))] * 8)
    assert all(seq.finished for seq in sequences)
    assert computed <= 700 + 7 * (24 + 16)


def test_memory_moves_between_states_and_blocks():
    hybrid = Hybrid(blocks=115)
    assert hybrid.serve(list(range(115 * 16)))[0][0].finished
    hybrid.scheduler.add(*(Sequence([at], 1) for at in range(30)))
    assert len(hybrid.scheduler.schedule().sequences) == 120 // 6


def step_once(scheduler):
    step = scheduler.schedule()
    list(scheduler.update(StepResult([2] * len(step.plan.sampled))))
    return step.sequences


@pytest.mark.parametrize(("blocks", "budget"), [(10**4, 512), (10**4, 8), (12, 512)])
def test_a_newcomer_does_not_wait_for_a_request_with_many_choices(blocks, budget):
    """Whether they have taken all the places, all the tokens of a step or all the blocks."""
    scheduler = Scheduler(CacheManager(blocks, 64), max_seqs=16, token_budget=budget)
    scheduler.add(*(Sequence([1], 60) for _ in range(1024)))
    for _ in range(3):
        step_once(scheduler)
    scheduler.add(newcomer := Sequence([1], 5))
    assert newcomer in step_once(scheduler)


def test_newcomers_do_not_starve_a_request_with_many_choices():
    scheduler = Scheduler(CacheManager(1000, 4), max_seqs=8, token_budget=64)
    scheduler.add(*(choices := [Sequence([1], 3) for _ in range(64)]))
    for _ in range(60):
        while len(scheduler.waiting) < 100:
            scheduler.add(Sequence([1], 3))
        step_once(scheduler)
    assert all(seq.finished for seq in choices)


@pytest.mark.parametrize(
    ("windows", "groups", "layers"),
    [
        ([0] * 32, [0], 32),
        ([128, 0] * 12, [0, 128], 12),
        (([1024] * 5 + [0]) * 8, [0] + [1024] * 5, 8),
        ([0] * 27 + [9], [0] * 7 + [9], 4),
    ],
)
def test_layers_are_grouped_with_little_waste(windows, groups, layers):
    grouping = group_layers(windows)
    assert [group.window for group in grouping.groups] == groups
    assert max(Counter(grouping.of_layer).values()) == layers
    assert [grouping.groups[group].window for group in grouping.of_layer] == windows


def test_layers_of_two_sizes_fill_their_blocks_and_never_overlap():
    windows, heads = ([8] * 5 + [0]) * 10, ([Heads(4, 4, 2)] * 5 + [Heads(4, 1, 4)]) * 10
    grouping = group_layers(windows, [h.kv * h.dim for h in heads])
    storage = Storage(heads, grouping.of_layer, 2, torch.float32)
    memory = storage.allocate(len(grouping.groups), torch.device("cpu"))
    for layer, group in enumerate(grouping.of_layer):  # each group takes the block of its number
        storage.layer(memory, layer)[group * storage.strides[layer]] += 1
    assert (memory.view(torch.float32) == 1).all()


def test_a_hit_is_the_longest_that_every_group_can_serve():
    cache = CacheManager(8, 2, groups=[CacheGroup("full"), CacheGroup("window", 3)])
    tokens = list(range(8))
    cache.admit(table := BlockTable(), tokens, 0, 8)
    cache.allocate(table, 0, 8)
    cache.publish(table, tokens, 8)
    window_blocks = table.groups[1].blocks[:]
    cache.release(table)

    def hit_without(*indices):
        for index in indices:
            del cache.pool._block_by_hash[cache.pool._hash_by_block[window_blocks[index]]]
        hit = cache.admit(table := BlockTable(), tokens, 8, 8)
        cache.release(table)
        return hit

    assert [hit_without(), hit_without(1), hit_without(3), hit_without(2)] == [8, 8, 6, 2]


def test_a_prefill_shares_its_step_with_decodes():
    scheduler = Scheduler(CacheManager(100, 4), max_seqs=4, token_budget=10)
    scheduler.add(Sequence([1, 2, 3], 5))
    scheduler.schedule()
    scheduler.add(Sequence([4] * 20, 5))
    plans = [scheduler.schedule().plan for _ in range(3)]
    assert [plan.counts for plan in plans] == [[1, 9], [1, 9], [1, 2]]
    assert [plan.sampled for plan in plans] == [[0], [0], [0, 1]]


def test_a_prompt_leaves_its_odd_end_to_the_next_step_only_beside_decodes():
    scheduler = Scheduler(CacheManager(100, 4), max_seqs=4, token_budget=64, token_tile=8)
    scheduler.add(Sequence([1] * 21, 5))
    assert scheduler.schedule().plan.counts == [21]
    scheduler.add(Sequence([4] * 20, 5))
    assert [scheduler.schedule().plan.counts for _ in range(2)] == [[1, 15], [1, 5]]


def test_the_least_recently_used_prefix_goes_first():
    cache = CacheManager(num_blocks=4, block_size=2)

    def cached(tokens):
        hit = cache.admit(table := BlockTable(), tokens, len(tokens), 8)
        cache.allocate(table, hit, len(tokens))
        cache.publish(table, tokens, len(tokens))
        cache.release(table)
        return hit

    a, b, c = [1, 1, 1, 1], [2, 2], [3, 3, 3, 3]
    assert [cached(tokens) for tokens in (a, b, a, c, a, b)] == [0, 0, 4, 0, 4, 0]
