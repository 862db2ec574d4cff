"""Trained heads on the tuned path: the same bits, the reference's drafts, and no compiler."""

import pytest

from tests.gpu.test_speculation import BATCH, GPU
from tests.speculation.heads import Eagle, Mtp, logit_errors, watch_drafts
from tests.speculation.support import assert_mixed_verdicts, generate
from tests.support import tiny
from tests.support.offline import Offline

pytestmark = pytest.mark.gpu


def save(name, folder):
    """Returns the reference, and the value of `speculate`."""
    if name != "eagle":
        return Mtp(name, folder), "mtp"
    model = tiny.tiny_llama(num_hidden_layers=8)
    head = Eagle(model, (2, 4, 5))
    return head, head.save(tiny.save(model, folder) / "head")


@pytest.mark.parametrize("name", ["eagle", "deepseek-v3", "qwen3_5"])
def test_a_head_changes_no_bit_and_meets_no_compiler(name, tmp_path):
    import triton

    reference, speculate = save(name, tmp_path)
    drafting = Offline(tmp_path, speculate=speculate, dtype="float16", **GPU)
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = lambda **call: pytest.fail(f"compiled {call['repr']}")
        together, roomy = generate(drafting, BATCH, BATCH)
        rounds = watch_drafts(drafting)
        alone, _ = generate(drafting, *([request] for request in BATCH))
    wanted, _ = generate(Offline(tmp_path, dtype="float16", **GPU), BATCH)
    assert together == wanted * 2
    assert alone == wanted
    assert roomy.stats.prefix_hits > 0
    assert_mixed_verdicts(roomy.stats)
    # In 16 bits a few tokens go to other experts. A wrong wiring is off by several units.
    assert logit_errors(reference, rounds[::4]).median() < 0.15
