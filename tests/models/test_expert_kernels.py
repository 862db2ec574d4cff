"""The Triton kernels for experts, sinks and latent attention, against the reference ops."""

# ruff: noqa: F811  (the dtype fixture is imported)

from dataclasses import replace

import numpy as np
import pytest
import torch

from tailrace.models.batch import pack
from tailrace.ops.base import Heads, Limits, Norm, Scoring
from tailrace.ops.cuda import CudaOps
from tailrace.ops.cuda.moe import routing
from tailrace.ops.experts import ExpertMatrices, Router, Routing
from tailrace.ops.reference import ReferenceOps
from tailrace.ops.reference.experts import route
from tests.models.test_kernels import AMPERE, CHIP, DEVICE, ON_GPU, dtype, gpu, randn  # noqa: F401
from tests.quant import ptx
from tests.quant.matrices import random_matrix, relative_error

GROUPED = Routing(top_k=3, scores="sigmoid", scale=2.5, groups=3, top_groups=2)


@pytest.fixture(autouse=True)
def interpreted_ptx(monkeypatch):
    if not ON_GPU:
        ptx.install(monkeypatch)


def assert_near(got, wanted, dtype):
    assert relative_error(got, wanted.float()) < 4 * torch.finfo(dtype).eps


@pytest.mark.parametrize(
    "rule",
    [Routing(top_k=3), Routing(top_k=2, normalize=False), GROUPED],
    ids=["normalized", "plain", "grouped"],
)
def test_routing(dtype, rule):
    x, weight = randn(9, 300, dtype=dtype).round(), randn(12, 300, dtype=dtype).round() / 16
    weight[7], bias, choice_bias = weight[2], randn(12), randn(12) / 4
    bias[7], choice_bias[7] = bias[2], choice_bias[2]  # a tie
    router = Router(rule, weight, bias, choice_bias if rule is GROUPED else None)
    x[7], slots = torch.nan, torch.tensor([0] * 8 + [-1], dtype=torch.int32, device=DEVICE)
    routes = routing.route(x, router, slots)
    chosen = torch.full((9 * rule.top_k,), -1, device=DEVICE)
    for expert, count in enumerate(routes.counts.tolist()):
        chosen[routes.pairs[expert, :count].long()] = expert
    chosen = chosen.view(9, -1)
    wanted, weights = route((x[:7].double() @ weight.double().T + bias).float(), router)
    assert chosen[:7].equal(wanted)
    assert torch.allclose(routes.weights[:7], weights, rtol=1e-4)
    assert (chosen[7] >= 0).all(), "NaN must not leave a pair unwritten"
    assert (chosen[8] < 0).all(), "padding goes nowhere"


