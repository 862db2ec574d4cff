"""A sliding window at its real size."""

import random

from tests.support import tiny
from tests.support.offline import Offline


def test_a_prompt_may_be_twice_as_long_as_the_cache(tmp_path):
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    sizes |= {"sliding_window": 4096, "max_position_embeddings": 40000}
    tiny.save(tiny.random_model("mistral", **tiny.LLAMA | sizes), tmp_path)
    prompts = [random.Random(0).choices(range(256), k=32768)]
    small = Offline(tmp_path, kv_cache_tokens=16384, max_num_seqs=1)
    first, again = (small.run(prompts, 8, temperature=1.0) for _ in range(2))
    assert again[0].cached_tokens == 32768 - small.ready.block_size
    assert first == again == Offline(tmp_path, max_num_seqs=1).run(prompts, 8, temperature=1.0)
