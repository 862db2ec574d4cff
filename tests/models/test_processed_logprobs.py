"""Logprobs after penalties, temperature and truncation, against transformers' logits processors."""

import pytest
import torch
import transformers
from msgspec.structs import replace

from tailrace.config import EngineSettings
from tailrace.ops.base import LOWEST_LOGPROB
from tailrace.ops.reference import ReferenceOps
from tailrace.worker.device import choose_ops
from tests.models.test_kernels import CHIP, DEVICE, CudaOps, gpu
from tests.models.test_sampling import WARPERS
from tests.support.draws import FILTERS, draws
from tests.support.offline import Offline

CPU = torch.device("cpu")
OPS = {
    "reference": lambda: ReferenceOps(CPU, torch.float32),
    "c": lambda: choose_ops(EngineSettings(), CPU, torch.float32),
    "cuda": lambda: CudaOps(DEVICE, torch.float16, CHIP),
}
PROMPT = [5, 9, 200, 17] * 6
REQUESTS = [
    {"temperature": 0.7, "top_k": 3},
    {"temperature": 0.2, "top_p": 0.6, "repetition_penalty": 1.3, "logit_bias": {9: 1.0}},
    {"repetition_penalty": 1.3, "logit_bias": {9: 9.0}},
    {"temperature": 1.4, "min_p": 0.5, "logprobs": None},
    {"top_k": 1},
]


def processed(logits, options):
    scores = logits[None]
    for name, warper in WARPERS.items():
        if options.get(name):
            scores = warper(options[name])(None, scores)
    return scores[0].log_softmax(0).clamp(min=LOWEST_LOGPROB)


@pytest.mark.parametrize(
    ("kind", "size"), [*((kind, 1000) for kind in OPS), pytest.param("cuda", 50257, marks=gpu)]
)
def test_the_ops(kind, size):
    ops, filters = OPS[kind](), [*FILTERS[1:], {"temperature": 0.01}, {"top_k": 1}]
    logits = torch.randn(len(filters), size, generator=torch.Generator().manual_seed(1)) * 3
    logits[::3, 5:900] = -torch.inf
    settings = torch.cat([draws(1, **options) for options in filters]).to(ops.device)
    scores = logits.to(ops.device, copy=True)
    tokens = ops.sample(scores, settings)
    ops.truncate(scores, settings, tokens)
    got = scores.cpu().log_softmax(1).clamp(min=LOWEST_LOGPROB)
    wanted = torch.stack(list(map(processed, logits, filters)))
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-5)
    values, ids = ops.logprobs(scores, tokens, 8, size)
    own = wanted.gather(1, tokens.cpu().long()[:, None])
    torch.testing.assert_close(
        values.cpu(), torch.cat([own, wanted.topk(8).values], 1), atol=1e-4, rtol=1e-5
    )
    assert all(len(set(row)) == 8 for row in ids[:, -8:].tolist())  # also past a top-k of 5


@pytest.fixture(scope="module")
def engine(tiny_folder):
    return Offline(tiny_folder, logprobs_mode="processed_logprobs")


def run(engine, requests):
    return engine.run_each([(PROMPT, {"logprobs": 5} | each) for each in requests], 20, score=True)


def test_a_model_against_transformers(engine, tiny_model, tiny_folder):
    outputs, raw = run(engine, REQUESTS), run(Offline(tiny_folder), REQUESTS)
    for options, output, plain in zip(REQUESTS, outputs, raw, strict=True):
        assert (output.tokens, output.prompt_logprobs) == (plain.tokens, plain.prompt_logprobs)
        ids = torch.tensor([PROMPT + output.tokens])
        logits = tiny_model(ids).logits[0].detach()
        for at, entry in enumerate(filter(None, output.logprobs), len(PROMPT)):
            scores = logits[at - 1 : at].clone()
            scores[0, 9] += options.get("logit_bias", {}).get(9, 0)
            if penalty := options.get("repetition_penalty"):
                scores = transformers.RepetitionPenaltyLogitsProcessor(penalty)(ids[:, :at], scores)
            wanted = processed(scores[0], options)[[int(ids[0, at]), *entry.top_ids]]
            assert [entry.chosen, *entry.top_values] == pytest.approx(wanted.tolist(), abs=2e-3)
    assert outputs[0].logprobs[0].top_values[3:] == [LOWEST_LOGPROB] * 2


def test_the_same_bits_alone_in_a_crowd_and_with_drafts(engine, tiny_folder):
    alone = [run(engine.reset(), [each])[0] for each in REQUESTS]
    assert run(engine.reset(budget=11), REQUESTS) == alone
    drafting = Offline(tiny_folder, logprobs_mode="processed_logprobs", speculate=str(tiny_folder))
    free = dict.fromkeys(["token_cost", "pass_cost", "prefill_cost"], 0.0)
    drafting.reset(drafter=replace(drafting.ready.drafter, **free))
    assert run(drafting, REQUESTS) == alone
    assert drafting.engine.stats.accepted_tokens
