"""Chooses, for each token count, the fastest of the matmuls that give the same bits.

The definitions are `dense_matmul` and `PackedMatmul`. The streamed kernels are faster on few
tokens. On more, cuBLASLt and the gated kernel are for dense weights, and the tiled kernel for
packed ones. Each is used only for the shapes and token counts on which it matched at start-up.
"""

import logging
from collections.abc import Hashable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from ....sharding.layers import Linear
from ...base import Activation
from ...findings import remembered
from ..chip import Chip
from ..elementwise import activate
from .cublas import forbid_split_sums, usable_token_counts
from .dense import FEW_TOKENS, Tile, dense_matmul
from .packed import PackedMatmul

if TYPE_CHECKING:
    from .gated import GatedMatmul
    from .streamed import StreamedMatmuls
    from .tiled import TiledMatmuls

log = logging.getLogger(__name__)

# Few tokens are bound by memory, so what counts is how many loads are in flight.
_FEW_TOKENS_TILE = Tile(FEW_TOKENS, 64, 128, 8, 4)
_SOME_TOKENS_TILE = Tile(64, 64, 128, 3, 4)
_MANY_TOKENS_TILE = Tile(128, 128, 64, 3, 8)
_SOME_TOKENS = 2 * _SOME_TOKENS_TILE.rows


@dataclass
class _Shape:
    weight: Tensor  # any one of this shape
    bias: Tensor | None
    few_tokens_tile: Tile
    max_tokens: int = 0  # the most seen so far
    cublas_token_counts: set[int] = field(default_factory=set)
    streamed: "StreamedMatmuls | None" = None
    activations: set[tuple[Activation, bool]] = field(default_factory=set)
    gated: "dict[Activation, GatedMatmul]" = field(default_factory=dict)


@dataclass(frozen=True)
class DenseLinear:
    weight: Tensor
    bias: Tensor | None
    shape: _Shape

    def __call__(
        self, x: Tensor, activation: Activation | None = None, gated: bool = False
    ) -> Tensor:
        tokens, shape = len(x), self.shape
        if activation and tokens > _SOME_TOKENS_TILE.rows:
            if gated and (fused := shape.gated.get(activation)) and fused.takes(tokens):
                return fused(x, self.weight)
            return activate(self(x), activation, gated)
        if not activation and tokens in shape.cublas_token_counts:
            return F.linear(x, self.weight, self.bias)
        if tokens <= FEW_TOKENS and shape.streamed:
            return shape.streamed(x, self.weight, self.bias, activation, gated)
        shape.max_tokens = max(shape.max_tokens, tokens)
        tile = _SOME_TOKENS_TILE if tokens <= _SOME_TOKENS else _MANY_TOKENS_TILE
        tile = shape.few_tokens_tile if tokens <= FEW_TOKENS else tile
        return dense_matmul(x, self.weight, self.bias, tile, activation, gated)


@dataclass
class PackedLinear:
    matrix: PackedMatmul
    bytes: int
    streamed: "StreamedMatmuls | None" = None
    tiled: "TiledMatmuls | None" = None
    activations: set[tuple[Activation, bool]] = field(default_factory=set)

    def __call__(
        self, x: Tensor, activation: Activation | None = None, gated: bool = False
    ) -> Tensor:
        if len(x) <= FEW_TOKENS and self.streamed:
            return self.streamed.packed(x, self.matrix, activation, gated)
        if len(x) > FEW_TOKENS and self.tiled and self.tiled.takes(len(x)):
            return self.tiled(x, self.matrix, activation, gated)
        return activate(self.matrix(x), activation, gated) if activation else self.matrix(x)


