"""What a back end is given to build a mixture of experts, and what it must compute."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from torch import Tensor

from .quantized import Quantized

# gpt-oss's activation: with gate = min(gate, LIMIT) and up clamped to +-LIMIT,
# gate * sigmoid(ALPHA * gate) * (up + 1).
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0
ExpertActivation = Literal["silu", "gelu", "gelu_tanh", "relu", "clamped_swiglu"]


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How a token picks its experts, all in float32. Ties go to the lower index.

    softmax: the `top_k` highest logits, weighted by their softmax over all experts.
    sigmoid: the `top_k` highest of sigmoid + `choice_bias`, weighted by their sigmoid alone. They
    come from the `top_groups` groups of neighbouring experts whose two best add up to the most.
    """

    top_k: int
    scores: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True  # the chosen weights sum to 1, before `scale`
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1


@dataclass(frozen=True)
class Router:
    routing: Routing
    weight: Tensor  # [expert, input]
    bias: Tensor | None = None  # float32, added to the logits
    choice_bias: Tensor | None = None  # float32
    gains: Tensor | None = None  # float32: each expert's own factor, applied with `scale`


@dataclass(frozen=True)
class ExpertMatrices:
    """One matmul of every expert. Quantized ones are of one kind, but may differ in act-order."""

    weights: Tensor | Sequence[Quantized]  # [expert, output, input]
    bias: Tensor | None = None  # [expert, output]


class Experts(Protocol):
    bytes: int  # of quantized weights, once they are packed

    def __call__(self, x: Tensor, slots: Tensor | None, /) -> Tensor:
        """The weighted sum of each token's experts, in float32 and in an order of its own.

        A token whose slot is -1 is padding: it is routed nowhere, and its result is arbitrary.
        """
