"""Turns hidden states into tokens and logprobs on the device, without waiting for it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..ops.base import DRAW, Ints, Ops
from ..protocol import MAX_TOP_LOGPROBS, Logprobs
from .adjust import adjust
from .graphs import Buckets, Graphs, aligned
from .tables import NO_LOGPROBS, SequenceTable

SCORED_TOKENS = 256  # prompt logprobs hold this many tokens' logits at a time
_DRAW_FIELDS, _POSITION = DRAW.itemsize // 4, list(DRAW.fields or ()).index("position")


class Draws(NamedTuple):
    """Draw i is the token at `positions[i]` of `seq_indices[i]`, from hidden state `sources[i]`."""

    sources: Ints
    seq_indices: Ints
    positions: Ints
    masks: dict[int, bytes]


@dataclass(frozen=True)
class PendingLogprobs:
    """Tensors on their way to the host. Read them once the step has run."""

    values: Tensor
    ids: Tensor  # after the token's own rank
    tops: list[int]  # how many alternatives each row asked for

    def read(self) -> list[Logprobs]:
        rows = zip(self.values.tolist(), self.ids.tolist(), self.tops, strict=True)
        return [Logprobs(v[0], ids[1 : top + 1], v[1 : top + 1], ids[0]) for v, ids, top in rows]


class _Adjusted(NamedTuple):
    """The draws whose logits were changed first, and their float32 logits."""

    indices: Tensor
    scores: Tensor


class Sampler:
    def __init__(
        self,
        head: Callable[[Tensor], Tensor],
        ops: Ops,
        table: SequenceTable,
        buckets: Buckets,
        limit: int,
        plan_head: Callable[[Ints], None] | None = None,
    ) -> None:
        """Only ids below `limit` are real tokens; an embedding may have spare rows.

        `plan_head` is told which hidden states the head gets next.
        """
        self.processed_logprobs = False  # of what tokens are drawn from, and not the model's own
        self.shifts: Tensor | None = None  # on the device: they add to the sources and positions
        self._plan_head = plan_head
        self._head, self._ops, self._table = head, ops, table
        self._buckets, self._limit = buckets, limit
        room = (_DRAW_FIELDS + 2) * aligned(buckets.largest)
        self._inputs = torch.zeros(room, dtype=torch.int32, device=ops.device)
        self._graphs = Graphs()

    def capture(self, hidden: Tensor) -> None:
        """From now on, hidden states must lie at the start of this tensor."""
        list(self._graphs.capture(partial(self._run, hidden), self._buckets.sizes))

    def sample(
        self, hidden: Tensor, wanted: Draws
    ) -> tuple[Tensor, list[int], PendingLogprobs | None]:
        """Draw, and return the tokens, the indices of those that report logprobs, and theirs."""
        tokens, logits, adjusted = self._draw(hidden, wanted)
        asked = self._table.top_logprobs[wanted.seq_indices]
        reported = (asked != NO_LOGPROBS).nonzero()[0].tolist()
        logprobs = None
        if reported:
            picked = self._ops.upload(np.array(reported))
            drawn = tokens[picked].clamp_(min=0)
            if self.processed_logprobs:
                scores = logits[:, : self._limit].float()
                if adjusted:
                    scores[adjusted.indices] = adjusted.scores
                scores = scores.index_select(0, picked)
                self._truncate(scores, wanted.seq_indices[reported], drawn)
            else:
                scores = logits.index_select(0, picked)
            logprobs = self._logprobs(scores, drawn, asked[reported].tolist())
        return tokens.to("cpu", non_blocking=True), reported, logprobs

    def draw(self, hidden: Tensor, wanted: Draws) -> tuple[Tensor, Tensor]:
        """The tokens go into the token table. Returns them and their logits, on the device."""
        return self._draw(hidden, wanted)[:2]

    def _draw(self, hidden: Tensor, wanted: Draws) -> tuple[Tensor, Tensor, _Adjusted | None]:
        sources, seq_indices, lengths, masks = wanted
        ops, table = self._ops, self._table
        draws = table.draws[seq_indices]
        draws["position"] = lengths
        cells = seq_indices * table.tokens.shape[1] + lengths
        needs_adjusting = lengths < table.adjusted_until[seq_indices]
        if masks:
            needs_adjusting[[at for at in masks if at < len(sources)]] = True
        adjusted = needs_adjusting.nonzero()[0]
        if not len(adjusted):
            return *self._launch(hidden, sources, cells, draws), None

        later_draws, later_cells = self._upload(draws[adjusted]), ops.upload(cells[adjusted])
        # Their first draws are cheap, and must not replace the drafts that penalties will count.
        draws["temperature"][adjusted], cells[adjusted] = 0, table.spare_cell
        tokens, logits = self._launch(hidden, sources, cells, draws)
        # Drawn again from float32 copies. The others never are, so neighbours change no bits.
        picked = ops.upload(adjusted)
        scores = logits[:, : self._limit].index_select(0, picked).float()
        own_masks = {n: masks[at] for n, at in enumerate(adjusted.tolist()) if at in masks}
        ends = later_draws[:, _POSITION]
        if self.shifts is not None:
            ends += (shifts := self.shifts[picked])
            later_cells += shifts
        adjust(ops, table, scores, seq_indices[adjusted], lengths[adjusted], ends, own_masks)
        drawn = ops.sample(scores, later_draws)
        tokens[picked] = drawn
        self._store(drawn, later_cells)
        return tokens, logits, _Adjusted(picked, scores)

    def score(
        self, hidden: Tensor, source: int, seq_index: int, start: int, end: int
    ) -> list[PendingLogprobs]:
        """Logprobs of the tokens from `start` to `end`; `hidden[source]` predicts the first."""
        pieces, top = [], self._table.sampling[seq_index].logprobs or 0
        for low in range(start, end, SCORED_TOKENS):
            positions = np.arange(low, min(low + SCORED_TOKENS, end), dtype=np.int32)
            nowhere = np.full_like(positions, self._table.spare_cell)
            greedy = np.zeros(len(positions), DRAW)
            _, logits = self._launch(hidden, source - start + positions, nowhere, greedy)
            tokens = self._table.tokens[seq_index, low : low + len(positions)].clone()
            pieces.append(self._logprobs(logits, tokens, [top] * len(positions)))
        return pieces

    def _launch(
        self, hidden: Tensor, sources: Ints, cells: Ints, draws: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        count, size = len(sources), self._buckets.round_up(len(sources))
        inputs = np.zeros((_DRAW_FIELDS + 2, aligned(size)), np.int32)
        inputs.ravel()[: _DRAW_FIELDS * count] = draws.view(np.int32)
        inputs[-2:, :count] = cells, sources
        inputs[-2, count:] = self._table.spare_cell
        self._ops.upload(inputs.ravel(), self._inputs)
        if self._plan_head:
            self._plan_head(sources)
        tokens, logits = self._graphs.replay(size) or self._run(hidden, size)
        return (tokens, logits) if count == size else (tokens[:count], logits[:count])

    def _run(self, hidden: Tensor, size: int) -> list[Tensor]:
        inputs = self._inputs[: (_DRAW_FIELDS + 2) * aligned(size)].view(_DRAW_FIELDS + 2, -1)
        draws, (cells, sources) = inputs[:-2].view(-1, _DRAW_FIELDS)[:size], inputs[-2:, :size]
        if self.shifts is not None:
            draws[:, _POSITION].add_(self.shifts[:size])
            inputs[-2:, :size].add_(self.shifts[:size])
        logits = self._head(self._ops.take(hidden, sources))
        tokens = self._ops.sample(logits[:, : self._limit], draws)
        self._store(tokens, cells)
        return [tokens, logits]

    def _truncate(self, scores: Tensor, seq_indices: Ints, drawn: Tensor) -> None:
        draws = self._table.draws[seq_indices]
        draws["temperature"][draws["temperature"] == 0] = 1  # as vLLM reports a greedy token
        self._ops.truncate(scores, self._upload(draws), drawn)

    def _upload(self, draws: np.ndarray) -> Tensor:
        return self._ops.upload(draws.view(np.int32)).view(-1, _DRAW_FIELDS)

    def _store(self, tokens: Tensor, cells: Tensor) -> None:
        self._ops.put_tokens(self._table.tokens, cells, tokens, self._limit)

    def _logprobs(self, logits: Tensor, tokens: Tensor, tops: list[int]) -> PendingLogprobs:
        top = min(max(tops), MAX_TOP_LOGPROBS, self._limit)
        values, ids = self._ops.logprobs(logits, tokens, top, self._limit)
        return PendingLogprobs(
            values.to("cpu", non_blocking=True), ids.to("cpu", non_blocking=True), tops
        )
