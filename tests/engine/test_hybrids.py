"""Models with recurrent layers: right, and with the same bits however they are served."""

import copy
import random
import signal
from pydoc_data.topics import topics

import pytest
import torch

import tailrace
from tailrace.errors import StartupError
from tailrace.ops.reference import ReferenceOps
from tailrace.quantizer.dataset import read_pieces
from tailrace.text.tokenizer import Tokenizer
from tailrace.worker import startup
from tests.models.test_families import in_few_steps, together_and_apart
from tests.quant import foreign
from tests.quant.test_formats import PROMPT, answer, assert_matches
from tests.quant.test_quantizer import SMALL, perplexity
from tests.reliability.test_recovery import FaultyServer, body
from tests.speculation.support import assert_mixed_verdicts, generate
from tests.support import tiny
from tests.support.hybrids import HYBRIDS, random_hybrid, save_hybrid
from tests.support.offline import Offline, logprob_errors
from tests.support.variants import PROMPTS

gpu = pytest.mark.gpu
CPU = {"kv_cache_tokens": 8192}
GPU = {"device": "cuda", "kv_cache_tokens": 32768, "max_num_seqs": 8, "max_num_batched_tokens": 256}
DEVICES = [
    pytest.param(CPU, id="cpu"),
    pytest.param(CPU | {"dtype": "bfloat16"}, id="cpu-bf16"),
    pytest.param(GPU, id="gpu", marks=gpu),
]
FEW = {"logit_bias": dict.fromkeys(b"abc", 12.0)}
SAMPLINGS = FEW, FEW | {"temperature": 0.9, "noise_key": 5}, {"temperature": 1.0}
BATCH = [
    (random.Random(length).choices(b"abc", k=length), sampling)
    for length, sampling in zip((230, 500, 7), SAMPLINGS, strict=True)
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A model whose last two layers change little, and two that draft for it."""
    folder, model = tmp_path_factory.mktemp("hybrid"), random_hybrid("qwen3_5_text")
    with torch.no_grad():
        for layer in model.model.layers[2:]:
            layer.linear_attn.out_proj.weight *= 0.1
            layer.mlp.down_proj.weight *= 0.1
    draft = copy.deepcopy(model)
    draft.model.layers, draft.config.num_hidden_layers = draft.model.layers[:2], 2
    draft.config.layer_types = draft.config.layer_types[:2]
    models = {"large": model, "hybrid": draft, "dense": tiny.tiny_llama()}
    return {name: tiny.save(each, folder / name) for name, each in models.items()}


@pytest.mark.parametrize(
    ("name", "ranks"),
    [(name, ranks) for name in HYBRIDS for ranks in ((1,) if "text" in name else (1, 2, 3))],
)
def test_logprobs_match_transformers_and_repeat(pool, tmp_path, name, ranks):
    model = save_hybrid(name, tmp_path)
    (outputs, again), *others = (
        pool.run(ranks, in_few_steps, tmp_path)
        if ranks > 1
        else [together_and_apart(Offline(tmp_path))]
    )
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        assert logprob_errors(model, prompt, output).max() < 1e-3
    assert again == outputs
    assert all(other == (outputs, again) for other in others)


@pytest.mark.parametrize("settings", [CPU, pytest.param(GPU, marks=gpu)], ids=["cpu", "gpu"])
def test_the_reference_ops_are_right_and_repeat(tmp_path, monkeypatch, settings):
    monkeypatch.setattr(startup, "choose_ops", lambda _, *where: ReferenceOps(*where))
    model, prompt = save_hybrid("qwen3_5", tmp_path), PROMPTS[0][:70]
    engine = Offline(tmp_path, dtype="float32", **settings)
    first, second = (engine.run([prompt], 6)[0] for _ in range(2))
    assert logprob_errors(model, prompt, first).max() < 1e-3
    assert second == first
    assert second.cached_tokens == 32


@gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "qwen3_next"])
def test_the_tuned_path_is_within_rounding(tmp_path, name, dtype):
    def errors(**settings):
        output = Offline(tmp_path, dtype=dtype, **settings).run(PROMPTS[:1], 12, score=True)[0]
        return logprob_errors(model, PROMPTS[0], output).mean()

    model = save_hybrid(name, tmp_path)
    assert errors(**GPU) < 2 * errors(**CPU)


@pytest.fixture(scope="module", params=DEVICES)
def plain(request, folders):
    """An engine, and what each request gives alone, with no cache to hit."""
    engine = Offline(folders["large"], **request.param)
    engine.wanted = generate(engine, *([each] for each in BATCH), tokens=90, reuses_prefixes=False)[
        0
    ]
    engine.options = request.param
    return engine


def test_a_crowd_hits_and_preemption_change_no_bit(plain):
    outputs, _ = generate(plain, BATCH * 2, BATCH, tokens=90)
    assert outputs == plain.wanted * 3
    size = plain.ready.block_size
    for (prompt, _), output in zip(BATCH * 2, outputs[3:], strict=True):
        assert output.cached_tokens > len(prompt) - 24 - size

    # Blocks that held states go to attention and back.
    blocks = -(-780 // size) + plain.ready.cache_groups[-1].blocks
    outputs, engine = generate(plain, BATCH, BATCH[::-1], tokens=90, budget=37, blocks=blocks)
    assert outputs == plain.wanted + plain.wanted[::-1]
    assert engine.scheduler.preemptions > 0
    assert engine.scheduler.cache.usage == 0


def test_the_next_turn_reuses_the_reply_but_not_what_overshot_its_stop(plain):
    (prompt, sampling), reply = BATCH[0], plain.wanted[0].tokens
    stop = {"stop_ids": frozenset(b"abc")}
    turns = prompt + reply + [1, 2, 3], prompt + reply[:1] + [4] * 40, prompt[:-8] + [5] * 30
    later = [(turn, sampling) for turn in turns]
    wanted, _ = generate(plain, later, tokens=90, reuses_prefixes=False)
    outputs, _ = generate(plain, [(prompt, sampling | stop)], BATCH[:1], later, tokens=90)
    assert outputs[2:] == wanted
    assert [output.cached_tokens for output in outputs[2:]] == [256, 192, 192]


@pytest.mark.parametrize("speculate", ["ngram", "hybrid", "dense"])
def test_drafts_change_no_bit(plain, folders, speculate):
    speculate = str(folders.get(speculate, speculate))
    drafting = Offline(folders["large"], speculate=speculate, **plain.options)
    outputs, engine = generate(drafting, BATCH, BATCH[:1], tokens=90)
    assert outputs == plain.wanted + plain.wanted[:1]
    assert_mixed_verdicts(engine.stats)

    later = [(BATCH[0][0] + outputs[0].tokens, {})]
    (resumed,) = drafting.run_each(later, 4)
    assert resumed.cached_tokens == 256, "a snapshot from among drafts"
    assert [resumed] == generate(plain, later, tokens=4)[0]

    blocks = -(-780 // plain.ready.block_size) + drafting.ready.cache_groups[-1].blocks
    outputs, engine = generate(drafting, BATCH, tokens=90, blocks=blocks)
    assert outputs == plain.wanted
    assert engine.scheduler.preemptions > 0


@pytest.mark.parametrize("settings", DEVICES[::2])
def test_a_hybrid_that_drafts_for_itself_is_always_right(folders, settings):
    twin = Offline(folders["hybrid"], speculate=str(folders["hybrid"]), **settings)
    stats = generate(twin, BATCH, BATCH)[1].stats
    assert stats.accepted_tokens == stats.draft_tokens > 100


def test_a_hybrid_drafts_for_a_model_without_a_state(folders):
    drafting = Offline(folders["dense"], speculate=str(folders["hybrid"]), **CPU)
    outputs, engine = generate(drafting, BATCH)
    assert outputs == generate(Offline(folders["dense"]), BATCH)[0]
    assert_mixed_verdicts(engine.stats)


@pytest.mark.parametrize("settings", DEVICES[::2])
def test_streams_go_on_after_a_kill(folders, settings, tmp_path):
    flags = "--device", settings.get("device", "cpu"), "--kv-cache-tokens", 32768
    bodies = [body(index) for index in range(8)]
    with FaultyServer(folders["large"], tmp_path, *flags) as server:
        wanted, _ = server.follow_all(bodies)
        server.arm(phase="decode", signal=signal.SIGKILL)
        assert server.follow_all(bodies)[0] == wanted
        assert server.metric("worker_restarts_total") == 1
        assert server.metric("kv_cache_usage_perc") == 0


ALIGNED = {"hidden_size": 64, "intermediate_size": 96, "linear_num_value_heads": 8}


@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen3_next"])
def test_gptq_checkpoints_match_transformers(pool, tmp_path, name):
    """As published, with the gates' small matrices left unquantized."""

    def large(model):
        small = "_a", "_b", "_ba", "_gate"
        return ((n, w) for n, w in foreign.layer_matrices(model) if not n.endswith(small))

    model = save_hybrid(name, tmp_path, **ALIGNED, **{"num_experts": 0} if "next" in name else {})
    assert_matches(foreign.gptq(model, tmp_path, size=32, matrices=large), tmp_path, pool)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "qwen3_next"])
