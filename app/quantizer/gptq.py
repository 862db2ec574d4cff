"""GPTQ (Frantar et al., 2022): round one input at a time, and let the rest make up for it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..loading.quant.integers import KINDS
from ..ops.quantized import Quantized, even_groups

DAMPING = 0.01
_BLOCK = 128  # inputs whose errors are passed on together
_SHRINKS = [1 - step / 25 for step in range(11)]


def gptq(weight: Tensor, hessian: Tensor, bits: int, group_size: int) -> Quantized:
    """`hessian` is the sum of x x^T over the layer's inputs.

    The most active inputs go first. The scales are fixed beforehand, so the groups stay in order
    and no server has to permute its inputs.
    """
    inputs, zero = weight.shape[1], 2 ** (bits - 1)
    groups = even_groups(inputs, group_size, weight.device)
    activity = hessian.diagonal() + DAMPING * hessian.diagonal().mean().clamp(min=1e-20)
    scales = _best_scales(weight, activity, zero, group_size)
    order = activity.argsort(descending=True, stable=True)
    spread = _inverse_factor(hessian[order][:, order])

    columns, steps, group_of = weight.T[order], scales.T.contiguous(), groups[order].tolist()
    codes = torch.empty(columns.shape, dtype=torch.uint8, device=weight.device)
    for start in range(0, inputs, _BLOCK):
        stop = min(start + _BLOCK, inputs)
        for at in range(start, stop):
            column, step = columns[at], steps[group_of[at]]
            levels = _levels(column, step, zero)
            codes[at] = levels + zero
            column.sub_(levels * step).div_(spread[at, at])  # it holds its error from here on
            columns[at + 1 : stop].addr_(spread[at, at + 1 : stop], column, alpha=-1)
        columns[stop:].addmm_(spread[start:stop, stop:].T, columns[start:stop], alpha=-1)
    zeros = torch.full_like(scales, zero, dtype=torch.uint8)
    return Quantized(KINDS[bits], codes[order.argsort()].T.contiguous(), scales, zeros, groups)


def _levels(values: Tensor, scales: Tensor, zero: int) -> Tensor:
    return (values / scales).round_().clamp_(-zero, zero - 1)


def _best_scales(weight: Tensor, activity: Tensor, zero: int, group_size: int) -> Tensor:
    """Clipping a group's largest weights can cost less than the finer steps gain."""
    padding = 0, -weight.shape[1] % group_size
    groups = F.pad(weight, padding).reshape(len(weight), -1, group_size)
    importance = F.pad(activity, padding).view(-1, group_size)
    widest = groups.abs().amax(2, keepdim=True) / (zero - 0.5)
    best, least = widest, torch.full_like(widest, torch.inf)
    for shrink in _SHRINKS:
        scales = (widest * shrink).half().float().clamp(min=2**-24)  # as they are stored
        errors = _levels(groups, scales, zero).mul_(scales).sub_(groups).square_()
        loss = errors.mul_(importance).sum(2, keepdim=True)
        best, least = torch.where(loss < least, scales, best), torch.minimum(loss, least)
    return best[:, :, 0]


def _inverse_factor(hessian: Tensor) -> Tensor:
    """The upper Cholesky factor of the inverse, damped until there is one. Changes `hessian`."""
    hessian /= hessian.diagonal().mean().clamp(min=1e-20)
    damping = DAMPING
    while True:
        hessian.diagonal().add_(damping)
        # Factoring it in reverse order gives H = U U^T, so that no full inverse is needed.
        lower, failed = torch.linalg.cholesky_ex(hessian.flip(0, 1))
        if not failed:
            identity = torch.eye(len(hessian), device=hessian.device)
            factor: Tensor = torch.linalg.solve_triangular(lower.flip(0, 1), identity, upper=True)
            return factor.contiguous()
        damping *= 10
