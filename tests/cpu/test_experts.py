"""The mixture of experts against float64, and against itself in other batches and threads."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tailrace.ops.experts import SWIGLU_ALPHA, SWIGLU_LIMIT, ExpertMatrices, Router, Routing
from tests.cpu.test_kernels import assert_close, assert_ignores_batch_and_threads, randn
from tests.quant.matrices import KINDS, random_matrix

EXPERTS, WIDTH, INNER = 12, 70, 44
ROUTINGS = {
    "softmax": Routing(top_k=3),
    "unnormalized": Routing(top_k=2, normalize=False),
    "all": Routing(top_k=EXPERTS),
    "sigmoid": Routing(top_k=4, scores="sigmoid", normalize=False, scale=2.5),
    "groups": Routing(top_k=4, scores="sigmoid", scale=1.5, groups=4, top_groups=2),
}


def random_router(routing, dtype=torch.float32):
    choice_bias = randn(EXPERTS) - 1 if routing.scores == "sigmoid" else None
    return Router(routing, randn(EXPERTS, WIDTH, dtype=dtype) / 4, randn(EXPERTS), choice_bias)


def dense_matrices(dtype=torch.float32):
    shapes = (EXPERTS, 2 * INNER, WIDTH), (EXPERTS, WIDTH, INNER)
    return [ExpertMatrices(randn(*s, dtype=dtype) / 2, randn(*s[:2], dtype=dtype)) for s in shapes]


def in_float64(x, router, gate_up, down, activation):
    """Runs every expert, and weighs by zero those that were not chosen."""

    def best(scores, count):
        ranks = scores.argsort(dim=1, descending=True, stable=True).argsort(1)
        return ranks < count

    def multiply(matrices, x):
        weights = [w if torch.is_tensor(w) else w.dequantize() for w in matrices.weights]
        y = x @ torch.stack(weights).double().mT
        return y if matrices.bias is None else y + matrices.bias[:, None]

    routing, logits = router.routing, x.double() @ router.weight.double().T + router.bias
    weights = scores = logits.softmax(1)
    if routing.scores == "sigmoid":
        weights = logits.sigmoid()
        grouped = (weights + router.choice_bias).unflatten(1, (routing.groups, -1))
        kept = best(grouped.topk(2).values.sum(2), routing.top_groups)
        scores = grouped.where(kept[..., None], -torch.inf).flatten(1)
    weights = weights * best(scores, routing.top_k)
    weights = weights / (weights.sum(1, keepdim=True) if routing.normalize else 1) * routing.scale
    gate, up = multiply(gate_up, x.double()).chunk(2, 2)
    if activation == "clamped_swiglu":
        gate, up = gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
        hidden = gate * (SWIGLU_ALPHA * gate).sigmoid() * (up + 1)
    else:
        hidden = getattr(F, activation)(gate) * up
    return torch.einsum("etw,te->tw", multiply(down, hidden), weights).to(x.dtype)


def check(tuned, x, *parts):
    experts = tuned(x.dtype).experts(*parts)
    assert_close(experts(x, None), in_float64(x, *parts))
    assert_ignores_batch_and_threads(tuned, lambda x: experts(x, None), x)


@pytest.mark.parametrize("routing", ROUTINGS)
def test_routings(tuned, routing):
    check(tuned, randn(300, WIDTH), random_router(ROUTINGS[routing]), *dense_matrices(), "silu")


@pytest.mark.parametrize("activation", ["gelu", "clamped_swiglu"])
def test_types_and_activations(tuned, dtype, activation):
    router = random_router(ROUTINGS["softmax"], dtype)
    check(tuned, randn(50, WIDTH, dtype=dtype), router, *dense_matrices(dtype), activation)


@pytest.mark.parametrize("kind", KINDS)
def test_quantized_experts_that_differ_in_act_order(tuned, kind):
    gate_up, down = (
        ExpertMatrices([random_matrix(kind, *shape, 32, shuffled=at % 2) for at in range(EXPERTS)])
        for shape in ((2 * INNER, WIDTH), (WIDTH, INNER))
    )
    check(tuned, randn(50, WIDTH), random_router(ROUTINGS["softmax"]), gate_up, down, "silu")


def test_mxfp4_takes_the_bytes_that_its_file_does(tuned):
    matrix = random_matrix("mxfp4", 64, 64, 32)
    exponents = torch.randint(-127, 120, matrix.scales.shape)
    exponents[0, 0] = -127
    matrix = replace(matrix, scales=(2.0 ** exponents.double()).float())
    linear = tuned().quantized_linear(matrix, None)
    assert linear.bytes == 64 * 64 // 32 * 17
    assert torch.equal(linear(torch.eye(64)).T, matrix.dequantize())
    assert torch.equal(linear(torch.eye(64)[:1]).T, matrix.dequantize()[:, :1])


@pytest.mark.parametrize("routing", ["softmax", "groups"])
def test_ties_go_to_the_first_experts_which_then_take_every_token(tuned, routing):
    zeros = torch.zeros(EXPERTS)
    router = Router(ROUTINGS[routing], torch.zeros(EXPERTS, WIDTH), zeros, zeros)
    check(tuned, randn(250, WIDTH), router, *dense_matrices(), "silu")


@pytest.mark.parametrize("routing", ["softmax", "groups"])
def test_padding_and_broken_tokens_harm_no_other(tuned, routing):
    experts = tuned().experts(random_router(ROUTINGS[routing]), *dense_matrices(), "silu")
    x, slots = randn(300, WIDTH), torch.arange(300, dtype=torch.int32)
    wanted = experts(x, slots)
    x[1::4], x[2::4, 0], slots[3::4] = torch.nan, torch.inf, -1
    assert torch.equal(experts(x, slots)[::4], wanted[::4])
    assert experts(x, torch.full_like(slots, -1)).shape == x.shape
    assert experts(x[:0], None).shape == (0, WIDTH)
