"""The operations that model code is written in, and that each back end provides.

Every operation is repeatable: a token's result has the same bits whatever else is in the batch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..sharding.group import Group
from ..sharding.layers import Linear, ParallelVocabulary
from .experts import ExpertActivation, ExpertMatrices, Experts, Router
from .host_copy import host_copy
from .lora import Lora
from .quantized import Quantized
from .recurrent import Recurrence, StateShape

Ints = NDArray[np.int32]
Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]

# One row of settings for `Ops.sample`. Kernels read the columns by position.
DRAW = np.dtype(
    [(name, np.int32) for name in ("key_low", "key_high", "position", "top_k")]
    + [(name, np.float32) for name in ("temperature", "top_p", "min_p", "typical_p")]
)
LOWEST_LOGPROB = -9999.0
FP8 = torch.float8_e4m3fn
_INLINE_BYTES = 2**15  # the driver puts a copy this small in its command queue, and does not wait
_STAGED_BYTES = 2**25


@dataclass(frozen=True)
class Norm:
    """LayerNorm if there is a bias, else RMSNorm."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    # Where there is a residual, the sum is (RMSNorm(x) * inner + residual) * scale.
    inner: Tensor | None = None
    scale: float = 1.0  # needs an `inner`


@dataclass(frozen=True)
class Heads:
    """This rank's attention heads."""

    query: int
    kv: int
    dim: int
    # Latent attention has one KV head, and no values: a key's first `latent` dims serve as them.
    latent: int = 0

    @property
    def value_dim(self) -> int:
        return self.latent or self.dim

    @property
    def group(self) -> int:
        return self.query // self.kv


@dataclass(frozen=True)
class ScoreBias:
    """Added to attention scores after scaling. `values` is float32, with a row for each head.

    alibi: slope * (key position - query position).
    falcon: bf16(slope * bf16(key position)) * scale, as Falcon was trained.
    table: a column for each distance from -reach to reach; farther keys take the nearest one.
    """

    kind: Literal["alibi", "falcon", "table"]
    values: Tensor


@dataclass(frozen=True)
class Scoring:
    """How one layer turns queries and keys into attention weights."""

    scale: float
    window: int = 0  # a query sees only this many keys, its own included; 0 for all
    bias: ScoreBias | None = None
    sinks: Tensor | None = None  # float32: for each head, one more score, whose value is zero
    soft_cap: float = 0.0  # if set, a scaled score becomes cap * tanh(score / cap)
    # An FP8 cache needs them: what its codes are multiplied by, as float32 [key or value, KV head].
    cache_scales: Tensor | None = None


@dataclass(frozen=True)
class Spans:
    """A step's sequences, on the host. Sequence i has tokens cu_seqlens[i] to cu_seqlens[i + 1]."""

    cu_seqlens: Ints
    positions: Ints  # of each token
    key_counts: Ints  # of each sequence, this step's included
    block_tables: Ints  # [sequence, index]; entries past a sequence's keys are arbitrary blocks
    window: int = 0  # if set, so are the blocks that lie before a sequence's window
    # The last key that each token sees, if some see ahead. An Attention gets it always or never.
    last_keys: Ints | None = None

    @property
    def causal_limits(self) -> Ints:
        return self.positions if self.last_keys is None else self.last_keys


@dataclass(frozen=True)
class Limits:
    """The largest step there can be."""

    tokens: int
    sequences: int
    context: int


class QuantizedLinear(Protocol):
    bytes: int  # of the packed weights

    def __call__(self, x: Tensor, /) -> Tensor: ...


class Attention(ABC):
    """Attention over the paged cache. One plan for each step serves all of its layers."""

    def __init__(self, ops: "Ops", heads: Heads, limits: Limits, causal: bool) -> None:
        self.ops, self.heads, self.limits, self.causal = ops, heads, limits, causal

    @abstractmethod
    def plan(self, spans: Spans) -> None: ...

    @abstractmethod
    def __call__(
        self, queries: Tensor, cache: Tensor, positions: Tensor, scoring: Scoring
    ) -> Tensor:
        """[token, head * dim] to [token, head * value_dim]. Padding tokens get anything."""


