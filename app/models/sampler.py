"""Turns hidden states into tokens and logprobs on the device, without waiting for it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ..protocol import MAX_TOP_LOGPROBS, Logprobs
from .adjust import adjust, has_penalties
from .graphs import Buckets
from .ops.base import DRAW, Ints, Ops
from .rows import Rows

SCORING_ROWS = 256  # prompt logprobs hold this many rows of logits at a time


@dataclass(frozen=True)
class PendingLogprobs:
    """Tensors on their way to the host. Read them once the step has run."""

    values: Tensor
    ids: Tensor
    tops: list[int]  # how many alternatives each row asked for

    def read(self) -> list[Logprobs]:
        rows = zip(self.values.tolist(), self.ids.tolist(), self.tops, strict=True)
        return [Logprobs(values[0], ids[:top], values[1 : top + 1]) for values, ids, top in rows]


class Sampler:
    def __init__(
        self, head: Callable[[Tensor], Tensor], ops: Ops, table: Rows, buckets: Buckets, limit: int
    ) -> None:
        """Only ids below `limit` are real tokens; an embedding may have spare rows."""
        self._head, self._ops, self._table = head, ops, table
        self._buckets, self._limit = buckets, limit

    def sample(
        self, hidden: Tensor, sources: Ints, rows: Ints, lengths: Ints, masks: dict[int, bytes]
    ) -> tuple[Tensor, list[int], PendingLogprobs | None]:
        """Draw, and return the tokens, the indices of those that report logprobs, and theirs."""
        tokens, logits = self.draw(hidden, sources, rows, lengths, masks)
        wanted = [self._table.sampling[row].logprobs for row in rows.tolist()]
        reported = [index for index, top in enumerate(wanted) if top is not None]
        logprobs = None
        if reported:
            picked = self._ops.upload(np.array(reported))
            tops = [top for top in wanted if top is not None]
            logprobs = self._logprobs(logits[picked], tokens[picked].clamp_(min=0), tops)
        return tokens.to("cpu", non_blocking=True), reported, logprobs

    def draw(
        self, hidden: Tensor, sources: Ints, rows: Ints, lengths: Ints, masks: dict[int, bytes]
    ) -> tuple[Tensor, Tensor]:
        """Draw token number `lengths[i]` of row `rows[i]` from `hidden[sources[i]]`.

        The tokens go into the token table. Returns them and their logits, on the device.
        """
        ops, table = self._ops, self._table
        draws = table.draws[rows]
        draws["position"] = lengths
        cells = rows * table.tokens.shape[1] + lengths
        logits, device_cells, device_draws = self._logits(hidden, sources, cells, draws)
        tokens = ops.sample(logits[:, : self._limit], device_draws)

        adjusted = []
        produced = (lengths - table.prompt_lens[rows]).tolist()
        for index, row in enumerate(rows.tolist()):
            s = table.sampling[row]
            if index in masks or s.logit_bias or produced[index] < s.min_tokens or has_penalties(s):
                adjusted.append(index)
        if adjusted:
            # Drawn again from float32 copies. The others never are, so neighbours change no bits.
            picked = ops.upload(np.array(adjusted))
            scores = logits[picked, : self._limit].float()
            own_masks = {place: masks[at] for place, at in enumerate(adjusted) if at in masks}
            adjust(ops, table, scores, rows[adjusted], lengths[adjusted], own_masks)
            tokens[picked] = ops.sample(scores, device_draws[picked])

        table.tokens.view(-1)[device_cells] = tokens.clamp(min=0)
        return tokens, logits

    def score(
        self, hidden: Tensor, source: int, row: int, start: int, end: int
    ) -> list[PendingLogprobs]:
        """Logprobs of a row's tokens from `start` to `end`; `hidden[source]` predicts the first."""
        pieces, top = [], self._table.sampling[row].logprobs or 0
        for low in range(start, end, SCORING_ROWS):
            positions = np.arange(low, min(low + SCORING_ROWS, end), dtype=np.int32)
            cells = row * self._table.tokens.shape[1] + positions
            logits, device_cells, _ = self._logits(hidden, source - start + positions, cells)
            tokens = self._table.tokens.view(-1)[device_cells]
            pieces.append(self._logprobs(logits, tokens, [top] * len(cells)))
        return pieces

    def _logits(
        self, hidden: Tensor, sources: Ints, cells: Ints, draws: np.ndarray | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Run the head. The step's other small arrays share the upload, and come back too."""
        count, size = len(sources), self._buckets.round_up(len(sources))
        settings = np.zeros(0, np.int32) if draws is None else draws.view(np.int32)
        padding = np.zeros(size - count, np.int32)
        staged = self._ops.upload(np.concatenate([settings, cells, sources, padding]))
        device_draws, device_cells, device_sources = staged.split([len(settings), count, size])
        logits = self._head(hidden.index_select(0, device_sources))[:count]
        return logits, device_cells, device_draws.view(-1, DRAW.itemsize // 4)

    def _logprobs(self, logits: Tensor, tokens: Tensor, tops: list[int]) -> PendingLogprobs:
        top = min(max(tops), MAX_TOP_LOGPROBS, self._limit)
        values, ids = self._ops.logprobs(logits, tokens, top, self._limit)
        return PendingLogprobs(
            values.to("cpu", non_blocking=True), ids.to("cpu", non_blocking=True), tops
        )
