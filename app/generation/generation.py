"""A request in progress: its choices, to be streamed or awaited."""

import asyncio
import time
from collections.abc import AsyncIterator
from itertools import islice

from ..engine.engine import Engine
from ..errors import RequestError
from .choice import Choice
from .options import Options
from .prompts import Prompt
from .wakeups import Wakeups
from .work import Usage, Work

MAX_BACKLOG = 2**22  # tokens and alternatives that a request may hold for its reader
_SCORED_TOKEN = 4  # a token with its logprob takes the memory of this many alternatives
_LONG_PROMPT = 4096
_CHOICES_PER_UPDATE = 16


class Generation(Work):
    def __init__(
        self, engine: Engine, wakeups: Wakeups, options: Options, prompts: list[Prompt]
    ) -> None:
        super().__init__()
        self.options = options
        top = options.logprobs
        self._entries_per_token = 1 if top is None else _SCORED_TOKEN + top
        scored = sum(len(prompt.token_ids) for prompt in prompts) * options.prompt_logprobs
        self.backlog = scored * options.candidates * self._entries_per_token
        if self.backlog > MAX_BACKLOG:
            raise _too_much_output()
        self.choices: list[Choice] = []  # each prompt's candidates in turn
        self._engine, self._wakeups = engine, wakeups
        self._changed: dict[Choice, None] = {}
        self._finished = 0
        self._streaming = False

    def notify(self, choice: Choice) -> None:
        is_first, produced = not self.first_token_at, choice.produced
        self.backlog += self._entries_per_token * (produced - choice.reported)
        choice.reported = produced
        if choice.error or self.backlog > MAX_BACKLOG:
            self.error = choice.error or _too_much_output()
            self.cancel()
        else:
            self._changed[choice] = None
            if is_first:
                self.first_token_at = time.monotonic()
            if choice.finish_reason:
                self._finished += 1
                if self._finished == len(self.choices):
                    self.finished_at = time.monotonic()
                elif choice.seq.prompt_len > _LONG_PROMPT:
                    asyncio.get_running_loop().call_soon(choice.release_tokens)
        if choice.prompt.images and (self.error or self.finished_at):
            asyncio.get_running_loop().call_soon(self._release_images)
        if self.error or self.finished_at or (self._streaming and is_first):
            self._wakeups.first_or_last.add(self._reader)
        elif self._streaming:
            self._wakeups.mid_stream.add(self._reader)

    def cancel(self) -> None:
        for choice in self.choices:
            self._engine.cancel(choice.seq)
            choice.detach()

    def _release_images(self) -> None:
        """A reader that stalls would keep them, outside the limit on what the engine holds."""
        for choice in self.choices:
            choice.prompt.images.clear()  # which its sequence shares

    async def updates(self, singly: bool = False) -> AsyncIterator[list[Choice]]:
        """Yield the choices that have new output; `take` it from each before the next await.

        A reader that lags gets several tokens at once, and never holds up the engine.
        """
        self._streaming, most = True, 1 if singly else _CHOICES_PER_UPDATE
        while True:
            if count := len(self._changed):
                changed = list(self._changed if count <= most else islice(self._changed, most))
                for choice in changed:
                    del self._changed[choice]
                self.backlog = self.backlog * len(self._changed) // count
                yield changed
                if self._changed:
                    await asyncio.sleep(0)
            elif self.error:
                raise self.error
            elif self.finished_at:
                return
            else:
                await self._reader.wait()

    async def results(self) -> list[Choice]:
        """Wait for the end. With `best_of`, keep the choices of highest logprob per token."""
        await self._wait_for_end()
        candidates, n = self.options.candidates, self.options.n
        if candidates == n:
            return self.choices
        kept = []
        for first in range(0, len(self.choices), candidates):
            rivals = self.choices[first : first + candidates]
            kept += sorted(rivals, key=lambda c: -c.mean_logprob)[:n]
        for index, choice in enumerate(kept):
            choice.index = index
        return kept

    @property
    def is_read(self) -> bool:
        """`updates` has yielded its last."""
        return bool(self.finished_at) and not self._changed

    @property
    def usage(self) -> Usage:
        prompt = completion = cached = 0
        for choice in self.choices:
            completion += choice.produced
        for first in self.choices[:: self.options.candidates]:
            prompt += len(first.prompt.token_ids)
            cached += first.seq.cached_tokens or 0
        return Usage(prompt, completion, cached)

    @property
    def admitted_at(self) -> float:
        return min(filter(None, (choice.admitted_at for choice in self.choices)), default=0.0)


def _too_much_output() -> RequestError:
    return RequestError(
        f"A request may hold {MAX_BACKLOG:,} tokens and alternatives that have not been read, "
        f"where a token with logprobs counts as {_SCORED_TOKEN}; ask for fewer choices or "
        "logprobs, or stream and keep reading."
    )
