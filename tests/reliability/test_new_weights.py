"""After new weights, or a sleep, a rank gives the bits of a fresh start. On a GPU, if any."""

import shutil
import weakref
from functools import partial

import pytest
import torch

from tailrace.errors import StartupError
from tailrace.worker import startup
from tests.lora.support import save_adapter
from tests.support import tiny
from tests.support.hybrids import HYBRIDS, save_hybrid
from tests.support.offline import Offline
from tests.support.variants import PROMPTS, VARIANTS, edit_tensors
from tests.vision.support import picture, save_checkpoint

ON_GPU = torch.cuda.is_available()
SETTINGS = {"device": "cuda" if ON_GPU else "cpu", "enable_admin": True}
SETTINGS |= {"kv_cache_tokens": 1024, "max_num_batched_tokens": 64, "max_num_seqs": 2}


@pytest.fixture
def in_place(monkeypatch):
    """A CPU then does as a GPU does."""
    monkeypatch.setattr(startup, "_keeps_addresses", lambda _: True)


def load(folder, **settings):
    return Offline(folder, **SETTINGS | settings)


def output(engine, **sampling):
    return engine.reset().run([PROMPTS[2]], 3, **sampling)


@torch.inference_mode()
def call(method, *arguments):
    method(*arguments)


def old_and_new(name, folder):
    """Two checkpoints that differ in every parameter, and the second one's parameters."""
    save = partial(save_hybrid, name) if name in HYBRIDS else VARIANTS[name].save
    model = save(folder / "old")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1 + 0.3 * torch.randn_like(parameter))
    tiny.save(model, folder / "new")
    return folder / "old", folder / "new", dict(model.named_parameters())


@pytest.mark.parametrize(
    ("name", "quantize"),
    [
        *((name, None) for name in ("llama-tied-pickled", "gpt2", "t5", "mixtral", "granitemoe")),
        *(
            (name, None)
            for name in ("gpt-oss", "deepseek-v3", "gemma4-experts", "qwen3_5_moe_text")
        ),
        ("llama", "nf4"),
        ("qwen3-moe", "int8"),
    ],
)
def test_in_place(in_place, tmp_path, name, quantize):
    old, new, parameters = old_and_new(name, tmp_path)
    engine = load(old, quantize=quantize)
    runner, before, wanted = engine.runner, output(engine), output(load(new, quantize=quantize))
    assert before != wanted
    call(engine.model.replace_weights, None, parameters)
    assert output(engine) == wanted
    call(engine.model.replace_weights, old)
    assert output(engine) == before
    call(engine.model.replace_weights, new)
    assert output(engine) == wanted
    assert engine.runner is runner


def test_adapters_stay_on_weights_replaced_in_place(in_place, tmp_path):
    old, new, _ = old_and_new("mistral-window", tmp_path)
    save_adapter(VARIANTS["mistral-window"].save(tmp_path / "base"), adapter := tmp_path / "a")
    engine = load(old, adapters=[adapter])
    output(engine, adapter=0)
    call(engine.model.replace_weights, new)
    assert output(engine, adapter=0) == output(load(new, adapters=[adapter]), adapter=0)


def test_an_image_is_encoded_again_by_the_new_tower(in_place, tmp_path):
    saved = save_checkpoint("qwen3_vl", tmp_path / "old")
    request, new = saved.request("a{}b", [picture(0)]), tmp_path / "new"
    shutil.copytree(saved.folder, new)
    edit_tensors(new, lambda ts: {n: t * (1.5 if "visual" in n else 1) for n, t in ts.items()})
    before = (engine := load(saved.folder)).run_each([request], 3)
    call(engine.model.replace_weights, new)
    assert before != engine.reset().run_each([request], 3) == load(new).run_each([request], 3)


def test_the_text_model_of_one_whose_tower_is_not_loaded(tmp_path):
    model = save_hybrid("qwen3_5", tmp_path / "old")
    tiny.save(model, new := tmp_path / "new")
    engine = load(tmp_path / "old")
    call(engine.model.replace_weights, new)
    assert output(engine) == output(load(new))


def test_wider_floats_than_the_files_had(tmp_path):
    old, new, parameters = old_and_new("llama-tied-head-only", tmp_path)
    edit_tensors(old, lambda tensors: {name: t.bfloat16() for name, t in tensors.items()})
    engine = load(old)
    call(engine.model.replace_weights, None, parameters)
    assert output(engine) == output(load(new))


@pytest.mark.parametrize("keeps_addresses", {ON_GPU, True})
def test_weights_that_do_not_fit_change_nothing(monkeypatch, tmp_path, keeps_addresses):
    monkeypatch.setattr(startup, "_keeps_addresses", lambda _: keeps_addresses)
    old, new, parameters = old_and_new("mistral-window", tmp_path)
    engine, last = load(old), "model.layers.1.mlp.down_proj.weight"
    before = output(engine)
    window, short = (shutil.copytree(new, tmp_path / name) for name in ("window", "short"))
    tiny.edit_json(window / "config.json", sliding_window=22)
    edit_tensors(short, lambda tensors: {name: t for name, t in tensors.items() if name != last})
    for arguments, cause in [
        ((window,), "differs from the served model's in its window"),
        ((short,), "lacks the tensor layers.1.mlp.down_proj"),
        ((None, parameters | {last: parameters[last][1:]}), f"{last} has shape"),
        ((None, parameters | {"model.extra.weight": torch.ones(1)}), "model.extra.weight"),
    ]:
        with pytest.raises(StartupError, match=cause):
            call(engine.model.replace_weights, *arguments)
        assert output(engine) == before


def test_a_constant_that_graphs_hold_needs_new_workers(in_place, tmp_path):
    old, _, parameters = old_and_new("gemma4", tmp_path)
    before = output(engine := load(old))
    sent = parameters | {"model.layers.0.layer_scalar": torch.tensor([0.77])}
    with pytest.raises(NotImplementedError):
        call(engine.model.replace_weights, None, sent)
    assert output(engine) == before


@pytest.mark.parametrize("level", [1, 2])
def test_sleep(tmp_path, level):
    old, new, _ = old_and_new("qwen3_5_moe_text", tmp_path)
    before, model = output(engine := load(old)), engine.model
    for tags in [("weights", "kv_cache")], [("kv_cache",), ("weights",)]:
        call(model.sleep, level)
        call(model.sleep, 1)
        for each in tags:
            call(model.wake, each)
        assert output(engine) == before
    call(model.sleep, level)
    call(model.replace_weights, new)
    call(model.wake)
    assert output(engine) == output(load(new))


def test_a_cpu_frees_the_weights_that_it_drops(tiny_folder):
    model = Offline(tiny_folder).model
    for drop in (model.replace_weights, lambda: model.sleep(2)):
        weights = weakref.ref(model.runner.models[0])
        call(drop)
        assert weights() is None
