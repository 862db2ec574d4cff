"""Models with experts keep their bits however they are served, and refuse what they cannot do."""

import signal

import psutil
import pytest
import torch

import tailrace
from tailrace.ops.reference import ReferenceOps
from tailrace.worker import startup
from tests.models.test_families import together_and_apart
from tests.models.test_refusals import assert_refused
from tests.reliability.test_recovery import FaultyServer, body
from tests.speculation.support import assert_mixed_verdicts, generate
from tests.speculation.test_engine import MIXED
from tests.support import tiny
from tests.support.offline import Offline, logprob_errors
from tests.support.variants import EXPERTS, PROMPTS, edit_tensors

# Between them: both routers, shared experts, biases, sinks, windows and latent attention.
NAMES = ["granitemoe", "gpt-oss", "deepseek-v3"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in NAMES}
    return {name: (EXPERTS[name].save(folder), folder) for name, folder in folders.items()}


@pytest.mark.parametrize("name", NAMES)
def test_the_reference_ops_match_transformers_and_repeat(saved, name, monkeypatch):
    monkeypatch.setattr(startup, "choose_ops", lambda _, *place: ReferenceOps(*place))
    model, folder = saved[name]
    outputs, again = together_and_apart(Offline(folder))
    assert again == outputs
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        assert logprob_errors(model, prompt, output).max() < 1e-3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", NAMES)
def test_the_same_bits_alone_in_a_crowd_in_chunks_and_from_the_cache(saved, name, dtype):
    engine, prompt = Offline(saved[name][1], dtype=dtype), PROMPTS[0][:150]
    [alone], [again] = (engine.run([prompt], 12, temperature=1.0) for _ in range(2))
    assert again == alone
    assert (alone.cached_tokens, again.cached_tokens) == (0, 144)
    crowd = [PROMPTS[0][start : start + 20] for start in range(1, 20)]
    for budget in (None, 7):
        assert engine.reset(budget).run([*crowd, prompt], 12, temperature=1.0)[-1] == alone


@pytest.mark.parametrize("name", NAMES)
def test_the_same_bits_with_speculation(saved, name):
    """The draft model has experts too, and another kind of cache."""
    folder, draft = saved[name][1], saved[NAMES[NAMES.index(name) - 1]][1]
    wanted, _ = generate(Offline(folder), MIXED, tokens=32)
    for speculate in ("ngram", str(draft)):
        outputs, engine = generate(Offline(folder, speculate=speculate), MIXED, tokens=32)
        assert outputs == wanted
        assert_mixed_verdicts(engine.stats)


def test_the_same_bits_after_a_kill(saved, tmp_path):
    bodies = [body(index) for index in range(8)]
    with FaultyServer(saved["deepseek-v3"][1], tmp_path) as server:
        wanted, _ = server.follow_all(bodies)
        before = {worker.pid for worker in server.workers}
        server.arm(signal=signal.SIGKILL, phase="decode")
        assert server.follow_all(bodies)[0] == wanted
        assert before.isdisjoint(worker.pid for worker in server.workers)


def test_the_cache_holds_the_latent_and_not_the_heads(saved):
    model, folder = saved["deepseek-v3"]
    ready, config = Offline(folder).ready, model.config
    values = config.num_hidden_layers * (config.kv_lora_rank + config.qk_rope_head_dim)
    assert ready.cache_bytes == 4 * values * ready.num_blocks * ready.block_size


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("deepseek-v3", {"scoring_func": "softmax"}, "scoring_func to 'softmax'"),
        ("deepseek-v3", {"topk_method": "group_limited_greedy"}, "topk_method"),
        ("deepseek-v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek-v3", {"n_group": 5}, "n_group to 5"),
        ("deepseek-v3", {"topk_group": 5}, "topk_group to 5"),
        ("deepseek-v3", {"num_experts_per_tok": 7}, "only 6 experts"),
        ("deepseek-v3", {"n_shared_experts": 0}, "no use for the tensor model.layers.1.mlp.shared"),
        ("glm4-moe-lite", {"mlp_layer_types": ["dense", "hash", "hash"]}, "mlp_layer_types"),
        ("gpt-oss", {"swiglu_limit": 10.0}, "swiglu_limit"),
        ("granitemoe", {"residual_multiplier": 0}, "residual_multiplier"),
        ("granitemoe", {"intermediate_size": 41}, "input_linear.weight has shape [5, 80, 48]"),
        ("mixtral", {"num_local_experts": 4}, "gate.weight has shape [5, 48]"),
        ("qwen3-moe", {"mlp_only_layers": 1}, "mlp_only_layers"),
    ],
)
def test_a_config_that_does_not_fit(tmp_path, name, changes, words):
    EXPERTS[name].save(tmp_path)
    tiny.edit_json(tmp_path / "config.json", **changes)
    assert_refused(tmp_path, words)


def test_a_missing_expert(tmp_path):
    EXPERTS["mixtral"].save(tmp_path)
    name = "layers.1.block_sparse_moe.experts.3."
    edit_tensors(tmp_path, lambda tensors: {n: t for n, t in tensors.items() if name not in n})
    assert_refused(tmp_path, f"lacks the tensor {name}w1.weight")


def test_the_quantizer_refuses_experts(saved, tmp_path):
    (text := tmp_path / "text.txt").write_text("Some words to calibrate on. " * 100)
    with pytest.raises(tailrace.TailraceError, match="does not take models with experts"):
        tailrace.quantize(
            saved["gpt-oss"][1], tmp_path / "out", dataset=text, samples=2, sample_length=16
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int32])
def test_experts_that_cannot_fit_are_refused_before_they_load(dtype, tmp_path, monkeypatch):
    """Loading would stumble over this tensor's shape, so it must not get that far."""
    EXPERTS["mixtral-fused"].save(tmp_path)
    large = torch.zeros(4, 2**10, 2**12 // dtype.itemsize, dtype=dtype)
    edit_tensors(tmp_path, lambda ts: ts | {"model.layers.0.mlp.experts.down_proj": large})
    scarce = psutil.virtual_memory()._replace(available=15 * 2**20)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: scarce)
    assert_refused(tmp_path, "15 MiB free on cpu. Its weights need about 16 MiB")
