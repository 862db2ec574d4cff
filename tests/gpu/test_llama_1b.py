"""The tuned path on a model of real size."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from tests.support.offline import Offline, reference_logprobs

pytestmark = pytest.mark.gpu

SCRIPT = Path(__file__).parents[2] / "scripts" / "random_checkpoint.py"
SAMPLING = {"temperature": 0.8, "top_p": 0.95, "noise_key": 7, "logprobs": 5}
_random = torch.Generator().manual_seed(0)


def random_prompt(length):
    return torch.randint(128000, (length,), generator=_random).tolist()


PROMPT = random_prompt(1500)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("1b")
    subprocess.run([sys.executable, SCRIPT, "1b", folder], check=True)
    return folder


@pytest.fixture(scope="module")
def engine(folder):
    import triton

    engine = Offline(folder, device="cuda", kv_cache_tokens=2**17)
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = lambda **call: pytest.fail(f"compiled {call['repr']}")
        yield engine


def test_it_is_as_close_to_float32_as_transformers_in_bf16(engine, folder):
    (output,) = engine.reset().run([PROMPT], 48, score=True)
    exact, rounded = (
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).cuda()
        for dtype in (torch.float32, torch.bfloat16)
    )
    entries, tokens = output.prompt_logprobs + output.logprobs, (PROMPT + output.tokens)[1:]
    ids = torch.tensor([[token, *e.top_ids] for token, e in zip(tokens, entries, strict=True)])
    wanted, theirs = (
        reference_logprobs(model, PROMPT, output.tokens).gather(1, ids)
        for model in (exact, rounded)
    )
    # Errors at the same tokens: the largest over a whole vocabulary would be a far looser bound.
    ours = (torch.tensor([[e.chosen, *e.top_values] for e in entries]) - wanted).abs()
    theirs = (theirs - wanted).abs()
    assert ours.mean() < 1.1 * theirs.mean()
    assert ours.quantile(0.99) < 1.15 * theirs.quantile(0.99)
    assert ours.max() < 1.5 * theirs.max()


@pytest.mark.parametrize("extras", [{}, {"repetition_penalty": 1.2, "top_k": 40, "typical_p": 0.9}])
def test_a_request_has_the_same_bits_under_any_load(engine, extras):
    def run(prompts, **options):
        return engine.run(prompts, 64, **SAMPLING | extras | options)

    engine.reset()
    (alone,) = run([PROMPT])
    (cached,) = run([PROMPT])
    assert (alone.cached_tokens, cached.cached_tokens) == (0, 1472)
    assert cached == alone

    others = [random_prompt(5 + 3 * index) for index in range(235)]
    sharers = [PROMPT[:1100] + random_prompt(9) for _ in range(20)]
    engine.reset()
    assert run([*others[:100], *sharers, PROMPT, *others[100:]])[120] == alone

    for budget in (7, 333):
        engine.reset(budget=budget)
        assert run([PROMPT]) == [alone]

    engine.reset(blocks=28)
    assert run([random_prompt(250), PROMPT])[1] == alone
    assert engine.scheduler.preemptions > 0

    engine.reset()
    (scored,) = engine.run([PROMPT + alone.tokens], 1, score=True, logprobs=5)
    assert scored.prompt_logprobs[-64:] == alone.logprobs
