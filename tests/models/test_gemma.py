"""Gemma and the dense families like it, beyond their logprobs."""

import pytest

from tailrace.kv_cache.groups import group_layers
from tailrace.kv_cache.manager import BlockTable, CacheManager
from tailrace.loading.model_config import ModelConfig
from tailrace.models.families import read_spec
from tests.models.test_refusals import assert_refused
from tests.support.offline import Offline, logprob_errors
from tests.support.variants import PROMPTS, VARIANTS, edit_text_config

# Like the published file, it leaves most keys to the defaults.
GEMMA_3_12B = {
    "model_type": "gemma3",
    "text_config": {
        "hidden_size": 3840,
        "intermediate_size": 15360,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_hidden_layers": 48,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "sliding_window": 1024,
    },
}


def sequences_that_fit(windows, length=32768, chunk=8192, block_size=64):
    """Each is prefilled and then decodes, in 50 GiB with a GPU's blocks and chunks."""
    blocks = 50 * 2**30 // (48 * 2 * 8 * 256 * 2 * block_size)
    cache, tokens = (
        CacheManager(blocks, block_size, False, group_layers(windows).groups),
        [0] * length,
    )
    count = 0
    while cache.admit(table := BlockTable(), tokens, 0, chunk) is not None:
        for start in [*range(0, length, chunk), length - 1]:
            assert cache.allocate(table, start, min(start + chunk, length)) is not None
        count += 1
    return count


def test_windows_make_room_for_four_times_the_long_sequences():
    spec = read_spec(ModelConfig(GEMMA_3_12B))
    assert (spec.vocab_size, spec.layers[0].mixer.head_dim, spec.tied_head) == (262208, 256, True)
    windows = [layer.mixer.window for layer in spec.layers]
    assert windows == ([1024] * 5 + [0]) * 8
    assert sequences_that_fit(windows) >= 4 * sequences_that_fit([0] * 48) > 0


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("gemma3-wrapped-as-published", {"hidden_activation": "relu2"}, "hidden_activation"),
        ("gemma4-small-wrapped", {"use_bidirectional_attention": "all"}, "bidirectional"),
        ("gemma4-small-wrapped", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 3}}}, "sliding_window"),
        ("olmo3", {"layer_types": ["chunked_attention"] * 2}, "layer_types"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
    ],
)
def test_options_that_are_refused(name, changes, words, tmp_path):
    edit_text_config(**changes)(tmp_path, VARIANTS[name].save(tmp_path))
    assert_refused(tmp_path, words)


def test_gemma_3_runs_in_bfloat16_but_not_in_float16(tmp_path, tiny_folder):
    model = VARIANTS["gemma3-wrapped-as-published"].save(tmp_path)
    assert_refused(tmp_path, "Gemma3 overflows in float16", dtype="float16")
    assert_refused(tiny_folder, "overflows in float16", dtype="float16", speculate=str(tmp_path))
    [output] = Offline(tmp_path, dtype="bfloat16").run([PROMPTS[2]], 2, score=True)
    assert logprob_errors(model, PROMPTS[2], output).mean() < 0.05


def test_dynamic_rope_is_still_served(tmp_path, caplog):
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 2e6}
    model = VARIANTS["smollm3"].save(tmp_path)
    edit_text_config(rope_parameters=dynamic)(tmp_path, model)
    [output] = Offline(tmp_path).run([PROMPTS[2]], 2)
    assert "runs through transformers" in caplog.text
    assert logprob_errors(model, PROMPTS[2], output).max() < 1e-3


def test_a_shared_cache_keeps_its_bits_after_a_hit_and_with_drafts(tmp_path):
    VARIANTS["gemma4-small-wrapped"].save(tmp_path)
    prompt, plain = PROMPTS[2] * 3, Offline(tmp_path)
    wanted, again = (plain.run([prompt], 16, temperature=1.0) for _ in range(2))
    assert again == wanted
    assert again[0].cached_tokens == 96
    for drafter in "ngram", str(tmp_path):
        assert Offline(tmp_path, speculate=drafter).run([prompt], 16, temperature=1.0) == wanted
