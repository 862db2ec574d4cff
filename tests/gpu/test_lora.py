"""Adapters inside CUDA graphs."""

import pytest

from tests.lora.support import PROMPT, STYLES, crowd, save_adapter
from tests.support.offline import Offline, logprob_errors

pytestmark = pytest.mark.gpu

GPU = {"device": "cuda", "kv_cache_tokens": 8192, "max_num_seqs": 16, "max_num_batched_tokens": 256}


@pytest.mark.parametrize(
    "settings",
    [{"dtype": "float16"}, {"dtype": "bfloat16"}, {"quantize": "nf4"}, {"speculate": "ngram"}],
    ids=str,
)
def test_adapters_match_peft_and_repeat(tiny_model, tiny_folder, tmp_path, settings):
    folders = [tmp_path / str(number) for number in range(len(STYLES))]
    models = [save_adapter(tiny_model, folders[n], n, **style) for n, style in enumerate(STYLES)]
    requests, settings = crowd(len(folders), temperature=1.0), GPU | settings
    engine = Offline(tiny_folder, adapters=folders, **settings)
    outputs = engine.run_each(requests, 20, score=True)
    if "quantize" not in settings:
        for model, output in zip(models, outputs, strict=False):
            errors = logprob_errors(model, PROMPT, output)[:-20]  # the rest is for greedy draws
            assert errors.mean() < 0.1
    assert [engine.reset().run_each([each], 20, score=True)[0] for each in requests] == outputs

    cramped = Offline(tiny_folder, adapters=folders, max_loras=2, enforce_eager=True, **settings)
    assert cramped.reset(budget=13).run_each(requests * 2, 20, score=True) == outputs * 2
    assert Offline(tiny_folder, **settings).run_each(requests[-1:], 20, score=True) == outputs[-1:]
