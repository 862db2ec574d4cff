"""Packs matrices into the panels that matmul.c reads, and multiplies by them."""

import ctypes
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..quantized import BITS, TABLES, Quantized, code_values, in_runs
from .formats import FORMATS, QUANTIZED_FORMATS, address, dense, dense_rows
from .memory import Arena, empty

PANEL = 32
_STRIDE = 16  # the columns are padded to a multiple of this


class _Matrix(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("codes", "scales", "exponents", "zeros")),
        *((name, ctypes.c_void_p) for name in ("table", "bias", "order", "next_codes")),
        ("next_bytes", ctypes.c_int64),
        *((name, ctypes.c_int32) for name in ("format", "outputs", "inputs", "width", "run")),
        ("rounds_inputs", ctypes.c_int32),
    )


class PackedLinear:
    def __init__(
        self, kernels: ctypes.CDLL, bias: Tensor | None, matrix: _Matrix, **tensors: Tensor | None
    ) -> None:
        if bias is not None:
            tensors["bias"] = F.pad(bias.float(), (0, -len(bias) % PANEL)).contiguous()
        for name, tensor in tensors.items():
            setattr(matrix, name, address(tensor))
        self._kernels, self._tensors, self._matrix = kernels, tensors, matrix
        self.address = ctypes.addressof(matrix)
        self._outputs: int = matrix.outputs
        self.inputs: int = matrix.inputs

    def precede(self, other: "PackedLinear") -> None:
        """Have idle threads fetch the other's weights once this matmul is done."""
        codes = other._tensors["codes"]
        assert codes is not None
        self._matrix.next_codes, self._matrix.next_bytes = codes.data_ptr(), codes.nbytes

    def __call__(self, x: Tensor, /) -> Tensor:
        x = x.contiguous()
        rows, inputs = x.shape
        assert inputs == self.inputs
        y = empty(rows, self._outputs, x.dtype)
        self._kernels.multiply(self.address, x.data_ptr(), y.data_ptr(), rows, FORMATS[x.dtype])
        return y


class DenseLinear(PackedLinear):
    """The weights keep their type, whatever that of the inputs."""

    def __init__(
        self, kernels: ctypes.CDLL, arena: Arena, weight: Tensor, bias: Tensor | None
    ) -> None:
        outputs, inputs = weight.shape
        width = inputs + -inputs % _STRIDE
        self.panels = arena.zeros(-(-outputs // PANEL), width, PANEL, dtype=weight.dtype)
        target = self.panels[:, :inputs]
        if weight.dtype == torch.bfloat16:
            for half, source in enumerate(_as_panels(weight).chunk(2, 2)):
                target[:, :, half::2] = source
        else:
            target.copy_(_as_panels(weight))
        matrix = _Matrix(format=FORMATS[weight.dtype], outputs=outputs, inputs=inputs, width=width)
        super().__init__(kernels, bias, matrix, codes=self.panels)

    def rows(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """The matrix as an embedding. An id outside it gives zeros."""
        ids = dense(ids, torch.int32)
        y = empty(len(ids), self.inputs, dtype)
        self._kernels.read_rows(
            self.address, ids.data_ptr(), len(ids), y.data_ptr(), FORMATS[dtype]
        )
        return y


class QuantLinear(PackedLinear):
    def __init__(
        self, kernels: ctypes.CDLL, arena: Arena, matrix: Quantized, bias: Tensor | None
    ) -> None:
        runs, kind = in_runs(matrix), matrix.kind
        codes = _as_panels(runs.codes)
        if BITS[kind] == 4:
            low, high = codes.chunk(2, 2)
            codes = low | high << 4
        parts, scales = {"codes": codes}, runs.scales.float()
        if kind == "mxfp4" and (exponents := _exponents(scales)) is not None:
            parts["exponents"] = _as_panels(exponents)
        else:
            kind = "fp4" if kind == "mxfp4" else kind  # the same kernel serves any table
            parts["scales"] = _as_panels(scales)
        if kind in ("int4", "int8"):
            parts["zeros"] = _as_panels(runs.zeros)
        parts = {name: arena.zeros(*p.shape, dtype=p.dtype).copy_(p) for name, p in parts.items()}
        self.bytes = sum(part.nbytes for part in parts.values())
        super().__init__(
            kernels,
            bias,
            _Matrix(
                format=QUANTIZED_FORMATS[kind],
                outputs=matrix.codes.shape[0],
                inputs=matrix.codes.shape[1],
                width=runs.codes.shape[1],
                run=runs.length,
                rounds_inputs=matrix.rounds_inputs,
            ),
            **parts,
            table=code_values(matrix.kind, codes.device) if kind in TABLES else None,
            order=None if runs.order is None else runs.order.int(),
        )


class PerHeadLinear:
    def __init__(self, kernels: ctypes.CDLL, arena: Arena, weight: Tensor) -> None:
        self._kernels, self._shape = kernels, weight.shape
        self._linears = [DenseLinear(kernels, arena, matrix, None) for matrix in weight]
        self._addresses = addresses(self._linears)

    def __call__(self, x: Tensor, /) -> Tensor:
        x, (heads, outputs, inputs) = dense_rows(x, x.dtype), self._shape
        assert x.shape[1:] == (heads, inputs)
        y = empty(len(x), heads * outputs, x.dtype)
        self._kernels.multiply_heads(
            self._addresses,
            x.data_ptr(),
            y.data_ptr(),
            *x.stride()[:2],
            len(x),
            heads,
            FORMATS[x.dtype],
        )
        return y


def addresses(linears: Sequence[PackedLinear]) -> ctypes.Array[ctypes.c_void_p]:
    return (ctypes.c_void_p * len(linears))(*(linear.address for linear in linears))


def _exponents(scales: Tensor) -> Tensor | None:
    """A byte for each scale, as MXFP4 files store them, if that loses nothing."""
    exponents = scales.view(torch.int32) >> 23 & 255
    restored = (exponents << 23).view(torch.float32).clamp(min=2.0**-127)
    return exponents.byte() if torch.equal(restored, scales) else None


def _as_panels(matrix: Tensor) -> Tensor:
    """[output, column] as [panel, column, output]."""
    if spare := -len(matrix) % PANEL:
        matrix = F.pad(matrix, (0, 0, 0, spare))
    return matrix.reshape(-1, PANEL, matrix.shape[1]).mT