class Ops(ABC):
    block_size: int
    pads_rows: bool  # matmuls see only the token counts given to `prepare`
    uses_graphs: bool
    widens_weights = False  # `linear` takes 16-bit weights even where `dtype` is wider
    token_tile = 1  # matmuls of many tokens are cheapest at multiples of this

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.cache_dtype = dtype  # or FP8, if that is set before a model is built

    def upload(self, array: NDArray[np.generic], out: Tensor | None = None) -> Tensor:
        """Copy to the device, or to the start of `out`, without waiting for the device."""
        tensor = torch.from_numpy(array)
        if array.nbytes > _INLINE_BYTES and self.device.type == "cuda":
            tensor = tensor.pin_memory()
        if out is None:
            return tensor.to(self.device, non_blocking=True)
        return out[: len(tensor)].copy_(tensor, non_blocking=True)

    def load(self, stored: Tensor | Sequence[Tensor], out: Tensor) -> None:
        """Copy weights from a mapped file to the device. Several tensors are stacked."""
        if self.device.type != "cuda":
            host_copy(stored, out)
            return
        # Many cores fill a pinned piece while the last one travels. The driver would use one.
        rows = max(1, _STAGED_BYTES * len(out) // max(out.nbytes, 1))
        for first in range(0, len(out), rows):
            target = out[first : first + rows]
            staged = torch.empty(target.shape, dtype=out.dtype, pin_memory=True)
            host_copy(stored[first : first + rows], staged)
            target.copy_(staged, non_blocking=True)

    def take(self, table: Tensor, indices: Tensor) -> Tensor:
        return table.index_select(0, indices)

    def put_tokens(self, table: Tensor, cells: Tensor, tokens: Tensor, limit: int) -> None:
        """Clamps them: whatever was drawn, the next step's embedding must find a row for it."""
        table.view(-1)[cells] = tokens.clamp(0, limit - 1)

    @abstractmethod
    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """Build a linear layer from an [output, input] matrix."""

    @abstractmethod
    def quantized_linear(self, matrix: Quantized, bias: Tensor | None) -> QuantizedLinear:
        """Build a linear layer that keeps the matrix packed."""

    def per_head_linear(self, weight: Tensor) -> Linear:
        """From [head, output, input]. It takes any [token, head, input] view, and flattens."""
        raise NotImplementedError

    def experts(
        self,
        router: Router,
        gate_up: ExpertMatrices,
        down: ExpertMatrices,
        activation: ExpertActivation,
    ) -> Experts:
        """Build a mixture of gated MLPs. The outputs of `gate_up` are [all gates | all ups]."""
        raise NotImplementedError

    @abstractmethod
    def lora(self) -> Lora: ...

    def vocabulary(
        self, group: Group, size: int, table: Tensor, head: Linear | None
    ) -> ParallelVocabulary:
        """Without a `head`, the embedding table is the head too."""
        return ParallelVocabulary(
            group, size, partial(self.take, table), head or self.linear(table, None)
        )

    def compile(self, token_counts: Sequence[int], steps: Callable[[], None]) -> None:  # noqa: B027
        """Compile the matmuls for these token counts, and the kernels that `steps` would launch."""

    @abstractmethod
    def prepare(self, token_counts: Sequence[int]) -> None:
        """Get the linear layers built so far ready for these token counts."""

    @abstractmethod
    def norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        """Return norm(x + residual) and x + residual. May overwrite `residual`."""

    def norm_in_place(self, x: Tensor, norm: Norm) -> None:
        """For some columns of a wider tensor."""
        x.copy_(self.norm(x.contiguous(), None, norm)[0])

    def gate(self, x: Tensor, gates: Tensor) -> Tensor:
        """x * sigmoid(gates), which may be some columns of a wider tensor. May overwrite x."""
        return (x / gates.float().neg().exp_().add_(1)).to(x.dtype)

    def gated_sum(self, weight: Tensor) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """Build (total, term, x) -> total + term * sigmoid(x @ weight.T), for a weight of one row.

        It may overwrite `total`.
        """
        linear = self.linear(weight, None)
        return lambda total, term, x: total.add_(self.gate(term, linear(x)))

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        """cap * tanh(logits / cap). May overwrite them."""
        return logits.float().div_(cap).tanh_().mul_(cap).to(logits.dtype)

    @abstractmethod
    def activate(self, x: Tensor, activation: Activation, gated: bool) -> Tensor:
        """If gated, x is [gate | up], and the result is activation(gate) * up."""

    def activated(self, linear: Linear, activation: Activation, gated: bool) -> Linear:
        """`linear` and then `activate`, which a back end may run as one kernel."""
        return lambda x: self.activate(linear(x), activation, gated)

    @abstractmethod
    def rotate_and_cache(
        self,
        qkv: Tensor,
        cache: Tensor,
        positions: Tensor,
        slots: Tensor,
        rope: Tensor | None = None,
        qk_norms: tuple[Norm, Norm] | None = None,
        value_norm: bool = False,
        query_gains: Tensor | None = None,
        cache_scales: Tensor | None = None,
    ) -> Tensor:
        """Normalize and rotate [Q | K | V], cache K and V unless the slot is -1, and return Q.

        `qkv` may be some columns of a wider tensor, and is only Q if `cache` is a view of no heads.
        `value_norm` adds a norm without weights to `qk_norms`. `query_gains` is float32, and has
        a factor for each position.

        Values that are not finite are cached as zero: a later owner of the block multiplies
        them by zero, and must not get NaN. An FP8 cache gets K and V over the `cache_scales` of
        `Scoring`, and there only NaN becomes zero: what is too large saturates.
        """

    def rotate_and_cache_latent(
        self,
        absorbed: Tensor,
        queries: Tensor,
        kv: Tensor,
        cache: Tensor,
        positions: Tensor,
        slots: Tensor,
        rope: Tensor,
        norm: Norm,
        interleaved: bool,
    ) -> Tensor:
        """The same for latent attention. Each head's query becomes [absorbed | rotated].

        `absorbed` is [token, head * latent], and `queries` a [token, head, rotary] view. `kv` is a
        [token, latent | rotary] view, and is cached with its latent normalized. If `interleaved`,
        neighbouring dims turn together, else those that lie half of the rotary dims apart.
        """
        raise NotImplementedError

    @abstractmethod
    def attention(self, heads: Heads, limits: Limits, causal: bool = True) -> Attention: ...

    @abstractmethod
    def recurrence(self, shape: StateShape) -> Recurrence: ...

    @abstractmethod
    def sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        """Pick a token for each row by Gumbel-max, or NO_TOKEN. `draws` holds DRAW rows as int32.

        The filters apply in the order top-k, top-p, min-p, typical-p, and each keeps ties.
        """

    @abstractmethod
    def truncate(self, scores: Tensor, draws: Tensor, tokens: Tensor) -> None:
        """Turn float32 logits, in place, into the scores from which `sample` drew these tokens.

        They are divided by the temperature, which is above 0, and are at most 0. What a filter
        leaves out gets LOWEST_LOGPROB.
        """

    @abstractmethod
    def logprobs(
        self, logits: Tensor, tokens: Tensor, top: int, limit: int
    ) -> tuple[Tensor, Tensor]:
        """Return [row, 1 + top] twice: the given token's logprob and rank, then the top tokens'.

        Those have their ids in place of a rank, and equals are listed by id. Only ids below `limit`
        count for either.
        """
