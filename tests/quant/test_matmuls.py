"""The quantized matmuls on a CPU: the reference ops, and the kernels in Triton's interpreter."""

import pytest
import torch

from tailrace.ops.quantized import BITS, code_values
from tailrace.ops.reference import ReferenceOps
from tests.quant.matrices import KINDS, LAYOUTS, random_matrix, relative_error

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def interpreted_ops(monkeypatch):
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("tests/gpu runs the kernels themselves")
    from tailrace.ops.cuda import CudaOps
    from tailrace.ops.cuda.chip import Chip
    from tests.quant import ptx

    ptx.install(monkeypatch)
    return lambda hopper: CudaOps(CPU, torch.float16, Chip(2, 232448, hopper, hopper))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", KINDS)
def test_the_reference_is_right_and_ignores_the_batch(kind, layout):
    matrix = random_matrix(kind, 72, **LAYOUTS[layout]).select(slice(None), slice(21, None))
    x, bias = torch.randn(50, matrix.codes.shape[1]), torch.randn(72)
    linear = ReferenceOps(CPU, torch.float32).quantized_linear(matrix, bias)
    whole = linear(x)
    assert relative_error(whole, x @ matrix.dequantize().T + bias) < 1e-5
    for rows in (slice(0, 1), slice(7, 10), slice(13, 50)):
        assert torch.equal(linear(x[rows]), whole[rows])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_the_unpacking_ptx_decodes_every_code(kind, dtype):
    pytest.importorskip("triton")
    from tailrace.ops.cuda.matmul import unpack
    from tests.quant import ptx

    matrix = random_matrix(kind, 4096, 8, 8)
    assert len(matrix.codes.unique()) >= 2 ** BITS[kind] - 2
    words = unpack.pack_cells(kind, matrix.codes)
    factors = torch.cat([matrix.scales, unpack.offsets(kind, matrix.zeros, dtype)], 1).to(dtype)
    operands = words[:, 0], words[:, -1], factors.view(torch.int32)[:, 0]
    halves = ptx.run(unpack.ptx(kind, dtype), 8, [operand.numpy() for operand in operands])
    got = torch.stack([torch.tensor(half.astype("u2")).view(dtype) for half in halves], 1)
    values = code_values(kind, CPU).to(dtype)[matrix.codes.int()] - matrix.zeros
    assert torch.equal(got, values * factors[:, :1])


@pytest.mark.parametrize(
    ("kind", "layout", "hopper"),
    [
        ("int4", "groups", True),
        ("int4", "act-order", False),
        ("int8", "short-group", True),
        ("nf4", "act-order", True),
        ("fp8", "whole-rows", False),
    ],
)
def test_the_packed_kernel(interpreted_ops, kind, layout, hopper):
    matrix = random_matrix(kind, 56, **LAYOUTS[layout]).select(slice(None), slice(hopper * 3, None))
    x, bias = torch.randn(140, matrix.codes.shape[1]).half(), torch.randn(56).half()
    linear = interpreted_ops(hopper).quantized_linear(matrix, bias)
    wanted = x.float() @ matrix.dequantize().T + bias
    for rows in (1, 20, 140):
        assert relative_error(linear(x[:rows]), wanted[:rows]) < 2e-3


def test_the_fp8_kernel(interpreted_ops, monkeypatch):
    """The inputs are FP8 values already, since the interpreter does not round as a GPU does."""
    monkeypatch.setattr("tailrace.ops.cuda.matmul.fp8._BAND", 2)  # a whole band and a short one
    matrix = random_matrix("fp8", 136, 300, 300, rounds_inputs=True)
    x = torch.randint(1, 16, (520, 300)) * (torch.randint(2, (520, 300)) * 2 - 1.0)
    x[:, 0] = 448
    x, bias = (x / 2 ** torch.randint(6, (520, 1))).half(), torch.randn(136).half()
    linear = interpreted_ops(True).quantized_linear(matrix, bias)
    wanted = x.float() @ matrix.dequantize().T + bias
    assert (
        relative_error(ReferenceOps(CPU, x.dtype).quantized_linear(matrix, bias)(x), wanted) < 1e-3
    )
    for rows in (1, 20, 520):
        assert relative_error(linear(x[:rows]), wanted[:rows]) < 1e-3
