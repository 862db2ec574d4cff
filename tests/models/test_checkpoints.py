"""Which stored tensors a model is made of, natively and through transformers."""

import json
import shutil

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

import tailrace
from tailrace.loading import checkpoint as checkpoint_module
from tailrace.loading.checkpoint import Checkpoint
from tests.models.test_refusals import assert_refused
from tests.support import tiny
from tests.support.offline import Offline, logprob_errors
from tests.support.variants import PROMPTS, VARIANTS, edit_tensors

ATTENTION = "model.layers.0.self_attn"
both_paths = pytest.mark.parametrize("model_type", ["llama", "ernie4_5"])


def save(model_type, folder, **config):
    tiny.save(model := tiny.random_model(model_type, **tiny.LLAMA | config), folder)
    return model


def assert_serves(model, folder):
    [output] = Offline(folder).run([PROMPTS[2]], 2, score=True)
    assert logprob_errors(model, PROMPTS[2], output).max() < 1e-3


def write_shards(folder, *shards):
    """The index names each tensor's first shard."""
    weight_map = {}
    for number, tensors in enumerate(shards):
        save_file(tensors, folder / f"part{number}.safetensors")
        weight_map = dict.fromkeys(tensors, f"part{number}.safetensors") | weight_map
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return weight_map


@both_paths
def test_the_index_decides_between_copies(model_type, tmp_path):
    model, name = save(model_type, tmp_path), "model.norm.weight"
    tensors = load_file(tmp_path / "model.safetensors")
    weight_map = write_shards(
        tmp_path, tensors, {name: torch.ones(48), "score.bias": torch.ones(1)}
    )
    (tmp_path / "model.safetensors").unlink()
    assert_serves(model, tmp_path)
    del weight_map[name]
    tiny.edit_json(tmp_path / "model.safetensors.index.json", weight_map=weight_map)
    assert_refused(tmp_path, f"{name} is in both")


def test_the_usual_file_may_be_one_shard_of_several(tmp_path):
    save("llama", tmp_path)
    save_file({"mtp.fc.weight": torch.ones(1)}, extra := tmp_path / "model_mtp.safetensors")
    shards = {"model.norm.weight": "model.safetensors", "mtp.fc.weight": extra.name}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert shards.keys() < Checkpoint(tmp_path).names
    extra.unlink()
    assert "mtp.fc.weight" not in Checkpoint(tmp_path).names


def test_a_single_file_beside_shards_must_agree_with_them(tmp_path):
    model = save("llama", tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    write_shards(tmp_path, tensors)
    assert_serves(model, tmp_path)
    write_shards(tmp_path, tensors | {"model.norm.weight": torch.ones(48)})
    assert_refused(tmp_path, "differ in model.norm.weight")
    (tmp_path / "part0.safetensors").unlink()  # saving whole leaves the index alone behind
    assert_serves(model, tmp_path)


@both_paths
@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"num_hidden_layers": 1}, "model.layers.1.input_layernorm.weight"),
        ({"attention_bias": False, "use_bias": False}, "model.layers.0."),
    ],
)
def test_a_config_that_leaves_weights_out(model_type, tmp_path, changes, name):
    save(model_type, tmp_path, attention_bias=True, use_bias=True)
    tiny.edit_json(tmp_path / "config.json", **changes)
    assert_refused(tmp_path, f"no use for the tensor {name}")


@pytest.mark.parametrize(
    ("variant", "name", "shape"),
    [
        ("mistral-window", f"{ATTENTION}.q_norm.weight", [8]),
        ("mistral-window", f"{ATTENTION}.q_proj.lora_A.weight", [2, 48]),
        ("mistral-window", "lm_head.bias", [267]),
        ("mistral-window", "norm.weight", [48]),
        ("falcon-7b", "transformer.h.0.ln_attn.bias", [112]),  # not a mask, though named like one
        ("t5", "decoder.embed_tokens.weight", [267, 40]),
    ],
)
def test_an_extra_that_would_change_the_model(tmp_path, variant, name, shape):
    VARIANTS[variant].save(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors | {name: torch.ones(shape)})
    assert_refused(tmp_path, f"no use for the tensor {name}")


@both_paths
def test_harmless_extras(model_type, tmp_path):
    model = save(model_type, tmp_path)
    names = [
        *(f"{ATTENTION}.rotary_emb.{buffer}" for buffer in ("inv_freq", "cos_cached")),
        *(f"{ATTENTION}.{part}" for part in ("masked_bias", "q_proj.input_scale", "k_scale")),
        f"{ATTENTION}.prob_output_scale",
        *("v_head.summary.weight", "score.weight", "mtp.fc.weight", "model.mtp_layers.0.weight"),
        *("model.layers.2.eh_proj.weight", "model.layers.2.mlp.up_proj.weight"),
        *("model.vision_tower.layers.7.weight", "visual.merger.weight", "model.image_newline"),
        *("model.mm_projector.0.weight", "audio_tower.conv.weight"),
    ]
    extras = dict.fromkeys(names, torch.ones(4)) | {f"{ATTENTION}.q_proj.bias": torch.zeros(48)}
    edit_tensors(tmp_path, lambda tensors: tensors | extras)
    tiny.edit_json(tmp_path / "config.json", num_nextn_predict_layers=1)
    assert_serves(model, tmp_path)


def test_quantizing_refuses_a_config_that_leaves_weights_out(tmp_path):
    save("llama", folder := tmp_path / "model")
    tiny.edit_json(folder / "config.json", num_hidden_layers=1)
    (text := tmp_path / "text.txt").write_text("Some words to calibrate on. " * 200)
    with pytest.raises(tailrace.TailraceError, match=r"no use for the tensor model\.layers\.1"):
        tailrace.quantize(folder, tmp_path / "out", dataset=text, sample_length=32, device="cpu")


def test_an_adapter_beside_the_weights(tiny_folder, tmp_path):
    shutil.copytree(tiny_folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "adapter_config.json").write_text("{}")
    assert_refused(tmp_path, "adapter_config.json")


@both_paths
def test_a_loaded_model_outlasts_its_file_being_rewritten(model_type, tmp_path):
    save(model_type, tmp_path)
    engine, weights = Offline(tmp_path), tmp_path / "model.safetensors"
    before = engine.run([PROMPTS[2]], 2)
    with weights.open("r+b") as file:
        file.write(bytes(weights.stat().st_size))
    assert engine.reset().run([PROMPTS[2]], 2) == before


def test_fused_experts_count_toward_the_size_and_masks_do_not(tmp_path):
    tensors = {"experts.up_proj": torch.ones(3, 5, 7), "h.0.attn.bias": torch.ones(1, 1, 9, 9)}
    save_file(tensors | {"h.0.attn.c_attn.bias": torch.ones(2)}, tmp_path / "model.safetensors")
    assert Checkpoint(tmp_path).floats == 3 * 5 * 7 + 2


def test_many_tensors_take_few_openings_and_little_memory(tmp_path, monkeypatch):
    def safe_open(*arguments):
        openings.append(arguments)
        return real(*arguments)

    path, openings, real = tmp_path / "model.safetensors", [], checkpoint_module.safe_open
    save_file({str(n): torch.full((4096,), float(n)) for n in range(2000)}, path)
    monkeypatch.setattr(checkpoint_module, "safe_open", safe_open)
    checkpoint = Checkpoint(tmp_path)
    assert all(checkpoint.raw(str(n)).mean() == n for n in range(2000))
    assert len(openings) < 70
    resident = sum(m.rss for m in psutil.Process().memory_maps() if m.path == str(path))
    assert resident < path.stat().st_size / 4
