"""Every family and variant against transformers in float32, on one, two and three ranks."""

import functools

import pytest

from tests.support.offline import Offline, logprob_errors
from tests.support.variants import PROMPTS, VARIANTS


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.lru_cache(1)
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        return VARIANTS[name].save(folder), folder

    return save


def together_and_apart(engine, tokens=12, budget=50):
    """The second run has other neighbours and other chunks, and too small a cache for them."""
    scores = engine.ready.decoder_start is None
    together = engine.run(PROMPTS, tokens, score=scores)
    engine.reset(budget=budget if scores else None, blocks=43)
    return together, engine.run(PROMPTS[::-1], tokens, score=scores)[::-1]


def in_few_steps(engine):
    """A step on several ranks costs far more than its arithmetic."""
    return together_and_apart(engine, tokens=3, budget=330)


def cases():
    """The most ranks split a model least evenly. Those between run once for each model type."""
    model_types = set()
    for name, variant in VARIANTS.items():
        counts = {1, max(variant.ranks)}
        if variant.model_type not in model_types:
            counts.update(variant.ranks)
        model_types.add(variant.model_type)
        yield from ((name, ranks) for ranks in sorted(counts))


@pytest.mark.parametrize(("name", "ranks"), list(cases()))
def test_logprobs_match_transformers_and_repeat(pool, saved, name, ranks):
    model, folder = saved(name)
    if ranks == 1:
        outputs, again = together_and_apart(Offline(folder))
    else:
        (outputs, again), *others = pool.run(ranks, in_few_steps, folder)
        assert others == [(outputs, again)] * (ranks - 1)
    assert again == outputs
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        assert len(output.logprobs) == (12 if ranks == 1 else 3)
        if not model.config.is_encoder_decoder:
            assert len(output.prompt_logprobs) == len(prompt) - 1
        assert logprob_errors(model, prompt, output).max() < 1e-3


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_types_repeat_on_the_cpu(tiny_model, tiny_folder, dtype):
    outputs, again = together_and_apart(Offline(tiny_folder, dtype=dtype))
    assert again == outputs
    assert logprob_errors(tiny_model, PROMPTS[0], outputs[0]).mean() < 0.05


def test_t5_survives_preemption(tmp_path):
    VARIANTS["t5"].save(tmp_path)
    engine, prompts = Offline(tmp_path), [PROMPTS[0][:length] for length in (30, 20, 10)]
    roomy = engine.run(prompts, 40, temperature=1.0)
    assert engine.reset(blocks=8).run(prompts, 40, temperature=1.0) == roomy
    assert engine.scheduler.preemptions > 0


@pytest.mark.parametrize("name", ["mistral-window", "qwen2-window"])
def test_windows_free_their_blocks_and_still_reuse_prefixes(name, tmp_path):
    """Mistral's layers all slide. Of Qwen's two, the full one has most of the cache to itself."""
    VARIANTS[name].save(tmp_path)
    prompt, cache_tokens = PROMPTS[0], 128 if "mistral" in name else 400
    wanted = Offline(tmp_path).run([prompt], 12, temperature=1.0)
    small = Offline(tmp_path, kv_cache_tokens=cache_tokens, max_num_batched_tokens=32)
    assert small.ready.max_model_len > len(prompt) + 12 > cache_tokens
    first, second = (small.run([prompt], 12, temperature=1.0) for _ in range(2))
    assert first == second == wanted
    assert (first[0].cached_tokens, second[0].cached_tokens) == (0, 592)
