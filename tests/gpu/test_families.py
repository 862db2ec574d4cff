"""Every family's tuned path against the reference ops, on one rank and on two."""

import pytest
import torch

from tailrace.sharding.group import DistributedGroup
from tailrace.worker import startup
from tests.models.test_fallback import MODELS
from tests.support import tiny
from tests.support.offline import Offline, RankPool, logprob_errors
from tests.support.variants import PROMPTS, VARIANTS

pytestmark = pytest.mark.gpu

GPU = {"device": "cuda", "kv_cache_tokens": 8192, "max_num_seqs": 8, "max_num_batched_tokens": 256}


def logprobs_of(engine):
    """With the output forced, so that runs which round differently stay comparable."""
    scores = engine.ready.decoder_start is None
    return engine.run(PROMPTS, 12, score=scores, logit_bias={5: 100.0}, logprobs=0)


def distance(first, second):
    values = [
        torch.tensor([e.chosen for o in outputs for e in (o.prompt_logprobs or []) + o.logprobs])
        for outputs in (first, second)
    ]
    return (values[0] - values[1]).abs().mean()


def assert_within_rounding(outputs, folder, dtype):
    """No further from float32 than the reference ops are in the same 16 bits, give or take."""
    exact, rounded = (logprobs_of(Offline(folder, dtype=name)) for name in ("float32", dtype))
    assert distance(outputs, exact) < 2 * distance(rounded, exact)


@pytest.mark.parametrize("name", VARIANTS)
def test_the_tuned_path_agrees_with_the_reference_and_repeats(name, tmp_path):
    VARIANTS[name].save(tmp_path)
    dtype = "bfloat16" if not VARIANTS[name].float16 or len(name) % 2 else "float16"
    engine = Offline(tmp_path, dtype=dtype, **GPU)
    outputs = logprobs_of(engine)
    assert_within_rounding(outputs, tmp_path, dtype)
    assert logprobs_of(engine.reset(budget=None if "t5" in name else 13, blocks=11)) == outputs


def test_float32_runs_on_the_reference_ops(tiny_model, tiny_folder):
    engine = Offline(tiny_folder, dtype="float32", **GPU)
    outputs = engine.run(PROMPTS, 12, score=True)
    assert logprob_errors(tiny_model, PROMPTS[0], outputs[0]).max() < 1e-3
    assert engine.reset(budget=13).run(PROMPTS, 12, score=True) == outputs


@pytest.mark.parametrize("model_type", ["starcoder2", "gptj"])
def test_the_transformers_path(model_type, tmp_path):
    config, batches = MODELS[model_type]
    tiny.save(tiny.random_model(model_type, **config), tmp_path)
    engine = Offline(tmp_path, **GPU)
    assert engine.ready.reuses_prefixes == batches
    assert_within_rounding(logprobs_of(engine), tmp_path, "bfloat16")


def test_two_ranks_share_the_card_over_gloo(tmp_path):
    pool = RankPool(2)
    try:
        for name in ("llama", "falcon-7b", "flan-t5"):
            VARIANTS[name].save(tmp_path / name)
            first, second = pool.run(2, logprobs_of, tmp_path / name, **GPU)
            assert first == second
            assert_within_rounding(first, tmp_path / name, "bfloat16")
    finally:
        pool.close()


def test_nccl_collectives_replay_inside_graphs(tiny_folder, tmp_path, monkeypatch):
    wanted = logprobs_of(Offline(tiny_folder, **GPU))
    group = DistributedGroup(0, 1, str(tmp_path / "rendezvous"), torch.device("cuda", 0), "nccl")
    monkeypatch.setattr(startup, "join_group", lambda *_: group)
    assert logprobs_of(Offline(tiny_folder, **GPU)) == wanted

    group.size = 2  # takes the all-reduce that a pair of ranks uses
    part, graph = torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
    group.sum(part)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        total = group.sum(part + 1)
    part += 2
    graph.replay()
    assert total.tolist() == [3] * 8


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", VARIANTS["llama"].config | {"head_dim": 128}),
        ("mistral", VARIANTS["mistral-window"].config | {"head_dim": 128}),
        ("bloom", {"hidden_size": 384, "n_head": 3, "n_layer": 2}),
    ],
)
def test_flash_attn_agrees_with_the_reference(model_type, config, tmp_path):
    pytest.importorskip("flash_attn")
    tiny.save(tiny.random_model(model_type, **config), tmp_path)
    outputs = logprobs_of(Offline(tmp_path, attention="flash-attn", **GPU))
    assert_within_rounding(outputs, tmp_path, "bfloat16")
