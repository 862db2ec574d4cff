"""Packs matrices into the panels that matmul.c reads, and multiplies by them."""

import ctypes

import torch
import torch.nn.functional as F
from torch import Tensor

from ..quantized import BITS, TABLES, Quantized, code_values, in_runs
from .formats import FORMATS, QUANTIZED_FORMATS, address, dense
from .memory import Arena, empty

PANEL = 32
_STRIDE = 16  # the columns are padded to a multiple of this


class _Matrix(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("codes", "scales", "zeros", "table", "bias")),
        *((name, ctypes.c_void_p) for name in ("order", "next_codes")),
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
        self._address = ctypes.addressof(matrix)
        self._outputs: int = matrix.outputs
        self._inputs: int = matrix.inputs

    def precede(self, other: "PackedLinear") -> None:
        """Have idle threads fetch the other's weights once this matmul is done."""
        codes = other._tensors["codes"]
        assert codes is not None
        self._matrix.next_codes, self._matrix.next_bytes = codes.data_ptr(), codes.nbytes

    def __call__(self, x: Tensor, /) -> Tensor:
        x = x.contiguous()
        rows, inputs = x.shape
        assert inputs == self._inputs
        y = empty(rows, self._outputs, x.dtype)
        self._kernels.multiply(self._address, x.data_ptr(), y.data_ptr(), rows, FORMATS[x.dtype])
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
        y = empty(len(ids), self._inputs, dtype)
        self._kernels.read_rows(
            self._address, ids.data_ptr(), len(ids), y.data_ptr(), FORMATS[dtype]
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
        parts = codes, _as_panels(runs.scales.float()), _as_panels(runs.zeros)
        codes, scales, zeros = (arena.zeros(*p.shape, dtype=p.dtype).copy_(p) for p in parts)
        self.bytes = codes.nbytes + scales.nbytes + zeros.nbytes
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
            codes=codes,
            scales=scales,
            zeros=zeros,
            table=code_values(kind, codes.device) if kind in TABLES else None,
            order=None if runs.order is None else runs.order.int(),
        )


def _as_panels(matrix: Tensor) -> Tensor:
    """[output, column] as [panel, column, output]."""
    if spare := -len(matrix) % PANEL:
        matrix = F.pad(matrix, (0, 0, 0, spare))
    return matrix.reshape(-1, PANEL, matrix.shape[1]).mT
