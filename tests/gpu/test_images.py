"""Images inside CUDA graphs."""

import pytest

from tests.support.offline import Offline
from tests.vision.support import FAMILIES, picture, save_checkpoint
from tests.vision.test_models import IMAGES, TEXT, errors

pytestmark = pytest.mark.gpu

GPU = {"device": "cuda", "kv_cache_tokens": 8192, "max_num_seqs": 16, "max_num_batched_tokens": 256}


@pytest.mark.parametrize("name", FAMILIES)
def test_images_match_transformers_and_repeat(name, tmp_path):
    saved = save_checkpoint(name, tmp_path)
    settings = GPU | {"dtype": "bfloat16" if name == "gemma3" else "float16"}
    requests = [saved.request(TEXT, images) for images in (IMAGES, [picture(3), picture(4)])]
    requests.append(saved.request("Only text. " * 5, []))
    engine = Offline(tmp_path, **settings)
    outputs = engine.run_each(requests, 20, score=True)
    assert errors(saved, TEXT, IMAGES, requests[0][0], outputs[0]).mean() < 0.1
    assert [engine.reset().run_each([each], 20, score=True)[0] for each in requests] == outputs

    eager = Offline(tmp_path, enforce_eager=True, **settings).reset(budget=75)
    assert eager.run_each(requests * 2, 20, score=True) == outputs * 2
    drafting = Offline(tmp_path, speculate="ngram", **settings)
    assert drafting.run_each(requests, 20, score=True) == outputs
    text_only = Offline(tmp_path, language_model_only=True, **settings)
    assert text_only.run_each(requests[-1:], 20, score=True) == outputs[-1:]
