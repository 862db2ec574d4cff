"""Sampling and logprobs, a row at a time, by sorting."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...protocol import NO_TOKEN
from ..base import DRAW, LOWEST_LOGPROB

Floats = NDArray[np.float64]
Words = NDArray[np.uint32]


def sample(logits: Tensor, draws: Tensor) -> Tensor:
    settings = draws.contiguous().cpu().numpy().view(DRAW)[:, 0]
    rows = logits.float().cpu().numpy()
    tokens = [_draw(row, draw) for row, draw in zip(rows, settings, strict=True)]
    return torch.tensor(tokens, dtype=torch.int32, device=logits.device)


def _draw(logits: NDArray[np.float32], draw: np.void) -> int:
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        return NO_TOKEN
    if draw["temperature"] == 0:
        return best
    tokens, scores = _truncate(logits, draw)
    return int(tokens[(scores + _gumbel(draw, tokens.astype(np.uint32))).argmax()])


def truncate(scores: Tensor, draws: Tensor) -> None:
    settings = draws.contiguous().cpu().numpy().view(DRAW)[:, 0]
    for row, draw in zip(scores, settings, strict=True):
        logits, result = row.cpu().numpy(), np.full(len(row), LOWEST_LOGPROB, np.float32)
        if np.isfinite(logits.max()):
            tokens, kept = _truncate(logits, draw)
            result[tokens] = kept.clip(min=LOWEST_LOGPROB)
        row.copy_(torch.from_numpy(result))


def _truncate(logits: NDArray[np.float32], draw: np.void) -> tuple[NDArray[np.intp], Floats]:
    """The tokens that pass the filters, and their scores."""
    tokens = np.flatnonzero(logits > -np.inf)
    scores = (logits[tokens].astype(np.float64) - logits.max()) / draw["temperature"]

    def keep(kept: NDArray[np.bool_]) -> tuple[NDArray[np.intp], Floats]:
        return tokens[kept], scores[kept]

    if 0 < draw["top_k"] < len(tokens):
        tokens, scores = keep(scores >= np.partition(scores, -draw["top_k"])[-draw["top_k"]])
    if draw["top_p"] < 1:
        tokens, scores = keep(_nucleus(scores, np.exp(scores), draw["top_p"]))
    if draw["min_p"] > 0:
        tokens, scores = keep(scores >= np.log(draw["min_p"]))
    if draw["typical_p"] < 1:
        weights = np.exp(scores)
        surprise = np.abs(scores - np.average(scores, weights=weights))
        tokens, scores = keep(_nucleus(-surprise, weights, draw["typical_p"]))
    return tokens, scores


def _nucleus(merit: Floats, weights: Floats, share: float) -> NDArray[np.bool_]:
    """The fewest tokens, best merit first, that hold this share of the weight."""
    order = np.argsort(-merit)
    running = weights[order].cumsum()
    kept: NDArray[np.bool_] = merit >= merit[order[running.searchsorted(share * running[-1])]]
    return kept


def _gumbel(draw: np.void, tokens: Words) -> Floats:
    """Noise that depends on nothing but the key, the position and the token."""
    low, high, position = (
        np.array([draw[name]]).view(np.uint32) for name in ("key_low", "key_high", "position")
    )
    first = _scramble(_scramble(position) ^ low)
    second = _scramble(_scramble(~position) ^ high)
    uniform = (_scramble(_scramble(tokens + first) ^ second) + 0.5) / 2**32
    noise: Floats = -np.log(-np.log1p(-uniform))
    return noise


def _scramble(x: Words) -> Words:
    """A 32-bit mixer, with the multipliers of MurmurHash3's finalizer."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    x ^= x >> 16
    return x


def logprobs(logits: Tensor, tokens: Tensor, top: int, limit: int) -> tuple[Tensor, Tensor]:
    values = logits.new_empty(len(logits), 1 + top, dtype=torch.float32)
    ids = logits.new_empty(len(logits), 1 + top, dtype=torch.int32)
    for index, row in enumerate(logits):
        scores = row.float().log_softmax(0).nan_to_num(LOWEST_LOGPROB).clamp(min=LOWEST_LOGPROB)
        values[index, 0] = scores[tokens[index]]
        ids[index, 0] = 1 + (row[:limit] > row[tokens[index]]).count_nonzero()
        if top:
            ranked = row[:limit].nan_to_num(-torch.inf)
            finalists = (ranked >= ranked.topk(top).values[-1]).nonzero()[:, 0]
            best = finalists[ranked[finalists].argsort(descending=True, stable=True)[:top]]
            values[index, 1:], ids[index, 1:] = scores[best], best
    return values, ids
