"""A request for vectors in progress, and the arithmetic that finishes them."""

import time
from collections.abc import Sequence as Listed

import numpy as np
from numpy.typing import NDArray

from ..engine.engine import Engine
from ..engine.listener import Listener
from ..errors import EngineError, TailraceError
from ..kv_cache.manager import BlockTable
from ..protocol import Logprobs
from ..scheduler.scheduler import FinishReason
from ..scheduler.sequence import Sequence
from .pooled_texts import PooledText
from .work import Usage, Work

Vectors = NDArray[np.float32]

_NOT_FINITE = "The model's output is not finite (if it runs in float16, try --dtype bfloat16)."


class Pooling(Work):
    """Starts every text or none."""

    def __init__(self, engine: Engine, texts: Listed[PooledText], whole: bool, salt: str) -> None:
        super().__init__()
        self._engine, self.done = engine, 0
        self._sequences = [
            Sequence(ids, 0, table=BlockTable(salt.encode()), whole=whole, split=split)
            for ids, split in texts
        ]
        self._listeners = [_Text(self) for _ in texts]
        engine.submit(list(zip(self._sequences, self._listeners, strict=True)))

    def notify(self, error: TailraceError | None) -> None:
        if error:
            self.error = error
            self.cancel()
        else:
            self.done += 1
            if self.done == len(self._sequences):
                self.finished_at = time.monotonic()
        if self.error or self.finished_at:
            self._reader.wake()

    def cancel(self) -> None:
        for seq in reversed(self._sequences):
            self._engine.cancel(seq)
        for listener in self._listeners:
            listener.pooling = None  # a cycle would keep the vectors until a collection

    async def vectors(self) -> Vectors:
        """Wait for the end. A row for each text."""
        await self._wait_for_end()
        joined = bytearray().join(seq.vector for seq in self._sequences)
        vectors = np.frombuffer(joined, np.float32).reshape(len(self._sequences), -1)
        if not np.isfinite(vectors).all():
            self.error = EngineError(_NOT_FINITE)
            raise self.error
        return vectors

    @property
    def usage(self) -> Usage:
        cached = sum(seq.cached_tokens or 0 for seq in self._sequences)
        return Usage(sum(seq.prompt_len for seq in self._sequences), 0, cached)

    @property
    def admitted_at(self) -> float:
        return self._listeners[0].admitted_at


class _Text(Listener):
    def __init__(self, pooling: Pooling) -> None:
        super().__init__()
        self.pooling: Pooling | None = pooling

    def on_token(self, token: int, logprobs: Logprobs | None, finish: FinishReason | None) -> bool:
        if self.pooling:
            self.pooling.notify(None)
        return True

    def on_error(self, error: TailraceError) -> None:
        if self.pooling:
            self.pooling.notify(error)


def normalized(vectors: Vectors) -> Vectors:
    """NumPy sums each row by itself, so its bits do not depend on the others."""
    lengths: Vectors = np.maximum(np.sqrt(np.square(vectors).sum(1, keepdims=True)), 1e-12)
    return vectors / lengths


def similarities(kind: str, firsts: Vectors, seconds: Vectors) -> list[float]:
    """Row by row, or of one first with all the seconds. A distance counts as negative."""
    if kind == "cosine":
        scores = (normalized(firsts) * normalized(seconds)).sum(1)
    elif kind == "dot":
        scores = (firsts * seconds).sum(1)
    else:
        scores = -np.linalg.norm(firsts - seconds, 1 if kind == "manhattan" else 2, axis=1)
    return list(scores.tolist())
