"""Finds the token counts at which cuBLASLt, without split-K, can stand in for Triton."""

from collections.abc import Sequence
from itertools import combinations
from math import inf

import torch
import torch.nn.functional as F
from torch import Tensor

_TIMED_TOKENS, _TRIALS = 512, 30


def usable_token_counts(
    x: Tensor, weight: Tensor, bias: Tensor | None, wanted: Tensor, token_counts: Sequence[int]
) -> set[int]:
    """It does not promise the same bits, so it must show them on repeats of the rows of `x`.

    Where it would rather split, it may also pick a kernel that is ten times too slow. That shows
    as fewer tokens taking much longer than more. Call `forbid_split_sums` first.
    """

    def repeated(tensor: Tensor, rows: int) -> Tensor:
        return tensor[torch.arange(rows, device=x.device) % len(x)]

    matched = {
        n for n in token_counts if F.linear(repeated(x, n), weight, bias).equal(repeated(wanted, n))
    }
    times = {rows: inf for rows in matched if rows <= _TIMED_TOKENS}
    slow = set(times)
    for trial in range(_TRIALS):  # a stall, or another process on the GPU, only ever adds time
        for rows in list(times) if trial < 2 else slow:
            times[rows] = min(times[rows], _milliseconds(repeated(x, rows), weight, bias))
        slow = {n for n, more in combinations(sorted(times), 2) if times[n] > 2 * times[more]}
    return matched - slow


def forbid_split_sums() -> None:
    if torch.backends.cuda.preferred_blas_library() != torch._C._BlasBackend.Cublaslt:
        torch.backends.cuda.preferred_blas_library("cublaslt")
    matmul, no_split_k = torch.backends.cuda.matmul, (False, False)
    matmul.allow_bf16_reduced_precision_reduction = no_split_k
    matmul.allow_fp16_reduced_precision_reduction = no_split_k


def _milliseconds(x: Tensor, weight: Tensor, bias: Tensor | None) -> float:
    """Of several calls, so that the wait for the first one's launch counts for little."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(4):
        F.linear(x, weight, bias)
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))
