"""Where a folder can be read in two ways, it is read as transformers reads it."""

import pytest
import transformers

from tests.support import tiny
from tests.support.offline import Offline, logprob_errors
from tests.support.variants import PROMPTS, VARIANTS, YARN


def assert_read_alike(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    [output] = Offline(folder).run([PROMPTS[2]], 2, score=True)
    assert logprob_errors(model, PROMPTS[2], output).max() < 1e-3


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
