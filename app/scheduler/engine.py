"""The asyncio loop around the scheduler. It keeps two steps in flight."""

import asyncio
import time
from collections import deque
from dataclasses import dataclass
from typing import Protocol

from ..config import EngineSettings
from ..errors import EngineError, OverloadedError, TailraceError
from ..kv_cache.manager import CacheManager
from ..protocol import NO_TOKEN, Logprobs, Masks, Ready, StepResult
from .scheduler import FinishReason, Scheduler, Step
from .sequence import Sequence
from .stats import Stats
from .supervisor import Ranks

STEPS_IN_FLIGHT = 2
NO_TOKEN_MESSAGE = (
    "No token could be sampled: the request bans every token, or the model's logits are not "
    "finite (if it runs in float16, try --dtype bfloat16)."
)


class Listener(Protocol):
    """Receives one sequence's output. Called on the event loop, so each call must be quick."""

    def on_token(self, token: int, logprobs: Logprobs | None, finish: FinishReason | None) -> bool:
        """Return true to stop the sequence here."""

    def on_error(self, error: TailraceError) -> None: ...

    def allowed_tokens(self) -> bytes:
        """The mask for the next token of a constrained sequence."""


@dataclass(slots=True)
class _Client:
    listener: Listener
    arrived: float
    last_token: float = 0.0


class Engine:
    def __init__(self, ranks: Ranks, ready: Ready, settings: EngineSettings) -> None:
        cache = CacheManager(ready.num_blocks, ready.block_size, ready.reuses_prefixes)
        self.scheduler = Scheduler(cache, settings.max_num_seqs, ready.token_budget)
        self.stats = Stats()
        self.failure: EngineError | None = None
        self._ranks = ranks
        self._capacity = settings.max_num_seqs + settings.max_waiting_requests
        self._max_waiting = settings.max_waiting_requests
        self._clients: dict[Sequence, _Client] = {}
        self._in_flight: deque[Step] = deque()
        self._launch_queued = False

    def submit(self, sequences: list[tuple[Sequence, Listener]]) -> None:
        """Queue all of a request's sequences, or none."""
        if self.failure:
            raise EngineError(str(self.failure))
        queued = len(self.scheduler.waiting)
        if self._clients and (
            queued > self._max_waiting or len(self._clients) + len(sequences) > self._capacity
        ):
            raise OverloadedError(f"The server is full, with {queued} waiting; retry shortly.")
        for seq, listener in sequences:
            self._clients[seq] = _Client(listener, time.monotonic())
            self.scheduler.add(seq)
        if not self._launch_queued:  # requests that arrive together share their first step
            self._launch_queued = True
            asyncio.get_running_loop().call_soon(self._launch)

    def cancel(self, seq: Sequence) -> None:
        if self._clients.pop(seq, None):
            self.scheduler.finish(seq)

    async def run(self) -> None:
        """Apply results until cancelled, or until a worker fails, which raises EngineError."""
        reason = "The engine has stopped."
        try:
            while True:
                result = await self._ranks.next_result()
                self._apply(self._in_flight.popleft(), result)
                if self._in_flight:
                    self._send_masks(self._in_flight[0])
                self._launch()
        except EngineError as error:
            reason = str(error)
            raise
        finally:
            self.failure = EngineError(reason)
            for seq in list(self._clients):
                self._fail(seq, EngineError(reason))

    def _launch(self) -> None:
        self._launch_queued = False
        while len(self._in_flight) < STEPS_IN_FLIGHT and (step := self.scheduler.schedule()):
            self._ranks.send(step.plan)
            self._in_flight.append(step)
            if len(self._in_flight) == 1:
                self._send_masks(step)
            for seq in step.first_admitted:
                self._count_admission(seq)

    def _send_masks(self, step: Step) -> None:
        """A step's masks depend on the tokens of the step before it, so they follow its plan."""
        if not step.plan.awaits_masks:
            return
        allowed = {}
        for index, chunk in enumerate(step.plan.sampled):
            seq = step.sequences[chunk]
            if seq.constrained and not seq.finished:
                try:
                    allowed[index] = self._clients[seq].listener.allowed_tokens()
                except TailraceError as error:
                    self._fail(seq, error)
        self._ranks.send(Masks(allowed))

    def _apply(self, step: Step, result: StepResult) -> None:
        plan, stats, now = step.plan, self.stats, time.monotonic()
        for chunk, entries in zip(plan.scored, result.prompt_logprobs, strict=True):
            step.sequences[chunk].add_prompt_logprobs(plan.starts[chunk], entries)
        for index, token in enumerate(result.tokens):
            seq = step.sequences[plan.sampled[index]]
            if seq.finished:
                continue
            if token == NO_TOKEN:
                self._fail(seq, EngineError(NO_TOKEN_MESSAGE))
                continue
            client = self._clients[seq]
            if client.last_token:
                stats.between_tokens.observe(now - client.last_token)
            else:
                stats.first_token.observe(now - client.arrived)
            client.last_token = now
            stats.generation_tokens += seq.max_tokens > 0
            finish = self.scheduler.confirm(seq, token)
            if client.listener.on_token(token, result.logprobs.get(index), finish):
                finish = "stop"
            if finish:
                self.cancel(seq)
                stats.finished[finish] += 1
                stats.end_to_end.observe(now - client.arrived)

    def _count_admission(self, seq: Sequence) -> None:
        self.stats.prompt_tokens += len(seq.source) or seq.prompt_len
        if self.scheduler.cache.reuse_prefixes:
            self.stats.prefix_queries += seq.prompt_len
            self.stats.prefix_hits += seq.cached_tokens or 0
        if client := self._clients.get(seq):
            self.stats.queue_time.observe(time.monotonic() - client.arrived)

    def _fail(self, seq: Sequence, error: TailraceError) -> None:
        if client := self._clients.get(seq):  # a failed sibling may have cancelled it already
            self.cancel(seq)
            client.listener.on_error(error)