def random_layer(dtype, count, hidden, inner, kind, shuffled=False):
    def matrices(outputs, inputs):
        weights = randn(count, outputs, inputs, dtype=dtype) / inputs**0.5
        if kind:
            sizes = outputs, inputs, 32 if kind == "mxfp4" or shuffled else 128
            weights = [random_matrix(kind, *sizes, DEVICE, shuffled) for _ in range(count)]
            for matrix in weights:  # as they will be stored
                matrix.scales.copy_(2 ** (matrix.scales * 4 / inputs**0.5).log2().round())
        return ExpertMatrices(weights, randn(count, outputs, dtype=dtype))

    router = Router(Routing(top_k=min(8, count // 2)), randn(count, hidden, dtype=dtype) / 8)
    activation = "clamped_swiglu" if kind in (None, "mxfp4") and inner % 8 else "silu"
    return router, matrices(2 * inner, hidden), matrices(hidden, inner), activation


@pytest.mark.parametrize(
    ("chip", "layer"),
    [
        (CHIP, (5, 72, 44, None)),
        (AMPERE, (4, 136, 40, None)),
        (CHIP, (4, 160, 44, "mxfp4")),
        (AMPERE, (4, 96, 64, "int4", True)),
        (CHIP, (4, 128, 40, "fp8")),
        *(
            pytest.param(CHIP, layer, marks=gpu)
            for layer in [(32, 2048, 768, None), (8, 2880, 2880, "mxfp4"), (16, 2048, 768, "int4")]
        ),
    ],
)
def test_experts(dtype, chip, layer):
    if ON_GPU and not chip.hopper and layer[3]:
        pytest.skip("the card's own instructions decide the layout of packed weights")
    parts, counts = random_layer(dtype, *layer), (1, 7, 33, 70, 200, 1000) if ON_GPU else (1, 19)
    x, experts = (
        randn(counts[-1], layer[1], dtype=dtype),
        CudaOps(DEVICE, dtype, chip).experts(*parts),
    )
    whole = experts(x, None)
    assert_near(whole, ReferenceOps(DEVICE, dtype).experts(*parts)(x, None), dtype)
    for count in counts[:-1] * ON_GPU:  # the interpreter's sums depend on the tile
        assert experts(x[-count:], None).equal(whole[-count:])
    assert_near(experts(x[:1], None), whole[:1], dtype)


@gpu
def test_every_tile_sums_in_the_same_order():
    """In float32, where any other order shows."""
    for kind in None, "mxfp4":
        parts = random_layer(torch.bfloat16, 32, 2048, 768, kind)
        experts, x = CudaOps(DEVICE, torch.bfloat16).experts(*parts), randn(1000, 2048).bfloat16()

        def features(count, experts=experts, x=x, router=parts[0]):
            routes, wide = routing.route(x[:count], router, None), x[:count]
            wide.new_empty = lambda *shape: torch.empty(shape, device=DEVICE)
            return routes.weights[0], experts._gate_up(wide, routes, experts._tiles(count)[0])[:8]

        for count in 1, 7, 70, 200:
            assert all(map(torch.equal, features(count), features(1000)))


LATENT_CASES = [Heads(3, 1, 32, 24), pytest.param(Heads(20, 1, 576, 512), marks=gpu)]


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("heads", LATENT_CASES)
def test_what_comes_before_latent_attention(dtype, heads, interleaved):
    rotary, results = heads.dim - heads.latent, []
    queries, kv = (
        randn(5, heads.query, 16 + rotary, dtype=dtype),
        randn(5, 8 + heads.dim, dtype=dtype),
    )
    weight, norm = (
        randn(heads.query, heads.latent, 16, dtype=dtype),
        randn(heads.latent, dtype=dtype),
    )
    positions, slots = torch.tensor([[4, 0, 9, 2, 1], [70, 3, -1, 64, 5]], device=DEVICE).int()
    rope = randn(10, rotary)
    for ops in CudaOps(DEVICE, dtype, CHIP), ReferenceOps(DEVICE, dtype):
        cache = torch.ones(2, 1, 1, 64, heads.dim, dtype=dtype, device=DEVICE)
        absorbed = ops.per_head_linear(weight)(queries[:, :, :16])
        inputs = (
            queries[:, :, 16:],
            kv[:, 8:],
            cache,
            positions,
            slots,
            rope,
            Norm(norm, None, 1e-6),
        )
        results.append((ops.rotate_and_cache_latent(absorbed, *inputs, interleaved), cache))
    (got, got_cache), (wanted, wanted_cache) = results
    assert_near(got, wanted, dtype)
    assert_near(got_cache.view(128, -1), wanted_cache.view(128, -1), dtype)


@pytest.mark.parametrize(
    "heads", [*LATENT_CASES, Heads(4, 2, 16), pytest.param(Heads(64, 8, 64), marks=gpu)]
)
def test_latent_attention_and_sinks(dtype, heads):
    scoring = Scoring(heads.dim**-0.5, sinks=None if heads.latent else randn(heads.query) + 5)
    cache = randn(18, 1 if heads.latent else 2, heads.kv, 64, heads.dim, dtype=dtype)
    queries = randn(1100, heads.query * heads.dim, dtype=dtype)
    tables = np.random.default_rng(0).permutation(18).astype(np.int32)[None]

    def attend(ops, *chunks):
        spans = pack(*np.array([(0, *chunk) for chunk in chunks], np.int32).T, tables, 64).spans
        positions, ops.block_size = torch.from_numpy(spans.positions).to(DEVICE), 64
        attention = ops.attention(heads, Limits(len(positions), 256, 1152))
        attention.plan(spans)
        if isinstance(ops, ReferenceOps):
            return attention(queries[positions].float(), cache, positions, scoring)
        result = torch.empty(len(positions), heads.query * heads.value_dim, device=DEVICE)
        return attention.attend_into(result, queries[positions], cache, positions, scoring)

    ops, chunks = CudaOps(DEVICE, dtype, CHIP), [(1030, 1), (510, 3), (0, 1), (500, 20)]
    wanted = attend(ReferenceOps(DEVICE, dtype), *chunks)
    assert_near(attend(ops, *chunks), wanted, dtype)
    if heads.latent:
        cramped = CudaOps(DEVICE, dtype, CHIP)
        cramped.chip = replace(CHIP, shared_memory=0)
        assert_near(attend(cramped, *chunks), wanted, dtype)
    if ON_GPU:
        decodes = attend(ops, *((start, 1) for start in range(0, 1100, 7)))
        assert decodes.equal(attend(ops, (0, 1100))[::7])
