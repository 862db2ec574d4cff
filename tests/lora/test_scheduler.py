"""Sequences take turns at the device's room for adapters."""

import random

import pytest

from tailrace.kv_cache.manager import CacheManager
from tailrace.protocol import NO_ADAPTER, StepResult
from tailrace.scheduler.scheduler import Scheduler
from tailrace.scheduler.sequence import Sequence


def run_step(scheduler):
    if step := scheduler.schedule():
        list(scheduler.update(StepResult([1] * len(step.plan.sampled))))
    return step


@pytest.mark.parametrize("seed", range(20))
def test_every_chunk_finds_its_own_adapter_on_the_device(seed):
    rng = random.Random(seed)
    room = rng.randint(1, 3)
    scheduler = Scheduler(CacheManager(12, 4), rng.randint(2, 8), 16, max_adapters=room)
    sequences = [
        Sequence([1] * rng.randint(1, 20), rng.randint(1, 12), adapter=rng.randint(-1, 5))
        for _ in range(40)
    ]
    coming, on_device, indices = sequences[:], {NO_ADAPTER: NO_ADAPTER}, {}
    for _ in range(2000):
        if coming and rng.random() < 0.4:
            scheduler.add(*(coming.pop() for _ in range(min(rng.randint(1, 3), len(coming)))))
        if rng.random() < 0.02:
            scheduler.start_over()
            on_device = {NO_ADAPTER: NO_ADAPTER}
        if scheduler.running and rng.random() < 0.02:
            scheduler.finish(rng.choice(scheduler.running))
        if step := run_step(scheduler):
            for admission in step.plan.admissions:
                assert admission.adapter_index < room
                indices[admission.seq_index] = admission.adapter_index
                on_device[admission.adapter_index] = admission.adapter
            for seq, seq_index in zip(step.sequences, step.plan.seq_indices, strict=True):
                assert on_device[indices[seq_index]] == seq.adapter
    assert all(seq.finished for seq in sequences)


def test_a_wait_for_room_holds_up_few_others_and_ends():
    scheduler = Scheduler(CacheManager(999, 4), 64, 64, max_adapters=2)
    for adapter in 0, 1, 1:
        scheduler.add(Sequence([1], 10, adapter=adapter))
    scheduler.add(waiter := Sequence([1], 1, adapter=2))
    for _ in range(11):
        assert not waiter.finished
        newcomers = {adapter: Sequence([1], 10, adapter=adapter) for adapter in (NO_ADAPTER, 0, 1)}
        for seq in newcomers.values():
            scheduler.add(seq)
        run_step(scheduler)
        if waiter in scheduler.waiting:
            assert newcomers[NO_ADAPTER] in scheduler.running
            assert newcomers[1] in scheduler.running
    assert waiter.finished
    assert not scheduler.preemptions
