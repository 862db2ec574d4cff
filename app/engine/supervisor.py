"""Keeps a model's workers going: starts them, notices when they die or hang, and replaces them."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from msgspec.structs import replace

from ..config import EngineSettings
from ..errors import EngineError, StartupError
from ..loading.fingerprint import Fingerprint, check_unchanged, fingerprint
from ..protocol import (
    MTP,
    NGRAM,
    Command,
    Done,
    Failed,
    Masks,
    Progress,
    Proposed,
    Ready,
    Start,
    StepPlan,
    StepResult,
)
from .executors.ranks import Executor

log = logging.getLogger(__name__)

RESTART_ATTEMPTS = 3
_TICKS = 8  # the watchdog counts its own turns, so a pause of this process blames no worker


class WorkerLostError(Exception):
    """A worker died or hung, and took the steps in flight with it."""


class Supervisor:
    def __init__(self, settings: EngineSettings, executor: Executor) -> None:
        self._settings, self._executor = settings, executor
        self._began = time.monotonic()
        self._ranks = executor.start_ranks()
        self._watchdog: asyncio.Task[None] | None = None
        self._first_ready: Ready | None = None
        self._unanswered = self._quiet_ticks = 0
        self._answers = asyncio.Queue[Done | Failed]()  # to the last command
        self.standing: dict[str, Command] = {}  # new workers run these before any step

    def load(self, folder: Path, tokenizer_size: int, adapters: Mapping[str, Path]) -> None:
        paths = {name: str(path) for name, path in adapters.items()}
        self._start = Start(str(folder), self._settings, tokenizer_size, 0, "", paths)
        draft = self._settings.speculate
        others = [Path(draft)] if draft and draft not in (NGRAM, MTP) else []
        self._other_files = {each: self.fingerprint(each) for each in (*others, *adapters.values())}
        self.use_folder(folder, self.fingerprint(folder))
        self._ranks.load(self._start)

    def use_folder(self, folder: Path, files: Fingerprint) -> None:
        """From now on, new workers load the model from these files."""
        self._start = replace(self._start, folder=str(folder))
        self._first_files = {folder: files} | self._other_files

    def has_same_files(self) -> bool:
        """Whether the model's folder is as it was when it was loaded."""
        folder = Path(self._start.folder)
        return self.fingerprint(folder) == self._first_files[folder]

    def fingerprint(self, folder: Path) -> Fingerprint:
        return fingerprint(folder, with_code=self._settings.trust_remote_code)

    async def wait_until_ready(self, on_progress: Callable[[Progress], None]) -> Ready:
        all_ready = await self._gather_ready(on_progress)
        ready = max(all_ready, key=lambda message: message.weight_bytes)
        step_timeout = self._settings.step_timeout or (600 if ready.device == "cpu" else 60)
        self._load_timeout = 4 * (time.monotonic() - self._began) + min(step_timeout, 60)
        self._watchdog = asyncio.create_task(self._watch(step_timeout))
        # Later workers must come up with the same cache, even if they measure a little less room.
        same_cache = dataclasses.replace(
            self._settings,
            kv_cache_tokens=ready.num_blocks * ready.block_size,
            gpu_memory_utilization=1.0,
            device="cpu" if ready.device == "cpu" else "cuda",
        )
        findings = {key: found for each in all_ready for key, found in each.findings.items()}
        self._start = replace(self._start, settings=same_cache, findings=findings)
        await self._repeat_standing()
        return ready

    def send(self, message: StepPlan | Masks) -> None:
        self._unanswered += isinstance(message, StepPlan)
        self._ranks.send(message)

    async def next_result(self) -> StepResult | Proposed:
        while not isinstance(message := await self._ranks.inbox.get(), StepResult):
            if isinstance(message, Proposed):
                return message
            assert isinstance(message, Done | Failed)
            self._answers.put_nowait(message)
            if isinstance(message, Failed):
                raise WorkerLostError(message.message)
        self._unanswered, self._quiet_ticks = self._unanswered - 1, 0
        return message

    async def command(self, command: Command, patience: float = 0) -> Done:
        """It may take as long as a load, plus `patience`. Someone must await `next_result`."""
        self._answers = answers = asyncio.Queue[Done | Failed]()
        self._ranks.send(command)
        seconds, done = self._load_timeout + patience, list[Done]()
        hung = f"{type(command).__name__} took over {seconds:.0f} s."
        timer = asyncio.get_running_loop().call_later(seconds, self.give_up, hung)
        try:
            while len(done) < self._settings.tensor_parallel_size or not answers.empty():
                if isinstance(answer := await answers.get(), Failed):
                    raise WorkerLostError(answer.message)
                done.append(answer)
                if len(done) > 1 and bool(answer.refusal) != bool(done[0].refusal):
                    self.give_up(f"Only some ranks refused: {answer.refusal or done[0].refusal}")
                    done.clear()  # so that the loss is awaited
        finally:
            timer.cancel()
        return done[0]

    def give_up(self, reason: str) -> None:
        """Treat the workers as lost."""
        self._ranks.inbox.put_nowait(Failed(reason))

    async def restart(self) -> None:
        """Replace every rank, since the others may be stuck in a collective with the lost one."""
        for attempt in range(RESTART_ATTEMPTS):
            try:
                await self._start_again()
                return
            except StartupError as error:
                cause = str(error)
            log.error("Restart %d of %d failed. %s", attempt + 1, RESTART_ATTEMPTS, cause)
        raise EngineError(f"The workers could not be restarted. {cause}")

    async def restart_on(self, folder: Path) -> None:
        """After a StartupError there are no workers, and `restart` loads the earlier folder."""
        before = self._start, self._first_files
        self.use_folder(folder, await asyncio.to_thread(self.fingerprint, folder))
        try:
            ready = await self._start_again()
            assert self._first_ready
            if _what_requests_rely_on(ready) != _what_requests_rely_on(self._first_ready):
                raise StartupError(f"{folder} holds another kind of model than is being served.")
        except StartupError:
            self._start, self._first_files = before
            await self.stop()
            raise

    async def stop(self) -> None:
        """End the workers, until a restart."""
        self._unanswered = self._quiet_ticks = 0
        self._ranks.kill()
        await asyncio.to_thread(self._ranks.reap)

    def close(self) -> None:
        if self._watchdog:
            self._watchdog.cancel()
        self._ranks.kill()
        self._ranks.reap()
        self._executor.close()

    async def _start_again(self) -> Ready:
        self._unanswered = self._quiet_ticks = 0
        old = self._ranks
        old.kill()
        try:
            self._ranks = self._executor.start_ranks()
            async with asyncio.timeout(self._load_timeout):
                await asyncio.to_thread(old.reap)
                await asyncio.to_thread(self._check_files)
                self._ranks.load(self._start)
                ready = await self._gather_ready(lambda _: None)
            await self._repeat_standing()
        except OSError as error:  # which includes TimeoutError
            raise StartupError(str(error) or self._ranks.holdup) from None
        return ready[0]

    async def _gather_ready(self, on_progress: Callable[[Progress], None]) -> list[Ready]:
        await self._ranks.connect()
        ready: list[Ready] = []
        while len(ready) < self._settings.tensor_parallel_size:
            match await self._ranks.inbox.get():
                case Progress() as progress:
                    on_progress(progress)
                case Ready() as message:
                    self._check_hardware(message)
                    ready.append(message)
                case Failed(message=reason):
                    raise StartupError(reason)
        await asyncio.to_thread(self._check_files)  # they may have changed during the load
        await self._ranks.check_copies(self._first_files)
        return ready

    async def _repeat_standing(self) -> None:
        for command in list(self.standing.values()):
            self._ranks.send(command)
            async with asyncio.timeout(self._load_timeout):
                for _ in range(self._settings.tensor_parallel_size):
                    match await self._ranks.inbox.get():
                        case Failed(message=reason) | Done(refusal=reason) if reason:
                            raise StartupError(reason)

    def _check_hardware(self, ready: Ready) -> None:
        """Other kernels give other bits: ranks would sample apart, and streams change course."""
        first = self._first_ready = self._first_ready or ready
        if (ready.device, ready.dtype) != (first.device, first.dtype):
            raise StartupError(
                f"A rank came up on {ready.device} in {ready.dtype}, but an earlier one on "
                f"{first.device} in {first.dtype}; give every rank the same kind of device."
            )

    def _check_files(self) -> None:
        """Open streams must not go on with other weights."""
        for folder, first in self._first_files.items():
            check_unchanged(folder, first, self.fingerprint(folder))

    async def _watch(self, step_timeout: float) -> None:
        while True:
            await asyncio.sleep(step_timeout / _TICKS)
            self._quiet_ticks = self._quiet_ticks + 1 if self._unanswered else 0
            if self._quiet_ticks > _TICKS:
                self.give_up(f"A step took over {step_timeout:g} s.")


def _what_requests_rely_on(ready: Ready) -> Ready:
    """Without the sizes, which differ between ranks, and words that may name a folder."""
    bare = replace(ready, weight_bytes=0, cache_bytes=0, drafter=None, findings={})
    return replace(bare, image_refusal="refused" if ready.image_refusal else "")
