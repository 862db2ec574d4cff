"""The reference sampler and the penalties against transformers' logits processors."""

import pytest
import torch
import transformers

from tailrace.ops.reference.sampling import sample
from tests.support.draws import FILTERS, draws
from tests.support.offline import Offline

WARPERS = {  # in the order that transformers applies them
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
    "typical_p": transformers.TypicalLogitsWarper,
}
DRAWS = 4000


@pytest.mark.parametrize("options", FILTERS[1:], ids=str)
def test_draws_follow_the_filtered_distribution(options):
    logits = scores = torch.randn(1, 40, generator=torch.Generator().manual_seed(1))
    for name, warper in WARPERS.items():
        if name in options:
            scores = warper(options[name])(None, scores)
    expected = scores[0].softmax(0) * DRAWS
    counts = sample(logits.expand(DRAWS, -1), draws(DRAWS, **options)).bincount(minlength=40)
    kept = expected > 0
    assert torch.equal(counts > 0, kept)
    chi_squared, freedom = ((counts - expected)[kept] ** 2 / expected[kept]).sum(), kept.sum() - 1
    assert chi_squared < freedom + 4 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("half", ["key_low", "key_high"])
def test_neighbouring_keys_draw_independently(half):
    flat = torch.zeros(DRAWS, 10)
    first, second = (sample(flat, draws(DRAWS, **{half: key})) for key in (1, 2))
    assert (first == second).float().mean() == pytest.approx(0.1, abs=0.02)


def test_penalties_and_bias(tiny_model, tiny_folder):
    prompt, bias = [5, 9, 5, 200, 17], {9: 3.0, 40: 2.5, 41: -100.0}
    penalties = {"repetition_penalty": 1.2, "presence_penalty": -0.8, "frequency_penalty": 0.4}
    (output,) = Offline(tiny_folder).run([prompt], 40, logit_bias=bias, **penalties)
    repetition, tokens = transformers.RepetitionPenaltyLogitsProcessor(1.2), []
    for _ in range(40):
        ids = torch.tensor([prompt + tokens])
        scores = tiny_model(ids).logits[:, -1].detach()
        scores[0, list(bias)] += torch.tensor(list(bias.values()))
        counts = torch.tensor(tokens, dtype=torch.long).bincount(minlength=scores.shape[1])
        tokens.append(int((repetition(ids, scores) - 0.4 * counts + 0.8 * (counts > 0)).argmax()))
    assert output.tokens == tokens
    assert len(set(tokens)) < len(tokens)
