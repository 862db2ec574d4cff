"""New weights, sleep and waking, and what each means when a worker is lost."""

import asyncio
import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..config import EngineSettings
from ..errors import ConflictError, EngineError, RequestError, StartupError
from ..loading.hub import fetch_model
from ..protocol import (
    SLEEPING_PARTS,
    ApplyTensors,
    JoinTrainer,
    ReceiveTensors,
    ReplaceWeights,
    Sleep,
    Wake,
)
from .control import NeedsRestartError, PauseMode
from .supervisor import Supervisor

if TYPE_CHECKING:
    from .engine import Engine

log = logging.getLogger(__name__)

# A trainer may gather its shards between two broadcasts, and torch tries a dead store for minutes.
_TRAINER_SECONDS = 300
_ASLEEP = "The server is asleep until /wake_up is called."
_TENSORS_LOST = (
    "The workers have lost weights that a trainer sent, and that exist nowhere else; "
    "send them again, or call /update_weights_from_disk."
)
_FILES_LOST = (
    "The workers have lost their weights, and the files that held them have changed; "
    "call /update_weights_from_disk."
)


class Updates:
    """Give each public operation to `Control.exclusively`."""

    def __init__(self, engine: "Engine", workers: Supervisor, settings: EngineSettings) -> None:
        self._engine, self._control, self._workers = engine, engine.control, workers
        self._hub_settings = replace(settings, revision=None)
        self._expected = settings.enable_admin  # so a restart whose files have changed can wait
        self._joined = False  # the trainer's group
        # Tensors by name: all that lie over the folder's, those of them that the workers keep a
        # copy of, and those of the update under way.
        self._sent: set[str] = set()
        self._kept: set[str] = set()
        self._incoming: set[str] | None = None
        self._revived = asyncio.Event()
        self._replacing_workers = False

    async def from_disk(self, model: str) -> None:
        try:
            folder = await asyncio.to_thread(fetch_model, model, self._hub_settings)
        except (StartupError, OSError, RuntimeError) as error:  # too long, or of no user's home
            raise RequestError(str(error), "model_path") from None
        async with self._control.drained():
            await self._control.settle()
            files = await asyncio.to_thread(self._workers.fingerprint, folder)
            if not self._control.no_workers:
                try:
                    await self._control.command(ReplaceWeights(str(folder)))
                except NeedsRestartError as error:
                    await self._stop_workers(str(error))
            if self._control.no_workers:
                await self._start_workers_on(folder)
            else:
                self._workers.use_folder(folder, files)
            self._sent, self._kept, self._incoming, self._expected = set(), set(), None, True
            await self._replaced()
            if not await self._has_same_files():
                self._lose(_FILES_LOST)
                raise ConflictError(f"{folder} changed while it was being read; send it again.")

    async def join_trainer(self, command: JoinTrainer) -> None:
        self._joined, self._incoming = False, None
        await self._control.command(command, _TRAINER_SECONDS)
        self._joined = True

    async def begin(self) -> None:
        """An update that was left unfinished is dropped."""
        await self._control.settle()
        if not self._joined:
            raise ConflictError(
                "The workers are in no trainer's group, perhaps because they were restarted; "
                "call /init_weight_transfer_engine."
            )
        self._incoming = set()

    async def receive(self, command: ReceiveTensors) -> None:
        """The workers only collect them, so a trainer that dies midway changes nothing."""
        incoming = await self._take_update()
        command.continues = bool(incoming)
        self._kept -= set(command.names)
        self._joined = False  # a failure leaves the broadcasts out of step
        await self._control.command(command, _TRAINER_SECONDS)
        self._joined, self._incoming = True, incoming | set(command.names)

    async def finish(self) -> None:
        async with self._control.drained():
            if not (incoming := await self._take_update()):
                return
            if not await self._has_same_files():
                raise ConflictError(
                    "A trainer's tensors are laid over the model's files, which have changed; "
                    "call /update_weights_from_disk first."
                )
            try:
                await self._control.command(ApplyTensors())
            except EngineError:
                self._sent |= incoming
                self._lose(_TENSORS_LOST)
                raise
            self._sent |= incoming
            self._kept |= incoming
            await self._replaced()

    async def sleep(self, level: int, mode: PauseMode) -> None:
        engine, control = self._engine, self._control
        if mode == "keep" and not control.paused:
            raise RequestError("To keep open requests, call /pause?mode=keep first.", "mode")
        engine.refusal = _ASLEEP  # a request that waited for the end of the drain would hang
        try:
            if mode == "abort":
                engine.fail_open("The server was put to sleep with mode=abort.")
            await control.drain()
            await control.settle()
            if not control.no_workers:
                await control.command(Sleep(level))
            control.asleep = set(SLEEPING_PARTS)
            if level > 1:
                control.dropped, self._kept = True, set()
            await control.forget_prefixes()
        finally:
            self._publish()

    async def wake(self, parts: Collection[str]) -> None:
        control = self._control
        has_files = not control.dropped or await self._has_same_files()
        await control.settle()
        if not control.asleep.intersection(parts):
            return
        if control.no_workers:
            return await self._wake_new_workers()
        try:  # other files than it had are not read, and the weights wait for an update
            await control.command(Wake([part for part in parts if has_files or part != "weights"]))
        except NeedsRestartError as error:  # it dropped weights that it cannot take in place
            await self._stop_workers(str(error))
            return await self._wake_new_workers()
        if control.dropped and "weights" in parts:
            control.dropped = not has_files
            # With no await, since a worker that died now would be left for the next wake.
            if not (has_files and self._workers.has_same_files()):
                self._lose(_FILES_LOST)
            elif self._sent:
                self._lose(_TENSORS_LOST)
        control.asleep -= set(parts)
        self._publish()

    async def restart_workers(self) -> None:
        """The engine calls this after a loss. It may have to wait for one of the operations."""
        self._joined, self._incoming, self._kept = False, None, set()
        if self._sent and not self._replacing_workers:
            self._lose(_TENSORS_LOST)
        # New workers would take the memory that a sleeping server has lent out.
        if not (self._control.asleep or self._replacing_workers):
            try:
                return await self._workers.restart()
            except EngineError:
                if not self._expected or await self._has_same_files():
                    raise
            self._lose(_FILES_LOST)
        await self._workers.stop()
        self._control.no_workers, self._replacing_workers = True, False
        self._revived.clear()
        await self._revived.wait()

    async def _take_update(self) -> set[str]:
        await self._control.settle()
        incoming, self._incoming = self._incoming, None
        if incoming is None:
            raise ConflictError(
                "No update is under way: it has failed, its workers were lost, "
                "or /start_weight_update was not called."
            )
        return incoming

    async def _stop_workers(self, reason: str) -> None:
        self._replacing_workers = True
        self._workers.give_up(reason)
        await self._control.until(lambda: self._control.no_workers)

    async def _start_workers_on(self, folder: Path) -> None:
        try:
            await self._workers.restart_on(folder)
        except StartupError as error:
            if not self._control.asleep:
                await self._wake_new_workers()
            raise RequestError(str(error)) from None
        await self._carry_on()

    async def _wake_new_workers(self) -> None:
        if not await self._has_same_files():
            self._control.asleep = set()
            return self._lose(_FILES_LOST)
        if self._sent:
            self._lose(_TENSORS_LOST)
        try:
            await self._workers.restart()
        except EngineError:
            await self._workers.stop()
            self._control.asleep = set(SLEEPING_PARTS)  # so that /wake_up tries again
            self._publish()
            raise
        await self._carry_on()
        self._publish()

    async def _carry_on(self) -> None:
        self._revived.set()
        self._control.no_workers, self._control.asleep, self._control.dropped = False, set(), False
        await self._control.settle()

    async def _replaced(self) -> None:
        self._control.asleep.discard("weights")
        self._control.dropped, self._control.lost = False, None
        if missing := self._sent - self._kept:
            self._lose(f"{_TENSORS_LOST} Among them is {min(missing)}.")
        self._publish()
        await self._control.forget_prefixes()

    async def _has_same_files(self) -> bool:
        return await asyncio.to_thread(self._workers.has_same_files)

    def _lose(self, reason: str) -> None:
        log.error("%s", reason)
        self._control.lost = reason
        self._publish()

    def _publish(self) -> None:
        self._engine.refusal = _ASLEEP if self._control.asleep else self._control.lost
        self._control.thaw()
