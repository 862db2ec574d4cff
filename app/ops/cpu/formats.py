"""How tensors are described to the kernels."""

import torch
from torch import Tensor

from ..experts import ExpertActivation

# These follow the enums in the C files.
FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
QUANTIZED_FORMATS = {"int8": 3, "fp8": 4, "int4": 5, "nf4": 6, "fp4": 6, "mxfp4": 7}
ACTIVATIONS: dict[ExpertActivation, int] = {
    "silu": 0,
    "gelu": 1,
    "gelu_tanh": 2,
    "relu": 3,
    "clamped_swiglu": 4,
}
BIASES = {"alibi": 1, "falcon": 2, "table": 3}


def dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As a kernel expects it. Keep the result in a variable for as long as its address is used."""
    return (tensor if tensor.dtype is dtype else tensor.to(dtype)).contiguous()


def dense_rows(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The same, for a kernel that takes the strides of all but the last dimension."""
    return tensor if tensor.dtype is dtype and tensor.stride(-1) == 1 else dense(tensor, dtype)


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
