"""Whole models with an FP8 cache, against transformers with a cache that rounds the same way."""

import functools
import signal

import pytest
import torch
from transformers import DynamicCache

from tailrace.errors import StartupError
from tests.reliability.test_recovery import BODIES, FaultyServer
from tests.speculation.heads import Eagle, Mtp
from tests.speculation.support import assert_mixed_verdicts, generate
from tests.support import tiny
from tests.support.hybrids import save_hybrid
from tests.support.offline import Offline, logprob_errors
from tests.support.variants import PROMPTS, VARIANTS, edit_tensors

PROMPT = PROMPTS[2]
Fp8 = functools.partial(Offline, kv_cache_dtype="fp8")


class Rounding:
    """The model, with keys and values that are rounded by `scales(layer)`, [2, head or 1]."""

    def __init__(self, model, scales=lambda _: torch.ones(2, 1)):
        self.config, self.device, self._model, self._scales = model.config, "cpu", model, scales

    def __call__(self, input_ids):
        cache = DynamicCache(config=self.config)

        def update(keys, values, layer, *rest, **more):
            pairs = zip((keys, values), self._scales(layer)[:, :, None, None], strict=True)
            rounded = [
                (x / by).clamp(-448, 448).to(torch.float8_e4m3fn).float() * by for x, by in pairs
            ]
            return DynamicCache.update(cache, *rounded, layer, *rest, **more)

        cache.update = update
        return self._model(input_ids=input_ids, past_key_values=cache, use_cache=True)


def scored(engine):
    return engine.run([PROMPT], 4, score=True)[0]


def assert_matches(model, output):
    """A key that lies between two codes may round either way, and so a few logprobs differ."""
    assert logprob_errors(model, PROMPT, output).quantile(0.75) < 1e-4


def add_tensors(folder, tensors):
    edit_tensors(folder, lambda stored: stored | tensors)


def some_scales(layer, heads=1):
    """Small enough that the largest keys saturate."""
    return (torch.arange(2 * heads).view(2, heads) * 0.7 + layer + 2) / 900


@pytest.mark.parametrize("name", ["llama", "gpt-oss", "gemma4-small-wrapped", "qwen3_next"])
def test_it_is_right_and_repeats(name, tmp_path):
    """With windows and sinks, with layers that share a cache, and beside recurrent states."""
    model = VARIANTS[name].save(tmp_path) if name in VARIANTS else save_hybrid(name, tmp_path)
    engine = Fp8(tmp_path)
    output = scored(engine)
    assert_matches(Rounding(model), output)
    assert logprob_errors(model, PROMPT, output).median() > 1e-3

    crowd = engine.reset().run(PROMPTS, 8, temperature=1.0)
    after_a_hit = engine.run(PROMPTS[:1], 8, temperature=1.0)
    assert after_a_hit == crowd[:1]
    assert after_a_hit[0].cached_tokens > 500
    assert engine.reset(budget=29).run(PROMPTS[::-1], 8, temperature=1.0)[::-1] == crowd


@pytest.mark.parametrize(
    ("name", "shape", "stored"),
    [
        ("{}_scale", (), torch.float32),
        ("{}_scale", (2, 1, 1), torch.bfloat16),
        ("{0}_proj.{0}_scale", (1,), torch.float32),
        ("{}_proj.output_scale", (), torch.float16),
        ("{}_bmm_quantizer._amax", (), torch.float32),
        ("kv_scale", (), torch.float32),
    ],
)
def test_the_scales_of_a_checkpoint_count(tiny_model, name, shape, stored, tmp_path):
    def scales(layer):
        both = some_scales(layer, torch.Size(shape).numel()).to(stored)
        return both[[1, 1]] if name == "kv_scale" else both

    tensors = {
        f"model.layers.{layer}.self_attn.{name.format(letter)}": scale.view(shape)
        * (448 if "amax" in name else 1)
        for layer in range(2)
        for letter, scale in zip("kv", scales(layer), strict=True)
    }
    add_tensors(tiny.save(tiny_model, tmp_path), tensors)
    assert_matches(Rounding(tiny_model, lambda at: scales(at).float()), scored(Fp8(tmp_path)))


