"""A config may claim millions of positions, as Llama 4's and MiniMax's do."""

import psutil
import pytest

from tests.support import tiny
from tests.support.offline import Offline, logprob_errors

PROMPT = list(b"tailrace")


@pytest.mark.parametrize("model_type", ["llama", "ernie4_5"], ids=["native", "transformers"])
def test_ten_million_positions(tmp_path, model_type):
    config = tiny.LLAMA | {"max_position_embeddings": 10 * 2**20, "head_dim": 8}
    model = tiny.random_model(model_type, **config)
    tiny.save(model, tmp_path)
    before = psutil.Process().memory_info().rss
    offline = Offline(tmp_path)
    assert psutil.Process().memory_info().rss - before < 2**29
    assert offline.ready.max_model_len == 2**20
    for output in offline.run([PROMPT] * 256, 3, repetition_penalty=1.0001):
        assert logprob_errors(model, PROMPT, output).max() < 1e-3


def test_the_flag_passes_the_default(tmp_path):
    tiny.save(tiny.tiny_llama(max_position_embeddings=10 * 2**20), tmp_path)
    assert Offline(tmp_path, max_model_len=2**21, max_num_seqs=2).ready.max_model_len == 2**21
