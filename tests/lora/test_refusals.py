"""What cannot be served as PEFT would run it is refused at start-up, by name."""

import copy
import shutil
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load_file, save_file

from tailrace.config import EngineSettings
from tailrace.errors import StartupError
from tailrace.loading.served import fetch_served
from tests.lora.support import STYLES, save_adapter
from tests.support import tiny
from tests.support.offline import Offline
from tests.support.variants import VARIANTS, edit_tensors


def fetch(model, *modules):
    return fetch_served(str(model), EngineSettings(lora_modules=list(modules)))


@pytest.fixture
def folder(adapters, tmp_path):
    return shutil.copytree(next(iter(adapters)), tmp_path / "copy")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_dora", True),
        ("peft_type", "IA3"),
        ("task_type", "SEQ_CLS"),
        ("modules_to_save", ["lm_head"]),
        ("init_lora_weights", "pissa"),
        ("alora_invocation_tokens", [1]),
        ("arrow_config", {"top_k": 1}),
        ("rank_pattern", {"(": 2}),
        ("lora_alpha", "8"),
    ],
)
def test_settings_are_refused_before_the_model_loads(tiny_folder, folder, key, value):
    tiny.edit_json(folder / "adapter_config.json", **{key: value})
    with pytest.raises(StartupError, match=f"adapter sql .* sets {key} to"):
        fetch(tiny_folder, f"sql={folder}")


@pytest.mark.parametrize(
    ("style", "config"),
    [
        (0, {"hidden_size": 24}),
        (0, {"num_hidden_layers": 1}),
        (0, {"num_hidden_layers": 3}),
        (2, {"intermediate_size": 88, "vocab_size": 300}),
    ],
)
def test_an_adapter_for_another_base(tiny_folder, tmp_path, style, config):
    save_adapter(tiny.tiny_llama(**config), tmp_path, **STYLES[style])
    with pytest.raises(StartupError, match=r"adapter a0 .*(another base|lacks that module)"):
        Offline(tiny_folder, adapters=[tmp_path])


def test_a_base_of_the_same_shape_is_told_by_its_weights(tiny_model, tiny_folder, folder, tmp_path):
    named = tiny.save(copy.deepcopy(tiny_model).bfloat16(), tmp_path / "named")
    tiny.edit_json(folder / "adapter_config.json", base_model_name_or_path=str(named))
    Offline(tiny_folder, adapters=[folder], quantize="int8")
    edit_tensors(named, lambda tensors: {name: each * 1.05 for name, each in tensors.items()})
    with pytest.raises(StartupError, match=f"another base model, {named}"):
        Offline(tiny_folder, adapters=[folder])


@pytest.mark.parametrize(
    ("name", "config", "cause"),
    [
        ("qwen3-moe", {"target_modules": "all-linear"}, "target_parameters"),
        ("gpt2", {"target_modules": ["c_fc"], "bias": "all"}, r"\.bias"),
        ("t5", {"target_modules": ["shared", "q"]}, "shared"),
    ],
)
def test_modules_that_take_no_adapter(tmp_path, name, config, cause):
    save_adapter(VARIANTS[name].save(tmp_path), tmp_path / "adapter", **config)
    with pytest.raises(StartupError, match=cause):
        Offline(tmp_path, adapters=[tmp_path / "adapter"])


def test_a_model_that_runs_through_transformers(folder, tmp_path):
    tiny.save(tiny.random_model("starcoder2", **tiny.LLAMA), tmp_path)
    with pytest.raises(StartupError, match="through transformers, without adapters"):
        Offline(tmp_path, adapters=[folder])


def test_broken_files(tiny_folder, folder):
    def assert_refused(cause):
        with pytest.raises(StartupError, match=f"adapter a0 .*{cause}"):
            Offline(tiny_folder, adapters=[folder])

    file = folder / "adapter_model.safetensors"
    save_file({name: tensor * torch.nan for name, tensor in load_file(file).items()}, file)
    assert_refused("finite")
    tiny.edit_json(folder / "adapter_config.json", r=5)
    assert_refused("rank 5")
    file.write_bytes(file.read_bytes()[:-9])
    assert_refused("Cannot read")
    file.unlink()
    with pytest.raises(StartupError, match=r"holds no adapter_model\.safetensors"):
        fetch(tiny_folder, f"sql={folder}")


def test_names_and_paths(tiny_folder, folder, caplog):
    tiny.edit_json(folder / "adapter_config.json", base_model_name_or_path="some/other")
    given = f'{{"name": "a", "path": "{folder}", "base_model_name": "x"}}', f"b={folder}", folder
    assert list(fetch(tiny_folder, *map(str, given)).adapters) == ["a", "b", str(folder)]
    assert "some/other" in caplog.text
    for modules, cause in [
        ([f"a={folder}"] * 2, "name a twice"),
        (["a="], "NAME=PATH"),
        (['{"name": "a"}'], "path"),
        ([f"{tiny_folder}={folder}"], "has that name too"),
        ([f"a={tiny_folder}"], "adapter_config.json"),
    ]:
        with pytest.raises(StartupError, match=cause):
            fetch(tiny_folder, *modules)
    tiny.edit_json(folder / "adapter_config.json", base_model_name_or_path=None)
    with pytest.raises(StartupError, match="names no base model"):
        fetch(folder)


@pytest.mark.parametrize(
    ("named", "served", "same"),
    [
        ("meta-llama/Llama-3.1-8B", "meta-llama/Llama-3.1-8B-Instruct", False),
        ("/hub/models--Qwen--Qwen2-7B/snapshots/1a", "Qwen/Qwen2.5-7B", False),
        ("unsloth/meta-llama-3.1-8b-unsloth-bnb-4bit", "meta-llama/Llama-3.1-8B", True),
        ("meta-llama/Llama-2-7b-chat-hf", "TheBloke/Llama-2-7B-Chat-GPTQ", True),
        ("Qwen/Qwen3-8B", "RedHatAI/Qwen3-8B-quantized.w4a16", True),
        ("/gone/checkpoint-9", "Qwen/Qwen3-8B", True),
    ],
)
def test_a_base_that_is_not_at_hand_is_told_by_its_name(folder, tmp_path, named, served, same):
    base = tmp_path / f"models--{served.replace('/', '--')}" / "snapshots" / "1a"
    base.mkdir(parents=True)
    (base / "config.json").write_text("{}")
    tiny.edit_json(folder / "adapter_config.json", base_model_name_or_path=named)
    with nullcontext() if same else pytest.raises(StartupError, match=f"another base.*{served}"):
        assert list(fetch(base, f"a={folder}").adapters) == ["a"]
