"""A mixture of experts, one expert at a time. A token's experts are summed by their index."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...sharding.layers import Linear
from ..experts import ExpertMatrices, Router
from .linear import TiledLinear
from .packed_linear import PackedLinear


class ReferenceExperts:
    def __init__(
        self,
        router: Router,
        gate_up: ExpertMatrices,
        down: ExpertMatrices,
        activate: Callable[[Tensor], Tensor],
    ) -> None:
        self._router, self._activate = router, activate
        self._logits = TiledLinear(router.weight.float(), router.bias)
        self._gate_up, self._down = _linears(gate_up), _linears(down)
        linears = self._gate_up + self._down
        self.bytes = sum(linear.bytes for linear in linears if isinstance(linear, PackedLinear))

    def __call__(self, x: Tensor, slots: Tensor | None) -> Tensor:
        chosen, weights = route(self._logits(x.float()), self._router)
        if slots is not None:
            chosen = chosen.masked_fill(slots[:, None] < 0, -1)
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in chosen[chosen >= 0].unique().tolist():
            tokens, places = (chosen == expert).nonzero(as_tuple=True)
            y = self._down[expert](self._activate(self._gate_up[expert](x[tokens])))
            total[tokens] += y.float() * weights[tokens, places, None]
        return total.to(x.dtype)


def route(logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    """Each token's experts, the best first, and their weights."""
    routing = router.routing
    if routing.scores == "softmax":
        scores, merits = logits.softmax(1), logits
    else:
        scores = 1 / (-logits).exp_().add_(1)
        merits = scores if router.choice_bias is None else scores + router.choice_bias
    if routing.top_groups < routing.groups:
        grouped = merits.unflatten(1, (routing.groups, -1))
        losers = _ranking(grouped.topk(2).values.sum(2))[:, routing.top_groups :, None]
        merits = grouped.scatter(1, losers.expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    chosen = _ranking(merits)[:, : routing.top_k]
    weights = scores.gather(1, chosen)
    if routing.normalize:
        weights = weights / (weights.cumsum(1)[:, -1:] + 1e-20)  # cumsum adds in one order
    if router.gains is not None:
        weights = weights * router.gains[chosen]
    return chosen, weights * routing.scale


def _ranking(merits: Tensor) -> Tensor:
    return merits.argsort(dim=1, descending=True, stable=True)


def _linears(matrices: ExpertMatrices) -> list[Linear]:
    biases = [None] * len(matrices.weights) if matrices.bias is None else list(matrices.bias)
    return [
        TiledLinear(weight, bias) if isinstance(weight, Tensor) else PackedLinear(weight, bias)
        for weight, bias in zip(matrices.weights, biases, strict=True)
    ]
