"""Drafts on the tuned path: the same bits, from CUDA graphs, and with no compiler."""

import random

import pytest

from tests.speculation.support import assert_mixed_verdicts, generate, save_pair
from tests.support import tiny
from tests.support.offline import Offline

pytestmark = pytest.mark.gpu

GPU = {"device": "cuda", "kv_cache_tokens": 8192, "max_num_seqs": 4, "max_num_batched_tokens": 256}
FEW = {"logit_bias": dict.fromkeys(b"abc", 12.0)}
SAMPLINGS = [
    {},
    FEW | {"temperature": 0.9, "top_p": 0.9, "noise_key": 5},
    FEW | {"temperature": 1, "repetition_penalty": 1.1, "frequency_penalty": 0.1},
]
# The longest crosses from attention's first segment into its second while it decodes.
PROMPTS = [random.Random(length).choices(b"abc", k=length) for length in (60, 490, 120)]
BATCH = list(zip(PROMPTS, SAMPLINGS, strict=True))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    large, draft = save_pair(folder)
    # Of another shape, so that it has kernels of its own.
    stranger = tiny.random_model("gpt2", n_embd=64, n_head=2, n_layer=1)
    return {"large": large, "draft": draft, "stranger": tiny.save(stranger, folder / "stranger")}


@pytest.mark.parametrize("speculate", ["ngram", "draft", "stranger"])
def test_drafts_change_no_bit_and_meet_no_compiler(folders, speculate):
    import triton

    drafting = Offline(folders["large"], speculate=str(folders.get(speculate, speculate)), **GPU)
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = lambda **call: pytest.fail(f"compiled {call['repr']}")
        together, roomy = generate(drafting, BATCH, BATCH)
        alone, _ = generate(drafting, *([request] for request in BATCH))
        squeezed, crowded = generate(drafting, BATCH, num_blocks=11)
    wanted, _ = generate(Offline(folders["large"], **GPU), BATCH)
    assert together == wanted * 2
    assert alone == squeezed == wanted
    assert roomy.stats.prefix_hits > 0
    assert crowded.scheduler.preemptions > 0
    assert_mixed_verdicts(roomy.stats)


def test_a_model_that_drafts_for_itself_is_always_right(folders):
    twin = Offline(folders["draft"], speculate=str(folders["draft"]), **GPU)
    stats = generate(twin, BATCH, BATCH)[1].stats
    assert stats.accepted_tokens == stats.draft_tokens > 100
