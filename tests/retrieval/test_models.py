"""Vectors and scores against sentence-transformers, on tiny random models."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize

from tailrace.errors import EngineError, RequestError, StartupError
from tailrace.ops.cpu import CpuOps
from tailrace.ops.reference import ReferenceOps
from tailrace.worker import startup
from tailrace.worker.memory import _worst_plan
from tests.models.test_gemma_kernels import InterpretedOps
from tests.models.test_kernels import CHIP, DEVICE, ON_GPU
from tests.retrieval.checkpoints import FAMILIES, TEXTS, WIDTH, save_cross_encoder, save_model
from tests.retrieval.engine import pooled_ids
from tests.retrieval.support import Pooled, save_embedder
from tests.support.hybrids import save_hybrid
from tests.support.offline import Offline
from tests.support.tiny import edit_json
from tests.support.variants import PROMPTS as IDS
from tests.support.variants import VARIANTS

ALL_MODES = "lasttoken", "weightedmean", "cls", "max", "mean_sqrt_len_tokens", "mean"
PROMPTS = {"query": "Find this ", "document": "Text "}


def assert_close(got, wanted):
    assert_allclose(got, wanted, rtol=1e-4, atol=5e-5)


def assert_repeatable(run, engine):
    """`run` takes texts. Alone, in a crowd, and with a cache that has room for few at once."""
    alone = np.concatenate([run([text]) for text in TEXTS])
    assert_array_equal(run(TEXTS[::-1] * 3), np.concatenate([alone[::-1]] * 3))
    engine.reset(budget=13 if engine.ready.reuses_prefixes else 200, blocks=13)
    assert_array_equal(run(TEXTS), alone)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    save_embedder(folder, "bert", after=[Dense(WIDTH, 20), Normalize()], prompts=PROMPTS)
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


@pytest.mark.parametrize("family", FAMILIES)
def test_embeddings(family, tmp_path):
    reference = save_embedder(tmp_path, family, after=[Normalize()])
    ours = Pooled(tmp_path)
    assert ours.service.info.max_model_len == 160
    assert_close(ours.embed(TEXTS), reference.encode(TEXTS))
    assert_repeatable(ours.embed, ours.engine)


@pytest.mark.parametrize("family", FAMILIES)
def test_cross_encoders(family, tmp_path):
    reference = CrossEncoder(str(save_cross_encoder(tmp_path, family)), device="cpu")
    ours, query = Pooled(tmp_path), TEXTS[1]
    assert_close(ours.score(query, TEXTS), reference.predict([(query, text) for text in TEXTS]))
    assert_repeatable(lambda texts: ours.score(query, texts), ours.engine)
    pairs = [(first, second) for first in TEXTS[:7] for second in TEXTS[:7]]
    for reference.max_seq_length in (30, 31):
        got = ours.score(*zip(*pairs, strict=True), truncate_prompt_tokens=reference.max_seq_length)
        assert_close(got, reference.predict(pairs))


def test_a_cross_encoder_keeps_its_saved_activation_and_prompt(tmp_path):
    options = {"prompts": PROMPTS, "default_prompt_name": "query", "max_length": 180}
    plain = str(save_cross_encoder(tmp_path / "plain", "bert"))
    reference = CrossEncoder(plain, activation_fn=torch.nn.Identity(), device="cpu", **options)
    reference.save(str(tmp_path), create_model_card=False)
    ours, logits = Pooled(tmp_path), reference.predict([("query", text) for text in TEXTS])
    assert ours.service.info.max_model_len == 180
    assert_close(ours.score("query", TEXTS), logits)
    assert_close(ours.score("query", TEXTS, use_activation=True), 1 / (1 + np.exp(-logits)))
    cut = ours.score("query", [text[:5] for text in TEXTS])
    assert_array_equal(ours.score("query", TEXTS, max_tokens_per_doc=5), cut)


@pytest.mark.parametrize(("family", "include_prompt"), [("bert", False), ("qwen3", True)])
def test_every_pooling_mode_with_prompts(family, include_prompt, tmp_path):
    options = {"prompts": PROMPTS, "default_prompt_name": "document"}
    reference = save_embedder(tmp_path, family, ALL_MODES, (), include_prompt, **options)
    ours, texts = Pooled(tmp_path), [text[:140] for text in TEXTS]
    assert_close(ours.embed(texts), reference.encode(texts))
    assert_close(ours.embed(texts, prompt_name="query"), reference.encode_query(texts))
    assert_repeatable(ours.embed, ours.engine)


@pytest.mark.parametrize("reference_ops", [False, True])
def test_dense_modules_and_a_saved_size(reference_ops, tmp_path, monkeypatch):
    if reference_ops:
        monkeypatch.setattr(startup, "choose_ops", lambda _, *given: ReferenceOps(*given))
    after = [
        Dense(WIDTH, 37),
        Dense(37, 40, activation_function=torch.nn.GELU()),
        Dense(40, 21, bias=False, activation_function=None),
        Normalize(),
    ]
    reference = save_embedder(tmp_path, "mpnet", after=after, truncate_dim=10)
    ours = Pooled(tmp_path)
    assert_close(ours.embed(TEXTS), reference.encode(TEXTS))
    assert_repeatable(ours.embed, ours.engine)


@pytest.mark.parametrize("similarity", ["cosine", "dot", "euclidean", "manhattan"])
def test_an_embedding_model_scores_by_its_similarity(similarity, folder):
    edit_json(folder / "config_sentence_transformers.json", similarity_fn_name=similarity)
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps(modules[:-1]))
    reference = SentenceTransformer(str(folder), device="cpu")
    wanted = reference.similarity(reference.encode_query("query"), reference.encode_document(TEXTS))
    assert_close(Pooled(folder).score("query", TEXTS), wanted[0])


@pytest.mark.skipif(ON_GPU, reason="tests/gpu runs them")
def test_the_triton_kernels(saved, monkeypatch):
    ops = InterpretedOps(DEVICE, torch.float16, CHIP)
    monkeypatch.setattr(startup, "choose_ops", lambda *_: ops)
    wanted = SentenceTransformer(str(saved), device="cpu").encode(TEXTS[:2])
    assert_allclose(Pooled(saved, max_num_seqs=2).embed(TEXTS[:2]), wanted, atol=0.005)


@pytest.mark.parametrize("family", ["roberta", "qwen3"])
def test_steps_that_are_padded_and_tiled_as_on_a_gpu(family, tmp_path, monkeypatch):
    plain = Pooled(save_cross_encoder(tmp_path, family)).score("query", TEXTS * 3)
    monkeypatch.setattr(CpuOps, "pads_rows", True)
    monkeypatch.setattr(CpuOps, "token_tile", 32)
    ours = Pooled(tmp_path)
    runner = ours.engine.runner
    with torch.inference_mode():
        assert runner.sample(runner.forward(_worst_plan(runner.limits)), {})().vectors
    assert_array_equal(ours.score("query", TEXTS * 3), plain)


@pytest.mark.parametrize("name", ["gemma3", "granitemoe", "qwen3_next"])
def test_decoders_with_experts_windows_and_states(name, tmp_path):
    model = VARIANTS[name].save(tmp_path) if name in VARIANTS else save_hybrid(name, tmp_path)
    engine = Offline(tmp_path, runner="pooling")
    with torch.no_grad():
        wanted = [model.base_model(torch.tensor([ids])).last_hidden_state[0, -1] for ids in IDS]
    assert_allclose(first := pooled_ids(IDS, engine), torch.stack(wanted), atol=1e-3)
    assert_array_equal(pooled_ids(IDS, engine), first)
    assert_array_equal(pooled_ids(IDS, engine.reset(budget=13)), first)


@pytest.mark.parametrize("family", ["bert", "mpnet"])
def test_two_ranks(family, tmp_path, pool):
    reference = CrossEncoder(str(save_cross_encoder(tmp_path, family)), device="cpu")
    ids = reference.tokenizer(TEXTS)["input_ids"]
    wanted = reference.model(**reference.tokenizer(TEXTS, padding=True, return_tensors="pt")).logits
    first, second = pool.run(2, partial(pooled_ids, ids), tmp_path)
    assert_array_equal(first, second)
    assert_close(first, wanted.detach())


def test_older_files(folder):
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    (folder / "1_Pooling/config.json").write_text(
        json.dumps({"word_embedding_dimension": 48} | flags)
    )
    (folder / "sentence_bert_config.json").write_text(
        '{"max_seq_length": 64, "do_lower_case": true}'
    )
    modules = json.loads((folder / "modules.json").read_text())[:2]
    for module in modules:
        module["type"] = f"sentence_transformers.models.{module['type'].rpartition('.')[2]}"
    (folder / "modules.json").write_text(json.dumps(modules), "utf-8-sig")
    ours = Pooled(folder)
    (folder / "modules.json").write_text(json.dumps(modules))
    wanted = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    assert_close(ours.embed(TEXTS, truncate_prompt_tokens=-1), wanted)
    with pytest.raises(RequestError, match=r"is 64 tokens, but input\[4\] comes to 152"):
        ours.embed(TEXTS)


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert"])
def test_a_masked_language_model_takes_the_mean(family, tmp_path):
    save_model(tmp_path, family, transformers.AutoModelForMaskedLM)
    wanted = SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS)
    tensors = load_file(tmp_path / "model.safetensors")
    old = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
    for new in old:
        tensors = {name.replace(new, old[new]): tensor for name, tensor in tensors.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    assert_close(Pooled(tmp_path).embed(TEXTS), wanted)


def test_a_plain_decoder_pools_when_asked_and_reuses_prefixes(tmp_path):
    save_model(tmp_path, "qwen3", transformers.AutoModelForCausalLM)
    wanted = SentenceTransformer(str(tmp_path), device="cpu").encode(
        TEXTS, normalize_embeddings=True
    )
    ours = Pooled(tmp_path, runner="pooling")
    assert_close(first := ours.embed(TEXTS), wanted)
    assert_array_equal(ours.embed(TEXTS), first)
    assert ours.engine.engine.stats.prefix_hits > 150
    with pytest.raises(RequestError, match="writes text"):
        Pooled(tmp_path).embed(TEXTS)


def test_dimensions(folder):
    with pytest.raises(RequestError, match=r"must be 20, since config\.json does not set is_matry"):
        Pooled(folder).embed("a", dimensions=8)
    edit_json(folder / "config.json", matryoshka_dimensions=[8, 16])
    ours, reference = Pooled(folder), SentenceTransformer(str(folder), device="cpu")
    wanted = reference.encode(TEXTS, truncate_dim=8, normalize_embeddings=True)
    assert_close(ours.embed(TEXTS, dimensions=8), wanted)
    for size, message in ((9, "one of 8, 16"), (21, "at most 20")):
        with pytest.raises(RequestError, match=message):
            ours.embed("a", dimensions=size)


def test_truncation_keeps_the_special_tokens(saved):
    ours, huge = Pooled(saved), TEXTS[4] * 3000
    for side, kept in (("right", huge[:158]), ("left", huge[-158:])):
        got = ours.embed(huge, truncate_prompt_tokens=-1, truncation_side=side)
        assert_array_equal(got, ours.embed(kept))
    with pytest.raises(RequestError, match="450,000 characters"):
        ours.embed(huge)


def test_a_vector_that_is_not_finite_fails_alone(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["embeddings.word_embeddings.weight"][3] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    ours = Pooled(folder)
    before = ours.embed(TEXTS)
    with pytest.raises(EngineError, match="not finite"):
        ours.embed(["?" * 100] * 5)
    assert_array_equal(ours.embed(TEXTS), before)


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("config.json", {"position_embedding_type": "relative_key"}),
        ("config.json", {"architectures": ["BertForTokenClassification"]}),
        ("config.json", {"auto_map": {"AutoModel": "modeling.Own"}}),
        ("config.json", {"hidden_act": "mish"}),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}),
        ("config_sentence_transformers.json", {"default_prompt_name": "missing"}),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}),
        ("sentence_bert_config.json", {"query_length": 32}),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 8}}}),
        ("sentence_bert_config.json", {"modality_config": {"message": {"method": "forward"}}}),
        ("1_Pooling/config.json", {"pooling_mode": "median"}),
        ("1_Pooling/config.json", {"pooling_mode_attention": True}),
        ("2_Dense/config.json", {"use_residual": True}),
        ("2_Dense/config.json", {"activation_function": "torch.nn.Softsign"}),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}),
    ],
)
def test_a_key_that_would_change_the_result_is_refused(file, changes, folder):
    edit_json(folder / file, **changes)
    with pytest.raises(StartupError, match=f"{next(iter(changes))}.*does not support"):
        Pooled(folder)


def test_other_modules_and_classifiers_are_refused(folder, tmp_path):
    modules = json.loads((folder / "modules.json").read_text())
    foreign = modules[2] | {"type": "pylate.models.Dense.Dense"}
    for listed, message in (
        ([*modules[:2], foreign], "pylate.models.Dense.Dense in 2_Dense"),
        ([*modules[:2], modules[3], modules[2]], "Dense in 2_Dense"),
        (modules[:1], "no Pooling"),
        ([], "Cannot read"),
    ):
        (folder / "modules.json").write_text(json.dumps(listed))
        with pytest.raises(StartupError, match=message):
            Pooled(folder)
    with pytest.raises(StartupError, match="classifier with 3 labels"):
        Pooled(save_cross_encoder(tmp_path / "labels", "bert", num_labels=3))
