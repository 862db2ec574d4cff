"""The engine and the runners give the same bits with drafts as without."""

import random

import pytest
import torch
from msgspec.structs import replace

from tailrace.errors import StartupError
from tailrace.worker.memory import worst_drafting_plan
from tests.speculation.support import assert_mixed_verdicts, generate
from tests.support import tiny
from tests.support.offline import Offline

_random = random.Random(0)
PROMPTS = [[_random.choice(b"abc") for _ in range(length)] for length in (40, 5, 70)]
# A random model seldom repeats itself unless it has few tokens to choose from.
FEW = {"logit_bias": dict.fromkeys(b"abc", 12.0)}
SAMPLINGS = {
    "greedy": {},
    "sampled": FEW | {"temperature": 0.9, "top_p": 0.9, "noise_key": 5},
    "penalties": FEW
    | {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.3},
    "min_tokens": FEW | {"temperature": 1, "min_tokens": 21, "stop_ids": frozenset(b"a")},
}
MIXED = [(PROMPTS[index % 3], sampling) for index, sampling in enumerate(SAMPLINGS.values())]


@pytest.fixture(scope="module")
def plain(pair):
    return Offline(pair[0])


@pytest.fixture(scope="module")
def drafting(pair, speculate):
    return Offline(pair[0], speculate=speculate)


@pytest.fixture(scope="module")
def mixed_outputs(plain):
    return generate(plain, MIXED)[0]


@pytest.mark.parametrize("name", SAMPLINGS)
def test_every_kind_of_sampling(plain, drafting, name):
    batch = [(prompt, SAMPLINGS[name]) for prompt in PROMPTS]
    outputs, engine = generate(drafting, batch, tokens=64)
    assert outputs == generate(plain, batch, tokens=64)[0]
    assert_mixed_verdicts(engine.stats)


def test_preemption_and_small_steps(drafting, mixed_outputs):
    blocks = 192 // drafting.ready.block_size
    outputs, engine = generate(drafting, MIXED, num_blocks=blocks, token_budget=11)
    assert outputs == mixed_outputs
    assert engine.scheduler.preemptions > 0
    assert_mixed_verdicts(engine.stats)


def test_blocks_that_held_rejected_drafts_are_reused_safely(plain, drafting):
    first = PROMPTS[0], SAMPLINGS["sampled"]
    (answer,), _ = generate(plain, [first])
    sequel = PROMPTS[0] + answer.tokens, SAMPLINGS["sampled"]
    outputs, engine = generate(drafting, [first], [sequel])
    assert outputs == generate(plain, [first], [sequel], reuses_prefixes=False)[0]
    assert engine.stats.prefix_hits > len(PROMPTS[0])
    assert_mixed_verdicts(engine.stats)


def test_a_model_that_drafts_for_itself_is_always_right(pair):
    """Only if it shares the noise, and its cache is right after catching up, reuse and eviction."""
    twin = Offline(pair[1], speculate=str(pair[1]), max_num_batched_tokens=32)
    crowd = [(PROMPTS[2], {"temperature": 1, "noise_key": key}) for key in range(10)]
    others = [(PROMPTS[2][::-1], {}), (PROMPTS[0], {})]
    blocks = 320 // twin.ready.block_size
    _, engine = generate(twin, crowd, MIXED, others, crowd[:2], num_blocks=blocks)
    assert engine.stats.accepted_tokens == engine.stats.draft_tokens > 200
    assert engine.stats.prefix_hits > 0
    assert engine.scheduler.preemptions > 0


def test_a_draft_model_reads_a_cached_prefix_that_it_has_not_seen(pair):
    twin = Offline(pair[1], speculate=str(pair[1]))
    generate(twin, [(PROMPTS[2], {})])  # leaves other text in the same blocks
    prompt, forward = PROMPTS[2][::-1], twin.runner.forward

    def sampled_only(plan):
        greedy = not twin.runner.table.sampling[0].temperature
        return forward(replace(plan, drafts={}) if greedy else plan)

    twin.runner.forward = sampled_only
    stats = generate(twin, [(prompt, {})], [(prompt, {"temperature": 0.3})])[1].stats
    assert stats.prefix_hits > 0
    assert stats.accepted_tokens == stats.draft_tokens > 0