@pytest.mark.parametrize(("name", "ranks"), [("qwen2-window", 3), ("gemma4-small-wrapped", 1)])
def test_each_rank_and_each_sharing_layer_has_the_scales_of_its_keys(pool, name, ranks, tmp_path):
    model = VARIANTS[name].save(tmp_path)
    heads = 2 if ranks > 1 else 1
    tensors = {
        f"{path}.{letter}_scale": scale
        for path, module in model.named_modules()
        if path.endswith(".self_attn") and "vision" not in path
        for letter, scale in zip("kv", some_scales(module.layer_idx, heads), strict=True)
    }
    add_tensors(tmp_path, tensors)
    if ranks == 1:
        output = scored(Fp8(tmp_path))
    else:
        output, *_ = pool.run(ranks, scored, tmp_path, kv_cache_dtype="fp8")
    assert_matches(Rounding(model, lambda layer: some_scales(layer, heads)), output)


def test_it_takes_half_the_bytes_and_is_never_the_default(tiny_folder):
    usual, named, fp8 = (
        Offline(tiny_folder, dtype="bfloat16", kv_cache_dtype=name, kv_cache_tokens=1024).ready
        for name in ("auto", "bfloat16", "fp8_e4m3")
    )
    assert usual.cache_bytes == named.cache_bytes == 2 * fp8.cache_bytes


@pytest.mark.parametrize("drafts", ["model", "eagle", "mtp"])
def test_drafts_change_no_bit(drafts, tmp_path):
    if drafts == "mtp":
        Mtp("qwen3_5", tmp_path)
    else:
        tiny.save(model := tiny.tiny_llama(num_hidden_layers=8), tmp_path)
        if drafts == "eagle":
            drafts = Eagle(model, (2, 4, 5)).save(tmp_path / "head")
        else:
            drafts = str(tiny.save(tiny.tiny_llama(), tmp_path / "draft"))
    requests = [(PROMPT, {"temperature": 1.0}), (PROMPT[:5], {})]
    outputs, engine = generate(Fp8(tmp_path, speculate=drafts), requests, tokens=16)
    assert outputs == generate(Fp8(tmp_path), requests, tokens=16)[0]
    assert_mixed_verdicts(engine.stats)


def test_streams_go_on_unchanged_after_a_kill(tiny_folder, tmp_path):
    with FaultyServer(tiny_folder, tmp_path, "--kv-cache-dtype", "fp8") as server:
        undisturbed, _ = server.follow_all(BODIES[:8])
        server.arm(phase="decode", signal=signal.SIGKILL, crowd=2)
        assert server.follow_all(BODIES[:8])[0] == undisturbed
        assert server.metric("worker_restarts_total") == 1


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("t5", {}, "'t5' models have no FP8 cache"),
        ("deepseek-v3", {}, "Latent attention has no FP8 cache"),
        ("llama", {"attention": "flash-attn"}, "flash-attn reads no FP8 cache"),
        ("llama", {"kv_cache_dtype": "float16"}, "needs --dtype float16"),
    ],
)
def test_what_cannot_have_it_is_refused(name, settings, words, tmp_path):
    VARIANTS[name].save(tmp_path)
    with pytest.raises(StartupError, match=words):
        Fp8(tmp_path, **settings)


@pytest.mark.parametrize("scale", [[0.0], [-1.0], [torch.nan], [1e-38], [1e30], [1.0] * 3, []])
def test_a_bad_scale_is_refused_only_where_it_would_count(tiny_model, scale, tmp_path):
    name = "model.layers.1.self_attn.v_scale"
    add_tensors(tiny.save(tiny_model, tmp_path), {name: torch.tensor(scale)})
    with pytest.raises(StartupError, match=name.removeprefix("model.")):
        Fp8(tmp_path)
    Offline(tmp_path)