def test_int8_while_loading_stays_close(tmp_path, name):
    model = save_hybrid(name, tmp_path)
    assert logprob_errors(model, PROMPT, answer(Offline(tmp_path, quantize="int8"))).mean() < 0.1


def test_the_quantizer_takes_a_dense_hybrid(tmp_path):
    model = save_hybrid("qwen3_5", source := tmp_path / "source", **ALIGNED)
    (text := tmp_path / "text.txt").write_text(topics["types"][:4000], "utf-8")
    result = tailrace.quantize(
        source, tmp_path / "out", dataset=text, bits=8, group_size=32, **SMALL
    )
    _, held_out = read_pieces(str(text), Tokenizer.load(source), None, 8, 48)
    assert result.perplexity_before == pytest.approx(perplexity(model, held_out), 1e-3)
    assert logprob_errors(model, PROMPT, answer(Offline(tmp_path / "out"))).mean() < 0.1


@pytest.mark.parametrize(
    "change",
    [
        {"layer_types": ["linear_attention"] * 4},
        {"layer_types": ["linear_attention", "full_attention", "sliding_attention", "mamba"]},
        {"hidden_act": "gelu"},
        {"attn_output_gate": False},
        {"output_gate_type": "sigmoid"},
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, change):
    save_hybrid("qwen3_5_text", tmp_path)
    tiny.edit_json(tmp_path / "config.json", **change)
    with pytest.raises(StartupError, match=next(iter(change))):
        Offline(tmp_path)