def test_rejected_drafts_leave_no_trace_in_the_draft_model(pair):
    """Each step's drafts are what the draft model writes on its own from the same text."""
    drafting, alone = Offline(pair[0], speculate=str(pair[1])), Offline(pair[1])
    runner, seen = drafting.runner, []
    forward, pauses = runner.forward, random.Random(0)

    def watched(plan):
        step = forward(replace(plan, drafts={}) if pauses.random() < 0.4 else plan)
        for drafted in step.drafted:
            text = runner.table.tokens[drafted.seq_index, : drafted.start + drafted.count].tolist()
            seen.append((text[: drafted.start], text[drafted.start :]))
        return step

    runner.forward = watched
    sampling = {"temperature": 0.3, "noise_key": 1}
    assert_mixed_verdicts(generate(drafting, [(PROMPTS[1], sampling)], tokens=160)[1].stats)
    outputs, _ = generate(alone, [(text, sampling) for text, _ in seen], tokens=4)
    for (_, drafts), output in zip(seen, outputs, strict=True):
        assert drafts == output.tokens[: len(drafts)]


def test_a_draft_model_stops_at_the_end_of_its_own_context(pair, plain, tmp_path):
    short = tiny.random_model("gpt2", n_embd=16, n_head=2, n_layer=1, n_positions=50)
    drafting = Offline(pair[0], speculate=str(tiny.save(short, tmp_path)))
    batch = [(prompt, SAMPLINGS["sampled"]) for prompt in PROMPTS]
    outputs, engine = generate(drafting, batch)
    assert outputs == generate(plain, batch)[0]
    assert_mixed_verdicts(engine.stats)


@pytest.mark.parametrize("limits", [{"max_num_seqs": 1}, {"max_num_batched_tokens": 2}, {}])
@torch.inference_mode()
def test_the_step_that_start_up_measures_has_drafts(pair, speculate, limits):
    runner = Offline(pair[0], speculate=speculate, max_model_len=64, **limits).runner
    plan = worst_drafting_plan(runner.limits, runner.drafter)
    result = runner.sample(runner.forward(plan), {})()
    drafted = [verdict.drafted for verdict in result.verdicts.values()]
    assert len(drafted) == len(plan.seq_indices)
    assert sum(plan.counts) + sum(drafted) <= runner.limits.tokens
    assert len(drafted) + sum(drafted) == min(
        runner.drafter.max_tokens, 5 * runner.limits.sequences
    )


def run_mixed(offline):
    outputs, engine = generate(offline, MIXED, tokens=32)
    return outputs, engine.stats


def test_two_ranks(pair, pool):
    (wanted, _), _ = pool.run(2, run_mixed, pair[0])
    for speculate in ("ngram", str(pair[1])):
        for outputs, stats in pool.run(2, run_mixed, pair[0], speculate=speculate):
            assert outputs == wanted
            assert_mixed_verdicts(stats)


def test_unsuitable_models_are_refused(pair, tmp_path):
    sizes = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_heads": 2, "num_layers": 1}
    t5 = tiny.save(tiny.random_model("t5", decoder_start_token_id=0, **sizes), tmp_path / "t5")
    other = tiny.save(tiny.random_model("gemma", head_dim=8, **tiny.LLAMA), tmp_path / "gemma")
    narrow = tiny.save(tiny.tiny_llama(vocab_size=tiny.VOCAB), tmp_path / "narrow")
    for model, speculate, message in [
        (t5, "ngram", "'t5' models cannot verify drafts"),
        (other, "ngram", "'gemma' models cannot verify drafts"),
        (pair[0], t5, "'t5' models cannot draft"),
        (pair[0], other, "'gemma' models cannot draft"),
        (pair[0], narrow, "knows only 258 of the 267 tokens"),
    ]:
        with pytest.raises(StartupError, match=message):
            Offline(model, speculate=str(speculate))