class Dispatcher:
    def __init__(self, chip: Chip, device: torch.device, dtype: torch.dtype) -> None:
        self._chip, self._device, self._dtype = chip, device, dtype
        self._few_tokens_tile = _FEW_TOKENS_TILE.fitted(chip)
        self._shapes: dict[tuple[torch.Size, bool], _Shape] = {}
        self._packed: dict[Hashable, list[PackedLinear]] = {}
        self._activations: set[Activation] = set()

    def build(self, weight: Tensor, bias: Tensor | None) -> DenseLinear:
        fresh = _Shape(weight, bias, self._few_tokens_tile)
        return DenseLinear(
            weight, bias, self._shapes.setdefault((weight.shape, bias is None), fresh)
        )

    def build_packed(self, matrix: PackedMatmul) -> PackedLinear:
        linear = PackedLinear(matrix, matrix.bytes)
        self._packed.setdefault(matrix.variant(FEW_TOKENS), []).append(linear)
        return linear

    def activated(
        self, linear: DenseLinear | PackedLinear, activation: Activation, gated: bool
    ) -> Linear:
        self._activations.add(activation)
        if isinstance(linear, DenseLinear):
            linear.shape.activations.add((activation, gated))
        else:
            linear.activations.add((activation, gated))
        return lambda x: linear(x, activation, gated)

    def precompile(self, token_counts: Sequence[int], pool: Executor) -> None:
        """Start on the kernels that need no GPU to compile. `prepare` reports what fails."""
        for shape in self._shapes.values():
            for fused, samples in self._gated(shape, token_counts).values():
                fused.precompile(samples, pool)

    def compile(self, token_counts: Sequence[int]) -> None:
        """Call every kernel that these token counts can need."""
        counts = {min(tokens, _SOME_TOKENS + 1) for tokens in token_counts}
        for shape in self._shapes.values():
            linear = DenseLinear(shape.weight, shape.bias, shape)
            for tokens in counts:
                for activation, gated in (None, False), *shape.activations:
                    linear(shape.weight.new_empty(tokens, shape.weight.shape[1]), activation, gated)
        self._tabulate()
        self._tiled(token_counts)

    def prepare(self, token_counts: Sequence[int]) -> None:
        self._tabulate()
        for shape in self._shapes.values():
            self._prepare_dense(shape, token_counts)
        for key, alike in self._packed.items():
            if self._streams(alike[0].matrix, key):
                for linear in alike:
                    linear.streamed = self._streamed
        for key, tiled in self._tiled(token_counts).items():
            alike = self._packed[key]
            fused = sorted({pair for linear in alike for pair in linear.activations})
            trials = partial(self._try_tilings, tiled, alike[0].matrix, fused)
            tiled.keep(remembered(f"tiled {key} {fused} {tiled.samples}", trials))
            for linear in alike:
                linear.tiled = tiled

    def _prepare_dense(self, shape: _Shape, token_counts: Sequence[int]) -> None:
        @cache
        def trial() -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
            x, weight, bias = _cancelling_operands(shape)
            return x, weight, bias, dense_matmul(x, weight, bias, shape.few_tokens_tile)

        def streams(streamed: "StreamedMatmuls") -> list[bool]:
            x, weight, bias, wanted = trial()
            return [_matches(partial(streamed, weight=weight, bias=bias), x, wanted)]

        def gates(fused: "GatedMatmul", activation: Activation, samples: list[int]) -> list[bool]:
            x, weight, _, _ = trial()
            x = x * x.shape[1] ** -0.5  # so that the gates lie where the activation bends
            wanted = dense_matmul(x, weight, None, shape.few_tokens_tile, activation, gated=True)
            picks = (torch.randint(len(x), (tokens,), device=x.device) for tokens in samples)
            return [fused(x[rows], weight).equal(wanted[rows]) for rows in picks]

        size, key = shape.weight.shape, f"{self._dtype} {shape.weight.shape} {shape.bias is None}"
        # Once the largest step has run, it is known that the head never sees a whole prompt.
        counts = [n for n in token_counts if FEW_TOKENS < n <= (shape.max_tokens or n)]
        forbid_split_sums()
        shape.cublas_token_counts.update(
            remembered(f"cublas {key} {counts}", lambda: usable_token_counts(*trial(), counts))
        )
        if left := len(set(counts) - shape.cublas_token_counts):
            log.info("Triton runs the %d x %d matmul at %d token counts.", *size, left)
        if (streamed := self._streamed) and streamed.takes(shape.weight):
            matches = all(remembered(f"streamed {key}", partial(streams, streamed)))
            shape.streamed = streamed if matches else None
        for activation, (fused, samples) in self._gated(shape, token_counts).items():
            trials = partial(gates, fused, activation, samples)
            if all(remembered(f"gated {key} {activation} {samples}", trials)):
                shape.gated[activation] = fused
                for tokens in samples:
                    fused.load(tokens)
            else:
                log.info("The %d x %d matmul goes without a fused activation.", *size)

    def _gated(
        self, shape: _Shape, token_counts: Sequence[int]
    ) -> "dict[Activation, tuple[GatedMatmul, list[int]]]":
        """Not yet compared, each with the token counts on which to do so."""
        if shape.bias is not None or not self._streamed:
            return {}
        from .gated import GatedMatmul

        size, counts = shape.weight.shape, [n for n in token_counts if n > _SOME_TOKENS_TILE.rows]
        return {
            activation: (fused, samples)
            for activation, gated in shape.activations
            if gated and GatedMatmul.suits(size, activation)
            for fused in [GatedMatmul(size, activation, self._chip, self._dtype)]
            if (samples := fused.samples(counts))
        }

    def _streams(self, matrix: PackedMatmul, key: Hashable) -> bool:
        if not (streamed := self._streamed) or not streamed.takes_packed(matrix):
            return False

        def trial() -> list[bool]:
            x = torch.randn(FEW_TOKENS, matrix.inputs, dtype=self._dtype, device=self._device)
            return [_matches(partial(streamed.packed, matrix=matrix), x, matrix(x))]

        return all(remembered(f"streamed {key}", trial))

    def _tiled(self, token_counts: Sequence[int]) -> "dict[Hashable, TiledMatmuls]":
        """Compiled, but not yet compared."""
        if not self._packed or not (streamed := self._streamed):
            return {}
        from .builds import compile_all
        from .tiled import TiledMatmuls

        counts = [tokens for tokens in token_counts if tokens > FEW_TOKENS]
        tiled = {
            key: TiledMatmuls(alike[0].matrix, counts, self._chip, self._dtype)
            for key, alike in self._packed.items()
            if streamed.takes_packed(alike[0].matrix)
        }
        compile_all(build for each in tiled.values() for build in each.builds())
        return tiled

    def _try_tilings(
        self, tiled: "TiledMatmuls", matrix: PackedMatmul, fused: list[tuple[Activation, bool]]
    ) -> list[bool]:
        x = torch.randn(FEW_TOKENS, matrix.inputs, dtype=self._dtype, device=self._device)
        plain, matches = matrix(x), []
        wanted = [((None, False), plain), *((pair, activate(plain, *pair)) for pair in fused)]
        for tokens in tiled.samples.values():
            rows = torch.randint(FEW_TOKENS, (tokens,), device=self._device)
            matches.append(all(tiled(x[rows], matrix, *pair).equal(y[rows]) for pair, y in wanted))
        if not all(matches):
            size = matrix.outputs, matrix.inputs
            log.info("The %d x %d matmul goes without the tilings that sum differently.", *size)
        return matches

    def _tabulate(self) -> None:
        if self._streamed:
            for activation in self._activations:
                self._streamed.tabulate(activation, self._device)

    @cached_property
    def _streamed(self) -> "StreamedMatmuls | None":
        if not self._chip.hopper:
            return None
        try:
            from .streamed import StreamedMatmuls

            return StreamedMatmuls(self._chip, self._dtype)
        except (ImportError, RuntimeError) as error:
            log.warning("Matmuls will be slower, for lack of a working NVRTC: %s", error)
            return None


def _matches(streamed: Linear, x: Tensor, wanted: Tensor) -> bool:
    if all(streamed(x[:n]).equal(wanted[:n]) for n in (1, FEW_TOKENS)):
        return True
    log.info("Triton runs the %d x %d matmul on small batches.", wanted.shape[1], x.shape[1])
    return False


def _cancelling_operands(shape: _Shape) -> tuple[Tensor, Tensor, Tensor | None]:
    """Half of the outputs sum terms that cancel, so all that is left of them is the rounding."""
    weight = torch.randn_like(shape.weight)
    outputs, inputs = weight.shape
    x, half = weight.new_empty(FEW_TOKENS, inputs).normal_(), inputs // 2
    x[:, half : 2 * half], weight[::2, half : 2 * half] = x[:, :half], -weight[::2, :half]
    bias = None
    if shape.bias is not None:
        bias = weight.new_empty(outputs).normal_()
        bias[::2] = 0
    return x, weight, bias
