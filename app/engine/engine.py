"""The asyncio loop around the scheduler. It keeps steps in flight, and outlives the workers."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator

from ..config import EngineSettings
from ..errors import EngineError, InternalError, OverloadedError, RequestError, TailraceError
from ..kv_cache.manager import CacheManager
from ..protocol import MAX_STEPS_IN_FLIGHT, NO_TOKEN, Logprobs, Masks, Proposed, Ready, StepResult
from ..scheduler.scheduler import FinishReason, Scheduler, Step
from ..scheduler.sequence import Sequence
from .control import Control
from .listener import Listener
from .stats import Stats
from .supervisor import Supervisor, WorkerLostError
from .suspects import Suspects
from .updates import Updates

log = logging.getLogger(__name__)

STEPS_IN_FLIGHT = MAX_STEPS_IN_FLIGHT - 1
_MASKING_SECONDS = 0.02  # in one turn of the event loop
_SHUTTING_DOWN = "The server is shutting down."
_NO_TOKEN = (
    "No token could be sampled: the request bans every token, or the model's logits are not "
    "finite (if it runs in float16, try --dtype bfloat16)."
)


class Engine:
    brief_step = 0.004  # seconds; too short to hide the planning of the next, so one more flies

    def __init__(self, workers: Supervisor, ready: Ready, settings: EngineSettings) -> None:
        lookahead = ready.drafter.lookahead if ready.drafter else 0
        cache = CacheManager(
            ready.num_blocks, ready.block_size, ready.reuses_prefixes, ready.cache_groups, lookahead
        )
        self.scheduler = Scheduler(
            cache,
            settings.max_num_seqs,
            ready.token_budget,
            ready.drafter,
            ready.token_tile,
            settings.max_loras,
        )
        self.stats = Stats()
        self.recovering = False  # requests queue meanwhile
        self.failure: str | None = None  # why requests are refused, from now on
        self.refusal: str | None = None  # why they are refused for the moment
        self.holding = False  # new requests wait outside the scheduler
        self.frozen = False  # no step is launched
        self.control = Control(self, workers)
        self.updates = Updates(self, workers, settings)
        self._workers, self._settings = workers, settings
        self._listeners: dict[Sequence, Listener] = {}
        self._held: list[dict[Sequence, Listener]] = []  # by request
        self._in_flight = self.scheduler.in_flight
        self._suspects = Suspects()
        self._launch_queued = False
        self._masking: asyncio.Handle | None = None  # the rest of a step's masks
        self._awaits_drafts = False  # of a model, which the last step's masks depend on
        self._depth, self._last_result, self._drafts = STEPS_IN_FLIGHT, 0.0, bool(ready.drafter)

    def submit(self, sequences: list[tuple[Sequence, Listener]]) -> None:
        """Queue all of a request's sequences, or none. An idle engine takes any request."""
        if reason := self.failure or self.refusal:
            raise EngineError(reason)
        waiting, limit = self.waiting, self._settings.max_waiting_requests
        starting = len(self.scheduler.free_indices) if self._may_start_more() else 0
        if (self._listeners or self._held) and waiting + len(sequences) - starting > limit:
            raise OverloadedError(f"The queue is full, with {waiting} waiting; retry shortly.")
        for _, listener in sequences:
            listener.arrived_at = time.monotonic()
        if self.holding:
            self._held.append(dict(sequences))
        else:
            self._listeners.update(sequences)
            self.scheduler.add(*(seq for seq, _ in sequences))
            self._launch_soon()

    @property
    def waiting(self) -> int:
        return len(self.scheduler.waiting) + sum(map(len, self._held))

    @property
    def has_open_sequences(self) -> bool:
        """Those that are held do not count."""
        return bool(self._listeners)

    def adapters_in_use(self) -> set[int]:
        return {seq.adapter for sequences in (self._listeners, *self._held) for seq in sequences}

    def release(self) -> None:
        """End `holding`."""
        self.holding = False
        for request in self._held:
            self._listeners.update(request)
            self.scheduler.add(*request)
        self._held.clear()
        self._launch_soon()

    def thaw(self) -> None:
        self.frozen = False
        self._launch_soon()

    def fail_open(self, reason: str, held_too: bool = True) -> None:
        for seq in list(self._listeners):
            self._fail(seq, EngineError(reason))
        while held_too and self._held:
            for seq, listener in self._held.pop().items():
                seq.finished = True
                listener.on_error(EngineError(reason))

    def cancel(self, seq: Sequence) -> None:
        if self._listeners.pop(seq, None):
            self.scheduler.finish(seq)
            self._suspects.forget(seq)
        elif self._held and not seq.finished:
            seq.finished = any(request.pop(seq, None) for request in self._held)
            self._held = list(filter(None, self._held))

    async def drain(self, seconds: float) -> None:
        """Refuse new requests, and wait for the open ones."""
        self.failure = _SHUTTING_DOWN
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._listeners or self._held:  # noqa: ASYNC110  (no event to pay for)
                    await asyncio.sleep(0.05)

    async def run(self) -> None:
        """Serve until cancelled, or raise EngineError if the workers cannot be brought back."""
        reason = _SHUTTING_DOWN
        try:
            while True:
                try:
                    message = await self._workers.next_result()
                    if isinstance(message, Proposed):
                        self._on_drafts(message)
                    else:
                        self._on_result(message)
                except WorkerLostError as loss:
                    await self._recover(loss)
        except EngineError as error:
            reason = str(error)
            raise
        finally:
            self.failure = reason
            self.fail_open(reason)
            self.control.close(reason)

    def _may_start_more(self) -> bool:
        return not (self.recovering or self.holding or self.scheduler.out_of_room)

    def _may_launch(self) -> bool:
        """A step's masks must reach the workers before the next plan does."""
        if self._masking or self._awaits_drafts:
            return False
        flying = len(self._in_flight)
        if flying < STEPS_IN_FLIGHT:
            return not (flying and self.scheduler.isolated)
        return flying < self._depth and not self._in_flight[-1].plan.awaits_masks

    def _launch_soon(self) -> None:
        if not self._launch_queued:  # requests that arrive together share their first step
            self._launch_queued = True
            asyncio.get_running_loop().call_soon(self._launch)

    def _launch(self) -> None:
        self._launch_queued, scheduler = False, self.scheduler
        if self.recovering or self.frozen:
            return
        if not self._in_flight:
            scheduler.isolate(self._suspects.next_to_isolate())
        while self._may_launch() and (step := scheduler.schedule()):
            self._workers.send(step.plan)
            self._awaits_drafts = step.plan.reports_drafts
            for seq in step.first_admitted:
                self._count_admission(seq)
            if len(self._in_flight) == 1:
                self._send_masks(step)

    def _on_result(self, result: StepResult) -> None:
        step, stats, listeners = self._in_flight[0], self.stats, self._listeners
        if self._suspects:
            plan = step.plan
            for seq, start, count in zip(step.sequences, plan.starts, plan.counts, strict=True):
                self._suspects.survived(seq, start + count)
        before, now = self._last_result, time.monotonic()
        self._last_result = now
        self._depth = STEPS_IN_FLIGHT + (now - before < self.brief_step and not self._drafts)
        for index, verdict in result.verdicts.items():
            if not step.sequences[step.plan.sampled[index]].finished:
                stats.draft_tokens += verdict.drafted
                stats.accepted_tokens += len(verdict.tokens)
        quiet = 0
        for seq, token, logprobs, finish in self.scheduler.update(result):
            listener = listeners[seq]
            if (  # most tokens of a large batch, so it makes no call
                len(seq.tokens) <= listener.quiet_until
                and listener.last_token_at == before
                and not seq.finished
            ):
                listener.last_token_at = now
                quiet += 1
            elif token == NO_TOKEN:
                self._fail(seq, EngineError(_NO_TOKEN))
            else:
                self._deliver(seq, token, logprobs, finish)
        stats.generation_tokens += quiet
        stats.between_tokens.observe(now - before, quiet)
        if self._in_flight:
            self._send_masks(self._in_flight[0])
        self._launch()

    def _deliver(
        self, seq: Sequence, token: int, logprobs: Logprobs | None, finish: FinishReason | None
    ) -> None:
        listener, stats, now = self._listeners[seq], self.stats, self._last_result
        if listener.last_token_at:
            stats.between_tokens.observe(now - listener.last_token_at)
        else:
            listener.first_token_at = now
            stats.first_token.observe(now - listener.arrived_at)
        listener.last_token_at = now
        stats.generation_tokens += seq.max_tokens > 0
        try:
            if listener.on_token(token, logprobs, finish):
                finish = "stop"
        except Exception as error:
            self._fail(seq, _contained(error))
            return
        if finish:
            self.cancel(seq)
            self._count_finish(seq, listener, finish)

    def _on_drafts(self, proposed: Proposed) -> None:
        step, self._awaits_drafts = self._in_flight[0], False
        for index, tokens in proposed.drafts.items():
            drafts, seq = step.plan.drafts[index], step.sequences[step.plan.sampled[index]]
            drafts.guess, drafts.guess_start = tokens, len(seq.tokens)
        self._send_masks(step)
        self._launch()

    def _send_masks(self, step: Step) -> None:
        """A step's masks depend on the tokens of the step before it, so they follow its plan."""
        if step.plan.awaits_masks and not self._awaits_drafts:
            self._gather_masks(step, iter(enumerate(step.plan.sampled)), {})

    def _gather_masks(
        self, step: Step, remaining: Iterator[tuple[int, int]], allowed: dict[int, bytes]
    ) -> None:
        resumed, until = self._masking, time.monotonic() + _MASKING_SECONDS
        for index, chunk in remaining:
            seq = step.sequences[chunk]
            if not seq.constrained or seq.finished:
                continue
            listener = self._listeners[seq]
            try:
                allowed[index] = listener.allowed_tokens()
                if drafts := step.plan.drafts.get(index):
                    masks = listener.allowed_after(drafts.guessed(len(seq.tokens)))
                    for depth, mask in enumerate(masks, 1):
                        allowed[index + depth * len(step.plan.sampled)] = mask
            except Exception as error:
                self._fail(seq, _contained(error))
            if time.monotonic() > until:
                loop = asyncio.get_running_loop()
                self._masking = loop.call_soon(self._gather_masks, step, remaining, allowed)
                return
        self._masking = None
        self._workers.send(Masks(allowed))
        if resumed:
            self._launch_soon()

    async def _recover(self, loss: WorkerLostError) -> None:
        """The same act as preemption, for everyone at once."""
        self.recovering, began = True, time.monotonic()
        self.stats.restarts += 1
        self._awaits_drafts = False
        if self._masking:
            self._masking.cancel()
            self._masking = None
        log.error("%s Restarting the workers; %d sequences will go on.", loss, len(self._listeners))
        lost = [seq for step in self._in_flight for seq in step.sequences if not seq.finished]
        self._suspects.accuse(lost)
        if self.scheduler.isolated in lost:
            message = "This request crashed the model's worker each time that it was tried."
            self._fail(lost[0], RequestError(message, code="crashes_worker"))
        self.scheduler.start_over()
        await self.updates.restart_workers()
        log.info("The workers are back after %.1f s.", time.monotonic() - began)
        self.recovering = False
        self._launch()

    def _count_admission(self, seq: Sequence) -> None:
        self.stats.prompt_tokens += len(seq.source) or seq.prompt_len
        if self.scheduler.cache.reuse_prefixes:
            self.stats.prefix_queries += seq.prompt_len
            self.stats.prefix_hits += seq.cached_tokens or 0
        listener = self._listeners[seq]
        listener.admitted_at = time.monotonic()
        self.stats.queue_time.observe(listener.admitted_at - listener.arrived_at)

    def _count_finish(self, seq: Sequence, listener: Listener, finish: FinishReason) -> None:
        stats, tokens = self.stats, min(len(seq.tokens) - seq.prompt_len, seq.max_tokens)
        decoding = listener.last_token_at - listener.first_token_at
        stats.finished[finish] += 1
        stats.prompt_length.observe(len(seq.source) or seq.prompt_len)
        stats.output_length.observe(tokens)
        stats.end_to_end.observe(listener.last_token_at - listener.arrived_at)
        stats.prefill_time.observe(listener.first_token_at - listener.admitted_at)
        stats.decode_time.observe(decoding)
        if tokens > 1:
            stats.time_per_token.observe(decoding / (tokens - 1))

    def _fail(self, seq: Sequence, error: TailraceError) -> None:
        if listener := self._listeners.get(seq):  # a failed sibling may have cancelled it already
            self.cancel(seq)
            listener.on_error(error)


def _contained(error: Exception) -> TailraceError:
    """A fault in one request's listener must end that request alone."""
    if isinstance(error, TailraceError):
        return error
    log.error("A request failed", exc_info=error)
    return InternalError()
