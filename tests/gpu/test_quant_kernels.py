"""The quantized matmuls on a GPU: right, and with the same bits for any number of rows."""

import dataclasses

import pytest
import torch

pytest.importorskip("triton")

from tailrace.ops.cuda import CudaOps
from tailrace.ops.cuda.chip import Chip
from tailrace.ops.experts import ExpertMatrices, Router, Routing
from tailrace.ops.reference import ReferenceOps
from tests.quant.matrices import KINDS, random_matrix, relative_error

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda")
TOKEN_COUNTS = [1, 3, 16, 17, 32, 64, 144, 256, 512, 1024]
LLAMA_8B = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
ODD = [(4672, 4544), (576, 1536), (72, 100)]


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=str)
def dtype(request):
    torch.manual_seed(0)
    yield request.param
    torch.cuda.empty_cache()


def check(matrix, dtype, tolerance, biased=False, chip=None):
    outputs, inputs = matrix.codes.shape
    x = torch.randn(2048, inputs, device=GPU, dtype=dtype)
    bias = torch.randn(outputs, device=GPU, dtype=dtype) if biased else None
    ops = CudaOps(GPU, dtype, chip)
    linear = ops.quantized_linear(matrix, bias)
    whole = linear(x)
    wanted = ReferenceOps(GPU, dtype).quantized_linear(matrix, bias)(x[::32].float())
    assert relative_error(whole[::32], wanted) < tolerance

    def differing(token_counts):
        return [n for n in token_counts if not torch.equal(linear(x[-n:].clone()), whole[-n:])]

    assert differing(TOKEN_COUNTS) == []
    if not matrix.rounds_inputs:
        ops.prepare(TOKEN_COUNTS)
        assert bool(linear.streamed) == (ops.chip.hopper and inputs % 64 == 0)
        assert differing([*range(1, 17), *TOKEN_COUNTS, 49, 100, 1000, 2047]) == []
        if linear.streamed:
            assert all(map(linear.tiled.takes, TOKEN_COUNTS[3:]))


