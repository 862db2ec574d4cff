"""When the scheduler drafts, and what it guesses."""

import random

import pytest
import torch

from tailrace.kv_cache.manager import CacheManager
from tailrace.ops.base import Limits
from tailrace.protocol import MAX_DRAFTS, StepResult, Verdict
from tailrace.scheduler.ngram import NgramIndex
from tailrace.scheduler.scheduler import Scheduler
from tailrace.scheduler.sequence import Sequence
from tailrace.worker.speculation.costs import describe_drafter


def gpu_scheduler(relative_size, sequences):
    drafter = describe_drafter(torch.device("cuda"), Limits(8192, 64, 10**5), 10**5, relative_size)
    scheduler = Scheduler(CacheManager(4000, 64), 64, 8192, drafter)
    for _ in range(sequences):
        scheduler.add(Sequence([1] * 100, 10**4))
    return scheduler, drafter


def run(scheduler, steps, accept):
    """The drafts of each step. The text repeats itself, so n-grams always have a guess."""
    counts = []
    for _ in range(steps):
        step = scheduler.schedule()
        counts.append([drafts.count for drafts in step.plan.drafts.values()])
        result = StepResult([1] * len(step.plan.sampled))
        for index, drafts in step.plan.drafts.items():
            accepted = drafts.count * accept
            result.verdicts[index] = Verdict(drafts.count, [1] * accepted, [None] * accepted)
        list(scheduler.update(result))
    return counts


@pytest.mark.parametrize("sequences", [1, 8])
@pytest.mark.parametrize("relative_size", [0, 0.15], ids=["ngram", "model"])
def test_it_backs_off_and_comes_back(relative_size, sequences):
    scheduler, drafter = gpu_scheduler(relative_size, sequences)
    spent = sum(
        drafter.wait_cost + max(counts) * drafter.pass_cost + sum(counts) * drafter.token_cost
        for counts in run(scheduler, 256, accept=False)
        if counts
    )
    assert 0 < spent < 0.025 * 256
    deepest = min(MAX_DRAFTS, drafter.max_tokens // sequences - 1)
    assert run(scheduler, 200, accept=True)[-1] == [deepest] * sequences


def test_a_large_batch_does_not_draft():
    scheduler, _ = gpu_scheduler(0, 17)
    assert not any(run(scheduler, 50, accept=True))
    assert not any(seq.ngrams for seq in scheduler.running)
    scheduler.finish(scheduler.running[0])
    assert run(scheduler, 1, accept=True) == [[1] * 16]


def guess(tokens, count=3):
    index = NgramIndex()
    index.extend(tokens, len(tokens))
    return index.guess(tokens, count)


def test_guesses():
    assert guess([1, 2, 3, 4]) == guess([1]) == []
    assert guess([1, 2, 3, 4, 5, 1, 2]) == [3, 4, 5]
    assert guess([1, 2, 3, 4, 5, 3, 4, 6, 1, 2, 3, 4]) == [5, 3, 4], "the longer match wins"
    assert guess([7, 1, 2, 1, 2], 5) == [1, 2, 1, 2, 1]


def test_a_long_prompt_is_indexed_a_piece_at_a_time():
    tokens = random.Random(0).sample(range(10**6), 1000)
    tokens += tokens[898:902]  # across the end of a piece
    index, guesses = NgramIndex(), []
    for _ in range(11):
        index.extend(tokens, 100)
        guesses.append(index.guess(tokens, 2))
    assert guesses == [[]] * 9 + [tokens[902:904]] * 2
