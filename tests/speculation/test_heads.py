"""Trained heads draft what their references do, and change no bit of the output."""

import logging
import random

import pytest
import torch
from msgspec.structs import replace

from tailrace.errors import StartupError
from tailrace.worker.memory import run_worst_steps
from tests.lora.support import STYLES, crowd, save_adapter
from tests.speculation.heads import TAPS, VOCAB, Eagle, Mtp, logit_errors, watch_drafts
from tests.speculation.support import assert_mixed_verdicts, generate
from tests.speculation.test_engine import MIXED, PROMPTS, SAMPLINGS, run_mixed
from tests.support import hybrids, tiny
from tests.support.offline import Offline
from tests.support.variants import VARIANTS, edit_tensors
from tests.vision.support import picture, save_checkpoint

SAMPLED = SAMPLINGS["sampled"]
TWO = [(PROMPTS[0], SAMPLED), (PROMPTS[1], {})]
EAGLES = {  # the head, and further keys of its config
    "safeailab": ({"taps": (2, 4, 5)}, {"num_hidden_layers": 8}),  # the model's, as for Vicuna
    "model-optimizer": (
        {"taps": (2, 4, 7), "draft_vocab": 0},
        {"eagle_config": {TAPS: [1, 3, 6], "use_aux_hidden_state": True}},
    ),
    "nvidia-v3": (
        {"taps": (4, 6, 8), "flags": ("norm_before_fc",)},
        {"eagle_config": {TAPS: [4, 6, 8], "norm_before_fc": True}, "norm_before_fc": None},
    ),
    "nvidia-short-context": ({"taps": ()}, {"eagle_config": {"use_aux_hidden_state": False}}),
    "speculators": (
        {"taps": (0, 3, 6), "nested": True, "own_embedding": True}
        | {"flags": ("norm_before_residual", "norm_before_fc")},
        {TAPS: [0, 3, 6]},
    ),
    "speculators-qwen3": (
        {"taps": (2, 4, 5), "nested": True, "own_embedding": True, "width": 40}
        | {"qk_norms": True, "window": 9, "flags": ("fc_norm", "norm_output")},
        {TAPS: None},
    ),
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = tiny.tiny_llama(num_hidden_layers=8)
    return model, tiny.save(model, tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def plain(llama):
    return Offline(llama[1])


@pytest.fixture(scope="module")
def eagle(llama, tmp_path_factory):
    head = Eagle(llama[0], (2, 4, 5))
    return head, head.save(tmp_path_factory.mktemp("eagle"))


def check(reference, drafting, plain, *batches, tokens=12, **ready):
    """Returns the engine."""
    rounds = watch_drafts(drafting)
    outputs, engine = generate(drafting, *batches, tokens=tokens, **ready)
    assert outputs == generate(plain, *batches, tokens=tokens)[0]
    assert_mixed_verdicts(engine.stats)
    assert logit_errors(reference, rounds).max() < 2e-3
    return engine


@pytest.mark.parametrize("layout", EAGLES)
def test_eagle_layouts(llama, plain, layout, tmp_path):
    fields, config = EAGLES[layout]
    head = Eagle(llama[0], **fields)
    check(head, Offline(llama[1], speculate=head.save(tmp_path, **config)), plain, TWO)


@pytest.mark.parametrize(
    "name", ["deepseek-v3", "glm4-moe", "glm4-moe-lite", "qwen3_5", "qwen3_5_moe", "qwen3_next"]
)
def test_prediction_layers(name, tmp_path, caplog):
    """The second batch starts from a cached prefix, which for Qwen has a recurrent state."""
    head = Mtp(name, tmp_path)
    with caplog.at_level(logging.INFO, "tailrace"):
        drafting = Offline(tmp_path, speculate="mtp")
        assert "--speculate mtp" not in caplog.text
        plain = Offline(tmp_path)
        assert "prediction layer is unused; --speculate mtp" in caplog.text
    engine = check(head, drafting, plain, TWO, [(PROMPTS[0] + [5], SAMPLED)], tokens=8)
    assert engine.stats.prefix_hits > 0


@pytest.mark.parametrize("windows", [(0, 21), (21, 21)], ids=["some", "all"])
def test_beside_windows_and_output_norms(windows, tmp_path):
    types = ["sliding_attention" if window else "full_attention" for window in windows] * 2
    changes = {"num_hidden_layers": 4, "layer_types": types}
    model = tiny.random_model("gemma2", **VARIANTS["gemma2"].config | changes)
    head, folder = Eagle(model, (1, 2, 3), nested=True), tiny.save(model, tmp_path / "model")
    drafting = Offline(folder, speculate=head.save(tmp_path / "head", **{TAPS: [1, 2, 3]}))
    batches = [(PROMPTS[2], SAMPLED)], [(PROMPTS[2] + [5], SAMPLED)]
    assert check(head, drafting, Offline(folder), *batches, token_budget=16).stats.prefix_hits > 0


@pytest.mark.parametrize("taps", [(0, 1), ()], ids=str)
def test_granites_states_have_their_true_size(taps, tmp_path):
    head = Eagle(VARIANTS["granite"].save(tmp_path), taps)
    config = {TAPS: taps, "eagle_config": {"use_aux_hidden_state": bool(taps)}}
    drafting = Offline(tmp_path, speculate=head.save(tmp_path / "head", **config))
    rounds = watch_drafts(drafting)
    generate(drafting, TWO, tokens=6)
    assert logit_errors(head, rounds).max() < 2e-3


def test_prefixes_that_part_where_a_block_ends(llama, eagle, plain):
    """The head's last entry in a block depends on the first token of the next."""
    drafting = Offline(llama[1], speculate=eagle[1])
    size = drafting.ready.block_size
    common = PROMPTS[2][: 2 * size]
    first, parted, longer = ((common + end, SAMPLED) for end in ([1, 2], [3, 2], [1, 4]))
    (answer,), _ = generate(plain, [first], tokens=size + 4)
    sequel = first[0] + answer.tokens, SAMPLED
    batches = [first, parted], [longer, parted], [sequel]
    engine = check(eagle[0], drafting, plain, *batches, tokens=size + 4)
    assert engine.stats.prefix_hits == (1 + 2 + 2 + 3) * size


def test_preemption_small_steps_and_steps_without_drafts(llama, eagle, plain):
    drafting, pauses = Offline(llama[1], speculate=eagle[1]), random.Random(0)
    forward = drafting.runner.forward
    drafting.runner.forward = lambda plan: forward(
        replace(plan, drafts={}) if pauses.random() < 0.4 else plan
    )
    sizes = {"num_blocks": 160 // drafting.ready.block_size, "token_budget": 11}
    assert check(eagle[0], drafting, plain, MIXED, tokens=40, **sizes).scheduler.preemptions > 0


@pytest.mark.parametrize("adjusted", [{}, {"logit_bias": {7: 1.0}}], ids=["plain", "adjusted"])
def test_drafts_have_the_large_models_noise(llama, adjusted, tmp_path):
    """At this temperature, the noise decides nearly every draw."""
    head = Eagle(llama[0], (2, 4, 5), draft_vocab=0)
    batch = [(prompt, adjusted | {"temperature": 200.0}) for prompt in PROMPTS]
    stats = generate(Offline(llama[1], speculate=head.save(tmp_path)), batch)[1].stats
    assert stats.accepted_tokens > 0.8 * stats.draft_tokens > 0


def test_penalties_count_the_drafts_that_were_just_accepted(llama, eagle):
    drafting = Offline(llama[1], speculate=eagle[1])
    rounds, bias = watch_drafts(drafting), dict.fromkeys(b"abcd", 100.0)
    sampling = {"logit_bias": bias, "frequency_penalty": 2.0}
    assert_mixed_verdicts(generate(drafting, [(PROMPTS[1], sampling)])[1].stats)
    for text, drafts, logits in rounds:
        for depth, draft in enumerate(drafts):
            output = text[len(PROMPTS[1]) :] + drafts[:depth]
            assert draft == max(bias, key=lambda t: logits[depth, t] - 2 * output.count(t))


@pytest.mark.parametrize("budget", [2, 5, 64])
def test_a_short_context_and_steps_smaller_than_a_pass(llama, eagle, plain, budget):
    settings = {"max_model_len": 16, "max_num_batched_tokens": budget}
    drafting = Offline(llama[1], speculate=eagle[1], **settings)
    with torch.inference_mode():
        run_worst_steps(drafting.runner)  # as a GPU's start-up does
    check(eagle[0], drafting, plain, [(PROMPTS[1], SAMPLED)], tokens=11)


def test_it_backs_off_from_a_head_that_is_always_wrong(llama, eagle):
    drafting = Offline(llama[1], speculate=eagle[1])
    drafting.run([PROMPTS[0]], 200)
    assert 0 < drafting.engine.stats.draft_tokens < 30


def test_beside_adapters(llama, eagle, tmp_path):
    """A head shares the embedding, but not what an adapter adds to it."""
    save_adapter(llama[0], tmp_path, **STYLES[2])
    requests, settings = crowd(1, PROMPTS[0], **SAMPLED), {"adapters": [tmp_path]}
    outputs, engine = generate(Offline(llama[1], speculate=eagle[1], **settings), requests)
    assert outputs == generate(Offline(llama[1], **settings), requests)[0]
    assert_mixed_verdicts(engine.stats)


def test_beside_images(tmp_path):
    saved = save_checkpoint("qwen3_vl", tmp_path / "model")
    head = Eagle(tiny.tiny_llama(), (1, 2, 3), nested=True)
    speculate = head.save(tmp_path / "head", **{TAPS: [1, 2, 3]})
    requests = [saved.request("a{}b", [picture(0)], **SAMPLED)]
    outputs, engine = generate(Offline(saved.folder, speculate=speculate), requests)
    assert outputs == generate(Offline(saved.folder), requests)[0]
    assert_mixed_verdicts(engine.stats)


@pytest.mark.parametrize("settings", [{"quantize": "int8"}, {"kv_cache_dtype": "fp8"}], ids=str)
def test_rounded_weights_and_keys(settings, tmp_path):
    head, drafting = Mtp("glm4-moe", tmp_path), Offline(tmp_path, speculate="mtp", **settings)
    rounds = watch_drafts(drafting)
    outputs, _ = generate(drafting, TWO, tokens=12)
    assert outputs == generate(Offline(tmp_path, **settings), TWO, tokens=12)[0]
    assert 1e-3 < logit_errors(head, rounds).median() < 1


def run_watched(offline):
    rounds = watch_drafts(offline)
    return *run_mixed(offline), [(text, drafts, got.numpy()) for text, drafts, got in rounds[::8]]


def test_two_ranks(llama, eagle, pool, tmp_path):
    for folder, head, speculate in (llama[1], *eagle), (tmp_path, Mtp("glm4-moe", tmp_path), "mtp"):
        (wanted, _), _ = pool.run(2, run_mixed, folder)
        ranks = pool.run(2, run_watched, folder, speculate=speculate)
        for outputs, stats, _ in ranks:
            assert outputs == wanted
            assert_mixed_verdicts(stats)
        rounds = [(text, drafts, torch.from_numpy(got)) for text, drafts, got in ranks[1][2]]
        assert logit_errors(head, rounds).max() < 2e-3


def without(name):
    return lambda tensors: {n: t for n, t in tensors.items() if name not in n}


@pytest.mark.parametrize(
    ("config", "change", "message"),
    [
        ({"target_hidden_size": 64}, dict, "hidden_size of 64, and this one has 48"),
        ({TAPS: [2, 16, 29]}, dict, rf"{TAPS} are \[2, 16, 29\], which do not fit a model of 8"),
        ({TAPS: [2, 4]}, dict, r"fc.weight has shape \[48, 144\]"),
        ({TAPS: "2"}, dict, f"sets {TAPS} to '2'"),
        ({"speculators_model_type": "dflash"}, dict, "speculators_model_type to 'dflash'"),
        ({"eagle_config": {"use_last_layernorm": False}}, dict, "use_last_layernorm to False"),
        ({"draft_vocab_size": 99}, dict, "lm_head.weight has shape"),
        ({}, without("hidden_norm"), "no EAGLE-3 head"),
        ({}, lambda ts: ts | {"layers.1.input_layernorm.weight": torch.ones(48)}, "several layers"),
        ({}, without("d2t"), "lacks the tensor d2t"),
        ({}, lambda ts: ts | {"d2t": ts["d2t"] + VOCAB}, "d2t must lead to different token ids"),
        ({}, lambda ts: ts | {"t2d": ~ts["t2d"]}, "d2t and t2d name different tokens"),
        ({}, lambda ts: ts | {"mask_hidden": torch.ones(3)}, "no use for the tensor mask_hidden"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(llama, config, change, message, tmp_path):
    Eagle(llama[0], (2, 4, 5), nested=True).save(tmp_path, **config)
    edit_tensors(tmp_path, change)
    with pytest.raises(StartupError, match=f"head in {tmp_path} is unusable: .*{message}"):
        Offline(llama[1], speculate=str(tmp_path))


def test_a_head_for_another_vocabulary_is_refused(llama, tmp_path):
    head = Eagle(llama[0], (2, 4, 5)).save(tmp_path, vocab_size=151936)
    with pytest.raises(StartupError, match="vocab_size of 151936, and this one has 267"):
        Offline(llama[1], speculate=head)


def test_mtp_needs_a_prediction_layer(llama, tmp_path):
    hybrids.save_hybrid("qwen3_next", tmp_path)
    for folder, message in (llama[1], "only from Qwen3.5"), (tmp_path, "lacks mtp.pre_fc_norm"):
        with pytest.raises(StartupError, match=message):
            Offline(folder, speculate="mtp")
