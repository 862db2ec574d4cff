"""Plans a step's attention, and launches its kernels."""

import logging
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import triton
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...base import Attention, Heads, Limits, Ops, Scoring, Spans
from ..chip import Chip
from ..launch import launch
from . import plan as layout
from .kernel import SMALL_TILE, attention_kernel, merge_kernel

if TYPE_CHECKING:
    from .prefill import PrefillKernel

log = logging.getLogger(__name__)

# Steps up to this size are mostly decoding. It is a graph's size, so padding never crosses it.
_DECODING_TOKENS = 256
_FEW_TOKENS = 8  # a graph's size too
_HEAD_BLOCK = 4  # heads that one program merges, unless that would leave the GPU half empty
_COMPARED_VALUES = 2**23  # another order of sums changes about one 16-bit value in 100,000


def _wide_programs(chip: Chip, dims: int) -> tuple[int, dict[str, int]]:
    """How many programs there are, and their options."""
    # A program holds its queries, and a key and a value page for each buffer.
    room = chip.shared_memory // (layout.PAGE * dims * 2)
    buffers = min((room - 1) // 2, 3)
    resident = min(room // (2 * buffers + 1), 2 if dims > 64 else 3)
    # Triton spends every other stage on the block table.
    options = {"TILE": layout.TILE, "num_stages": 2 * buffers - 1, "num_warps": 4, "NARROW": 0}
    return chip.sm_count * resident, options | ({"maxnreg": 168} if resident == 3 else {})


def _latent_programs(chip: Chip, dims: int) -> tuple[int, dict[str, int]]:
    """A tile's sums must fit in registers, and a page takes a third of shared memory."""
    roomy = chip.shared_memory >= 3 * layout.PAGE * dims * 2
    tile, stages, warps = (32, 3, 8) if roomy else (SMALL_TILE.value, 1, 4)
    return chip.sm_count, {"TILE": tile, "num_stages": stages, "num_warps": warps, "NARROW": 0}


def _large_head_programs(chip: Chip, dims: int) -> tuple[int, dict[str, int]]:
    """As for a latent, but keys and values together leave no room to load ahead."""
    programs, options = _latent_programs(chip, dims)
    return programs, options | {"num_stages": 1}


class PagedAttention(Attention):
    def __init__(
        self, ops: Ops, heads: Heads, limits: Limits, causal: bool, chip: Chip, early: bool
    ) -> None:
        super().__init__(ops, heads, limits, causal)
        self._chip, self._early = chip, early
        self._scorings: dict[tuple[int, bool], Scoring] = {}  # one of each kind seen so far
        self._suits_prefill = chip.hopper and heads.dim in (64, 128, 256) and not heads.latent
        self._suits_prefill &= limits.tokens > _DECODING_TOKENS
        self._prefill: PrefillKernel | None = None
        self._dims = max(16, triton.next_power_of_2(heads.value_dim))
        is_large = self._dims > 256
        self._has_tma = chip.has_tma and heads.dim % 8 == 0 and not heads.latent and not is_large
        programs = _large_head_programs if is_large else _wide_programs
        self._wide = (_latent_programs if heads.latent else programs)(chip, self._dims)
        self._tile = self._wide[1]["TILE"]
        # With a warp for each job, there are enough of them to hide each other's loads.
        narrow = {"TILE": layout.NARROW_TILE, "num_stages": 1 + (self._dims <= 64), "num_warps": 1}
        self._narrow = chip.sm_count * 8, narrow | {"NARROW": 1}
        # One warp uses other tensor core instructions, known to give the same bits only on Hopper.
        fits_narrow = self._dims <= 128 and heads.group <= layout.NARROW_TILE
        self._has_narrow = chip.hopper and self._has_tma and fits_narrow
        self._enough_narrow = 4 * chip.sm_count // heads.kv

        def zeros(*shape: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=ops.device)

        self._plan = zeros(layout.plan_capacity(limits, heads.group, self._tile), dtype=torch.int32)
        self._last_keys: Tensor | None = None
        self._tickets = zeros(2, dtype=torch.int32)
        self._parts = [
            zeros(layout.MAX_PARTS, heads.query, width, dtype=torch.float32)
            for width in (self._dims, 2)
        ]

    def compile(self) -> None:
        """On any thread. `prepare` reports what fails."""
        if self._suits_prefill:
            from .prefill import precompile

            precompile(self.heads, self.ops.dtype)

    def prepare(self) -> None:
        """The prefill kernel copies the order of Triton's sums, which Triton does not promise."""
        if not (kernel := self._build_prefill()):
            return
        if all(self._matches(kernel, scoring) for scoring in self._scorings.values()):
            self._prefill = kernel
        else:
            log.warning("Long prompts will be slower: this Triton sums attention in another order.")

    def plan(self, spans: Spans) -> None:
        tokens = len(spans.positions)
        prefill = self._prefill_for(tokens)
        narrow_from = self._enough_narrow if self._launches_narrow(tokens) else None
        tile = prefill.tile(tokens) if prefill else self._tile
        jobs = layout.plan_jobs(
            spans, self.heads.group, tile, self.causal, self.limits.sequences, narrow_from
        )
        self.ops.upload(jobs, self._plan)
        if spans.last_keys is not None:
            if self._last_keys is None:
                self._last_keys = self._plan.new_zeros(self.limits.tokens)
            self.ops.upload(spans.last_keys, self._last_keys)

    def __call__(
        self, queries: Tensor, cache: Tensor, positions: Tensor, scoring: Scoring
    ) -> Tensor:
        result = queries.new_empty(len(queries), self.heads.query * self.heads.value_dim)
        return self.attend_into(result, queries, cache, positions, scoring)

    def attend_into(
        self, result: Tensor, queries: Tensor, cache: Tensor, positions: Tensor, scoring: Scoring
    ) -> Tensor:
        """A float32 `result` shows differences that rounding to 16 bits would hide."""
        heads, bias = self.heads, scoring.bias
        shared = self._plan, self._tickets, result, *self._parts, scoring.sinks
        rotary = heads.dim - heads.value_dim
        self._scorings[scoring.window, scoring.sinks is None] = scoring
        if bias or scoring.soft_cap or cache.element_size() != 2:
            self._suits_prefill = False
        launches = [self._narrow] if self._launches_narrow(len(queries)) else []
        if prefill := self._prefill_for(len(queries)):
            assert self._suits_prefill, "every layer must call before `prepare`"
            buffers = self._last_keys, self._plan, self._tickets, self._parts
            prefill(result, queries, cache, positions, *buffers, scoring)
        else:
            launches.insert(0, self._wide)
        for programs, options in launches:
            if bias and bias.kind == "table" and self._dims > 128:  # its loads need buffers too
                options = options | {"num_stages": min(options["num_stages"], 3)}
            pages = self._pages(cache, scoring, bool(options["NARROW"]))
            launch(
                attention_kernel,
                (programs,),
                *(queries, *pages, positions, self._last_keys, *shared),
                *(scoring.scale, scoring.window or None, bias and bias.values),
                bias.values.shape[1] // 2 if bias and bias.kind == "table" else None,
                KV_HEADS=heads.kv,
                GROUP=heads.group,
                DIM=heads.value_dim,
                DIMS=self._dims,
                ROTARY=rotary,
                ROTARY_DIMS=max(16, triton.next_power_of_2(rotary)),
                CAUSAL=self.causal,
                BIAS=bias and bias.kind,
                SOFT_CAP=scoring.soft_cap or None,
                HAS_TMA=self._has_tma,
                EARLY=self._early,
                **options,
            )
        tokens = min(len(queries), self.limits.sequences)
        head_block = 1 if tokens * heads.query <= 4 * self._chip.sm_count else _HEAD_BLOCK
        grid = tokens, triton.cdiv(heads.query, head_block)
        sizes = heads.query, heads.value_dim, self._dims, _HEAD_BLOCK
        # Left to choose, ptxas saves registers by delaying the loads.
        launch(merge_kernel, grid, *shared, *sizes, self._early, num_warps=1, maxnreg=128)
        return result

    def _pages(self, cache: Tensor, scoring: Scoring, narrow: bool) -> tuple[Any, ...]:
        """The cache as the Triton kernel takes it."""
        pages = cache.view(-1, self.heads.dim)
        if self._has_tma:
            describe = create_ragged_descriptor if narrow else TensorDescriptor.from_tensor
            return describe(pages, [layout.PAGE, self._dims]), None, None
        return pages, None, None

    def _launches_narrow(self, tokens: int) -> bool:
        """For one token, a second kernel would cost more than it saves."""
        return self._has_narrow and tokens > 1

    def _prefill_for(self, tokens: int) -> "PrefillKernel | None":
        """Heads of 256 decode on it too: Triton's build for them spills, and none is narrow."""
        least = _FEW_TOKENS if self._dims == 256 else _DECODING_TOKENS
        return self._prefill if tokens > least else None

    def _build_prefill(self) -> "PrefillKernel | None":
        if not (self._suits_prefill and self._scorings):
            return None
        try:
            from .prefill import PrefillKernel

            ops = self.ops
            return PrefillKernel(self.heads, self.causal, self._chip, ops.device, ops.dtype)
        except (ImportError, RuntimeError) as error:
            log.warning("Long prompts will be slower, for lack of a working NVRTC: %s", error)
            return None

    def _matches(self, kernel: "PrefillKernel", scoring: Scoring) -> bool:
        """On copies of a chunk that spans three segments, each with queries of its own."""
        heads, device, dtype = self.heads, self.ops.device, self.ops.dtype
        keys, count = 2 * layout.SEGMENT + 100, _DECODING_TOKENS + 1
        copies = triton.cdiv(_COMPARED_VALUES, count * heads.query * heads.dim)
        blocks = triton.cdiv(keys, layout.PAGE)
        positions = np.tile(np.arange(keys - count, keys, dtype=np.int32), copies)
        spans = Spans(
            np.arange(copies + 1, dtype=np.int32) * count,
            positions,
            np.full(copies, keys, np.int32),
            np.tile(np.arange(blocks, dtype=np.int32), (copies, 1)),
            last_keys=None if self._last_keys is None else positions,
        )
        queries = torch.randn(len(positions), heads.query * heads.dim, dtype=dtype, device=device)
        cache = torch.randn(blocks, 2, heads.kv, layout.PAGE, heads.dim, dtype=dtype, device=device)
        limits, results = Limits(len(positions), copies, keys), []
        trial = PagedAttention(self.ops, heads, limits, self.causal, self._chip, self._early)
        on_device = self.ops.upload(positions)
        for prefill in None, kernel:
            trial._prefill = prefill
            trial.plan(spans)
            results.append(trial(queries, cache, on_device, scoring))
        return torch.equal(*results)
