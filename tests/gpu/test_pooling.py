"""Embeddings and scores on the tuned path, from CUDA graphs."""

import numpy as np
import pytest
import transformers
from numpy.testing import assert_array_equal

from tests.retrieval.checkpoints import FAMILIES, TEXTS, save_cross_encoder, save_model
from tests.retrieval.engine import pooled_ids
from tests.support.offline import Offline

pytestmark = pytest.mark.gpu

BERT_BASE = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}


@pytest.mark.parametrize("save", [save_model, save_cross_encoder])
@pytest.mark.parametrize(("family", "sizes"), [*((f, {}) for f in FAMILIES), ("bert", BERT_BASE)])
def test_the_tuned_path_agrees_with_the_cpu_and_repeats(family, sizes, save, tmp_path):
    save(tmp_path, family, **sizes)
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXTS)["input_ids"]
    exact = pooled_ids(ids, Offline(tmp_path, runner="pooling"))
    engine = Offline(
        tmp_path, runner="pooling", device="cuda", dtype="float16", kv_cache_tokens=2**15
    )
    alone = np.concatenate([pooled_ids([each], engine) for each in ids])
    assert np.abs(alone - exact).max() < 0.03 * max(np.abs(exact).max(), 1)
    assert_array_equal(pooled_ids(ids * 20, engine.reset()), np.tile(alone, (20, 1)))
