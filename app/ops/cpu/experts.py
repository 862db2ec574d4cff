"""Packs a mixture of experts for experts.c."""

import ctypes

import torch
from torch import Tensor

from ..experts import ExpertActivation, ExpertMatrices, Router
from .formats import ACTIVATIONS, address, dense
from .linear import DenseLinear, PackedLinear, QuantLinear, addresses
from .memory import Arena, empty


class _Mixture(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("router", "gate_up", "down")),
        *((name, ctypes.c_void_p) for name in ("choice_bias", "gains")),
        *((name, ctypes.c_int32) for name in ("top_k", "sigmoid", "normalize")),
        *((name, ctypes.c_int32) for name in ("groups", "top_groups", "activation")),
        ("scale", ctypes.c_float),
    )


class PackedExperts:
    """Everything from the router to the sum is in float32, whatever the type of the inputs."""

    def __init__(
        self,
        kernels: ctypes.CDLL,
        arena: Arena,
        router: Router,
        gate_up: ExpertMatrices,
        down: ExpertMatrices,
        activation: ExpertActivation,
    ) -> None:
        self._kernels, routing, bias = kernels, router.routing, router.choice_bias
        self.router = DenseLinear(kernels, arena, router.weight, router.bias)
        self._linears = [_pack(kernels, arena, matrices) for matrices in (gate_up, down)]
        self._addresses = list(map(addresses, self._linears))
        self._choice_bias = None if bias is None else dense(bias, torch.float32)
        self._gains = None if router.gains is None else dense(router.gains, torch.float32)
        self.bytes = sum(
            each.bytes for part in self._linears for each in part if isinstance(each, QuantLinear)
        )
        self._mixture = _Mixture(
            self.router.address,
            *map(ctypes.addressof, self._addresses),
            address(self._choice_bias),
            address(self._gains),
            *(routing.top_k, routing.scores == "sigmoid", routing.normalize),
            *(routing.groups, routing.top_groups, ACTIVATIONS[activation], routing.scale),
        )
        self._address = ctypes.addressof(self._mixture)

    def __call__(self, x: Tensor, slots: Tensor | None, /) -> Tensor:
        dtype, x = x.dtype, dense(x, torch.float32)
        slots = None if slots is None else dense(slots, torch.int32)
        tokens, width = x.shape
        assert width == self.router.inputs
        y = empty(tokens, width, torch.float32)
        self._kernels.mix_experts(self._address, x.data_ptr(), address(slots), y.data_ptr(), tokens)
        return dense(y, dtype)


def _pack(kernels: ctypes.CDLL, arena: Arena, matrices: ExpertMatrices) -> list[PackedLinear]:
    biases = [None] * len(matrices.weights) if matrices.bias is None else matrices.bias
    return [
        DenseLinear(kernels, arena, weight, bias)
        if isinstance(weight, Tensor)
        else QuantLinear(kernels, arena, weight, bias)
        for weight, bias in zip(matrices.weights, biases, strict=True)
    ]
