"""Where a folder can be read in two ways, it is read as its makers meant."""

import math

import pytest
import transformers

from tests.models.test_checkpoints import assert_serves, both_paths
from tests.support import tiny
from tests.support.offline import Offline
from tests.support.variants import VARIANTS, YARN, rope


def assert_read_alike(folder):
    assert_serves(transformers.AutoModelForCausalLM.from_pretrained(folder), folder)


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("neox-sequential", {"rope_theta": 10000, "partial_rotary_factor": 0.25}),
        ("llama", {"rope_parameters": None, "rotary_emb_base": 500, "rotary_pct": 0.5}),
        ("llama-yarn", {"original_max_position_embeddings": 32}),
        ("starcoder", {"scale_attn_by_inverse_layer_idx": True}),
        ("gpt2", {"num_attention_heads": 10}),
        ("bloom", {"num_attention_heads": 3}),
    ],
)
def test_keys_that_disagree_or_belong_to_another_family(tmp_path, variant, changes):
    VARIANTS[variant].save(tmp_path)
    tiny.edit_json(tmp_path / "config.json", **changes)
    assert_read_alike(tmp_path)


@both_paths
@pytest.mark.parametrize(
    ("extras", "attention_factor"),
    [
        ({}, None),
        ({"attn_factor": 0.8}, 0.8 * (1 + 0.1 * math.log(4))),
        ({"apply_yarn_scaling": False}, 1.0),
        ({"apply_yarn_scaling": False, "attn_factor": 1.5}, 1.5),
    ],
)
def test_yarn_added_by_hand_with_vllms_keys(model_type, tmp_path, extras, attention_factor):
    scaling = {"factor": 4.0, "original_max_position_embeddings": 256}
    meant = rope("yarn", **scaling, attention_factor=attention_factor)
    tiny.save(model := tiny.random_model(model_type, **tiny.LLAMA | meant), tmp_path)
    added = scaling | extras | {"type": "yarn"}
    tiny.edit_json(tmp_path / "config.json", **rope("default"), rope_scaling=added)
    assert_serves(model, tmp_path)


def test_yarn_without_extrapolation_is_linear(tmp_path):
    tiny.save(model := tiny.tiny_llama(**rope("linear", factor=4.0)), tmp_path)
    changes = rope("yarn", factor=4.0, extrapolation_factor=0, attention_factor=1)
    tiny.edit_json(tmp_path / "config.json", **changes)
    assert_serves(model, tmp_path)


def test_neox_with_the_head_under_its_new_name(tmp_path):
    VARIANTS["neox"].save(tmp_path).save_pretrained(tmp_path, save_original_format=False)
    assert_read_alike(tmp_path)


@pytest.mark.parametrize(
    ("variant", "changes", "length"),
    [
        ("llama-linear-rope", {"max_sequence_length": 768}, 768),
        ("llama-linear-rope", {}, 256),
        ("neox", YARN, 1024),
        ("falcon-7b", YARN, 1024),
    ],
)
def test_the_length_that_rope_scaling_reaches(tmp_path, variant, changes, length):
    VARIANTS[variant].save(tmp_path)
    tiny.edit_json(tmp_path / "config.json", max_position_embeddings=256, **changes)
    assert Offline(tmp_path).ready.max_model_len == length