@pytest.mark.parametrize("shape", LLAMA_8B + ODD, ids=str)
def test_int4_in_real_shapes(shape, dtype):
    check(random_matrix("int4", *shape, 128, GPU), dtype, 1.5 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind(kind, dtype):
    check(random_matrix(kind, 4096, 4096, 64, GPU), dtype, 1.5 * torch.finfo(dtype).eps, True)


@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_a_rank_of_an_act_order_matrix(kind, dtype):
    matrix = random_matrix(kind, 4096, 4096, 128, GPU, shuffled=True)
    check(matrix.select(slice(None), slice(2048, None)), dtype, 1.5 * torch.finfo(dtype).eps)


def test_the_layout_for_ampere(dtype):
    chip = dataclasses.replace(Chip.of(GPU), has_tma=False, hopper=False)
    check(
        random_matrix("int4", 4096, 4096, 32, GPU), dtype, torch.finfo(dtype).eps * 1.5, chip=chip
    )


@pytest.mark.parametrize("shape", LLAMA_8B + ODD, ids=str)
def test_fp8_with_rounded_inputs(shape, dtype):
    """FP8 tensor cores keep fewer bits of a sum than float32 has."""
    if not Chip.of(GPU).has_tma:
        pytest.skip("needs Hopper")
    matrix = random_matrix("fp8", *shape, shape[1], GPU, rounds_inputs=True)
    check(matrix, dtype, 0.04, biased=shape in ODD)


@pytest.mark.parametrize(
    ("kind", "shape", "size", "activation", "gated"),
    [
        ("int4", (28672, 4096), 128, "silu", True),
        ("int8", (59408, 1088), 32, "silu", True),  # two waves, and a short last tile
        ("nf4", (2064, 4736), 64, "gelu_tanh", True),
        ("fp8", (4112, 4160), 32, "gelu", False),
        ("int8", (14784, 4096), 32, "relu", False),  # the largest stages
        ("int4", (16, 64), 32, "silu", True),
    ],
    ids=str,
)
def test_fusing_an_activation_changes_no_bit(kind, shape, size, activation, gated, dtype):
    ops, bias = CudaOps(GPU, dtype), torch.randn(shape[0], device=GPU, dtype=dtype)
    linear = ops.quantized_linear(random_matrix(kind, *shape, size, GPU), bias)
    x = torch.randn(1024, shape[1], device=GPU, dtype=dtype)
    wanted = ops.activate(linear(x), activation, gated)
    fused = ops.activated(linear, activation, gated)
    ops.prepare(TOKEN_COUNTS)
    assert bool(linear.streamed) == ops.chip.hopper
    counts = [*range(1, 17), *TOKEN_COUNTS]
    assert [n for n in counts if not torch.equal(fused(x[-n:]), wanted[-n:])] == []


def test_the_fused_silu_has_the_bits_of_the_plain_one_for_every_gate(dtype):
    gates = torch.arange(2**16, device=GPU).to(torch.int16).view(dtype)
    gates = gates.nan_to_num(0.0)
    ops, x = CudaOps(GPU, dtype), torch.zeros(32, 128, device=GPU, dtype=dtype)
    bias = torch.cat([gates, torch.rand_like(gates)])
    linear = ops.quantized_linear(random_matrix("int4", len(bias), 128, 128, GPU), bias)
    wanted = ops.activate(linear(x), "silu", True)
    fused = ops.activated(linear, "silu", True)
    ops.prepare([len(x)])
    assert not ops.chip.hopper or linear.tiled.takes(len(x))
    assert torch.equal(fused(x), wanted)


@pytest.mark.parametrize("tokens", [4, 64])
def test_segments_add_up_alike_in_every_replay(tokens):
    ops = CudaOps(GPU, torch.bfloat16)
    linear = ops.quantized_linear(random_matrix("int4", 4096, 4096, 128, GPU), None)
    x = torch.randn(256 * tokens, 4096, device=GPU, dtype=torch.bfloat16)
    wanted, rows, graph = linear(x), x[:tokens].clone(), torch.cuda.CUDAGraph()
    if tokens > 16:
        ops.prepare([tokens])
    linear(rows)
    with torch.cuda.graph(graph):
        got = linear(rows)
    for start in range(0, len(x), tokens):
        rows.copy_(x[start : start + tokens])
        graph.replay()
        assert torch.equal(got, wanted[start : start + tokens])


@pytest.mark.parametrize(("kind", "size"), [("int4", 128), ("int8", 32)])
def test_every_tiling_has_the_float32_sums_of_the_definition(kind, size, monkeypatch):
    """Each term has its opposite in another segment, so the result is only float32's rounding."""
    if not Chip.of(GPU).hopper:
        pytest.skip("needs Hopper")
    from tailrace.ops.cuda.matmul import tiled

    def mirrored(tensor, sign=1):
        return torch.cat([tensor, sign * tensor.flip(1)], 1)

    matrix = random_matrix(kind, 1040, 2048, size, GPU).map(mirrored)
    matrix = dataclasses.replace(matrix, groups=torch.arange(4096, device=GPU) // size)
    x = mirrored(torch.randn(2600, 2048, device=GPU, dtype=torch.bfloat16), -1)
    ops = CudaOps(GPU, torch.bfloat16)
    linear = ops.quantized_linear(matrix, None)
    wanted = linear(x)
    assert wanted.abs().max() < 1e-2
    assert wanted.count_nonzero() > wanted.numel() / 2
    monkeypatch.setattr("tailrace.ops.cuda.matmul.dispatch.remembered", lambda _, find: find())
    for tiling in tiled.TILINGS:
        monkeypatch.setattr(tiled, "TILINGS", [tiling])
        counts = [17, tiling.tokens, *[len(x)] * (not tiling.split)]
        ops.prepare(counts)
        assert list(linear.tiled.samples) == [tiling]
        assert [n for n in counts if not torch.equal(linear(x[:n]), wanted[:n])] == [], tiling


@pytest.mark.parametrize(
    ("kind", "size", "activation"),
    [("int4", 128, "silu"), ("mxfp4", 32, "clamped_swiglu"), ("fp8", 128, "silu")],
)
def test_packed_experts_keep_their_bits_under_load(kind, size, activation, dtype):
    def matrices(outputs, inputs):
        bias = torch.randn(40, outputs, device=GPU, dtype=dtype) if kind == "mxfp4" else None
        weights = [random_matrix(kind, outputs, inputs, size, GPU) for _ in range(40)]
        return ExpertMatrices(weights, bias)

    ops, x = CudaOps(GPU, dtype), torch.randn(1500, 720, device=GPU, dtype=dtype)
    favoured = torch.linspace(-60, 20, 40, device=GPU)  # some experts get nothing, and some much
    router = Router(Routing(top_k=4), torch.randn(40, 720, device=GPU, dtype=dtype) / 2, favoured)
    layer = ops.experts(router, matrices(2 * 328, 720), matrices(720, 328), activation)
    wanted = layer(x, None)
    ops.prepare(TOKEN_COUNTS)
    assert len(layer.tiled) == 2 * ops.chip.hopper
    counts = [*TOKEN_COUNTS, len(x)]
    assert [n for n in counts if not torch.equal(layer(x[:n], None), wanted[:n])] == []
