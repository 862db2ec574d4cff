"""Adapters against PEFT, and the same bits whatever else runs."""

import copy

import pytest
import torch
from msgspec.structs import replace

from tailrace.loading.quant.rounding import round_to_nearest
from tailrace.ops.reference import ReferenceOps
from tailrace.worker import startup
from tests.lora.support import PROMPT, STYLES, crowd, save_adapter
from tests.support.hybrids import save_hybrid
from tests.support.offline import Offline, logprob_errors
from tests.support.variants import PROMPTS, VARIANTS

MIXED = crowd(len(STYLES))


def mixed_step(engine):
    return engine.run_each(MIXED, 3, score=True)


def assert_like(models, outputs, tolerance=1e-3):
    for model, output in zip(models, outputs, strict=True):
        assert logprob_errors(model, PROMPT, output).max() < tolerance
    assert logprob_errors(models[-1], PROMPT, outputs[0]).max() > 0.1  # or nothing was shown


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_adapters_that_share_a_step_match_peft(pool, tiny_model, tiny_folder, adapters, ranks):
    if ranks == 1:
        outputs = mixed_step(Offline(tiny_folder, adapters=adapters))
    else:
        outputs, *others = pool.run(ranks, mixed_step, tiny_folder, adapters=list(adapters))
        assert others == [outputs] * (ranks - 1)
    assert_like([*adapters.values(), tiny_model], outputs)


def test_the_reference_ops(tiny_model, tiny_folder, adapters, monkeypatch):
    ops = ReferenceOps(torch.device("cpu"), torch.float32)
    monkeypatch.setattr(startup, "choose_ops", lambda *_: ops)
    engine = Offline(tiny_folder, adapters=adapters)
    assert_like([*adapters.values(), tiny_model], outputs := mixed_step(engine))
    assert mixed_step(engine.reset(budget=23)) == outputs


def adapted_and_plain(engine):
    return engine.run_each(crowd(1), 3, score=engine.ready.decoder_start is None)


ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
TARGETS = {
    "llama-tied-pickled": ["embed_tokens", "lm_head", "gate_proj"],
    "gpt2": ["wte", "c_attn", "c_proj", "c_fc"],
    "neox": r".*(embed_in|embed_out|lm_head|query_key_value|dense.*)",
    "granite": ["embed_tokens", "lm_head", "o_proj"],
    "gemma3-wrapped-as-published": ["embed_tokens", *ATTENTION],  # in the vision tower too
    "gemma4-small-wrapped": r".*language_model.*(_proj|_projection|_input_gate)",
    "gemma4": ATTENTION,
    "qwen3-moe": ATTENTION,
    "deepseek-v3": r".*attn\.\w+_proj\w*",
    **dict.fromkeys(["falcon-40b", "phi3", "glm4", "olmo3", "flan-t5"], "all-linear"),
}


@pytest.mark.parametrize("name", TARGETS)
def test_families(pool, name, tmp_path):
    model = VARIANTS[name].save(tmp_path)
    adapted = save_adapter(model, tmp_path / "adapter", r=5, target_modules=TARGETS[name])
    ranks = min(max(VARIANTS[name].ranks), 2)
    outputs, *_ = pool.run(ranks, adapted_and_plain, tmp_path, adapters=[tmp_path / "adapter"])
    assert_like([adapted, model], outputs)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next"])
def test_recurrent_snapshots_are_not_shared(name, tmp_path):
    model, folder = save_hybrid(name, tmp_path), tmp_path / "adapter"
    targets = r".*attn\.\w*proj\w*" if "next" in name else "all-linear"
    adapted = save_adapter(model, folder, r=3, target_modules=targets)
    engine = Offline(tmp_path, adapters=[folder])
    first, second = ([engine.run_each([each], 3)[0] for each in crowd(1)] for _ in range(2))
    assert [output.cached_tokens for output in first + second] == [0, 0, 32, 32]
    assert first == second
    assert_like([adapted, model], first)


def test_prefixes_are_shared_only_within_an_adapter(tiny_folder, adapters):
    outputs = Offline(tiny_folder, adapters=adapters).run_each(MIXED * 2, 3)
    assert [output.cached_tokens for output in outputs] == [0] * 5 + [64] * 5
    assert outputs[:5] == outputs[5:]


@pytest.mark.parametrize("settings", [{}, {"dtype": "bfloat16"}, {"quantize": "nf4"}], ids=str)
def test_the_same_bits_alone_and_in_a_crowd(tiny_folder, adapters, settings):
    """Alone is on a server that has no other adapter, or none at all."""
    sampling = {"temperature": 1.0, "repetition_penalty": 1.1}
    prompt, alone = PROMPTS[0][:130], []
    for folders in [*([folder] for folder in adapters), []]:
        engine = Offline(tiny_folder, adapters=folders, **settings)
        alone += engine.run_each(crowd(len(folders), prompt, **sampling)[:1], 30, score=True)
    requests = crowd(len(adapters), prompt, **sampling)
    for room, sizes in (16, {}), (2, {"budget": 37, "blocks": 19}):
        engine = Offline(tiny_folder, adapters=adapters, max_loras=room, **settings).reset(**sizes)
        assert engine.run_each(requests * 2, 30, score=True) == alone * 2
    assert engine.scheduler.preemptions


@pytest.mark.parametrize("draft", ["ngram", "itself"])
def test_speculation_changes_no_bit(tiny_folder, adapters, draft):
    requests = crowd(len(adapters), PROMPT[:6] * 8, logit_bias={PROMPT[0]: 4.0})
    wanted = Offline(tiny_folder, adapters=adapters).run_each(requests, 40)
    speculate = draft if draft == "ngram" else str(tiny_folder)
    engine = Offline(tiny_folder, adapters=adapters, speculate=speculate)
    free = dict.fromkeys(["token_cost", "pass_cost", "prefill_cost"], 0.0)
    engine.reset(drafter=replace(engine.ready.drafter, **free))
    assert engine.run_each(requests, 40) == wanted
    assert engine.engine.stats.accepted_tokens


def test_a_quantized_base(tiny_model, tiny_folder, tmp_path):
    """The adapter's term is not rounded: PEFT gets the base's weights as they were rounded."""
    rounded = copy.deepcopy(tiny_model)
    for module in rounded.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = round_to_nearest(module.weight.data, "nf4", "cpu").dequantize()
    adapted = save_adapter(rounded, tmp_path, **STYLES[1])
    outputs = adapted_and_plain(Offline(tiny_folder, adapters=[tmp_path], quantize="nf4"))
    assert_like([adapted, rounded], outputs)


def test_a_gptq_checkpoint_across_ranks(pool, tmp_path):
    from tests.quant import foreign  # slow to import, and the ranks import this file

    model = foreign.gptq(foreign.LLAMA.save(tmp_path), tmp_path, order="shared")
    adapted = save_adapter(model, tmp_path / "adapter", target_modules="all-linear")
    outputs, _ = pool.run(2, adapted_and_plain, tmp_path, adapters=[tmp_path / "adapter"])
    assert_like([adapted, model], outputs, 2e-3)


def test_a_hundred_adapters_take_turns_on_the_device(tiny_folder, adapters):
    folders = [list(adapters)[number % 3] for number in range(100)]
    engine = Offline(tiny_folder, adapters=folders, max_loras=4)
    outputs = engine.run_each(crowd(100, PROMPT[:9]), 4)
    assert outputs[:100] == (outputs[:3] * 34)[:100]
    assert outputs[0] != outputs[1] != outputs[2]
    four = Offline(tiny_folder, adapters=folders[:4])
    assert engine.ready.weight_bytes == four.ready.weight_bytes
