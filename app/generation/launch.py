"""Brings a model up, in an order that overlaps the slow parts."""

import logging
import time
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from types import TracebackType
from typing import Self

from ..config import EngineSettings
from ..engine.engine import Engine
from ..engine.executors.local import LocalExecutor
from ..engine.executors.ranks import Executor
from ..engine.supervisor import Supervisor
from ..errors import StartupError
from ..loading.heads import is_draft_head
from ..loading.hub import fetch_model
from ..loading.sentence_transformers import read_pooling
from ..loading.served import fetch_served
from ..progress import ProgressDisplay
from ..protocol import MTP, NGRAM
from ..text import sandbox
from ..text.tokenizer import Tokenizer
from .adapters import first_commands
from .defaults import Defaults
from .grammar import GrammarCompiler
from .service import Service

log = logging.getLogger(__name__)


class Launch:
    """Entering sets the workers loading; `ready` waits for them; leaving ends them.

    Once `ready` has been called, leave inside the same event loop.
    """

    def __init__(self, model: str, settings: EngineSettings) -> None:
        self._model, self._settings = model, settings
        self._tokenizer_size = 0  # what the workers have been told

    def __enter__(self) -> Self:
        self._began = time.monotonic()
        draft = self._fetch_draft()
        if draft:  # the workers take it as a folder
            self._settings = replace(self._settings, speculate=str(draft))
        self._workers = Supervisor(self._settings, _choose_executor(self._settings))
        try:
            self._served = served = fetch_served(self._model, self._settings)
            self._folder = served.folder
            if served.head and not self._settings.speculate:
                self._settings = replace(self._settings, speculate=str(served.head))
                self._start_again()
            self._pooling = read_pooling(self._folder, self._settings)
            if self._pooling and self._settings.speculate:
                raise StartupError(f"{self._model} writes no text to draft; drop --speculate.")
            if self._pooling and served.adapters:
                raise StartupError(
                    f"{served.base} writes no text, and only models that do take adapters; "
                    f"merge {next(iter(served.adapters))} into it."
                )
            self.tokenizer = Tokenizer.load(
                served.tokenizer_folder,
                self._settings.trust_remote_code,
                on_wait=self._load_workers,
            )
            self._load_workers(self.tokenizer.size)
            self._defaults = Defaults.read(self._folder, self.tokenizer, self._settings)
            if draft and not is_draft_head(draft):
                self._check_tokenizer(draft)
            self._grammars = GrammarCompiler(self.tokenizer, self._defaults.eos_ids)
        except BaseException:
            self._workers.close()
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._workers.close()
        sandbox.close()

    def _load_workers(self, tokenizer_size: int) -> None:
        """They start on the likely size, and start again in the rare case that it was wrong."""
        if tokenizer_size == self._tokenizer_size:
            return
        if self._tokenizer_size:
            self._start_again()
        self._tokenizer_size = tokenizer_size
        changing = self._settings.changes_adapters
        self._workers.load(self._folder, tokenizer_size, {} if changing else self._served.adapters)
        self._workers.standing |= first_commands(self._served) if changing else {}

    def _start_again(self) -> None:
        self._workers.close()
        self._workers = Supervisor(self._settings, _choose_executor(self._settings))

    def _fetch_draft(self) -> Path | None:
        name = self._settings.speculate
        if not name or name in (NGRAM, MTP):
            return None
        try:
            return fetch_model(name, replace(self._settings, revision=None))
        except StartupError as error:
            raise StartupError(
                f"--speculate takes ngram, mtp, a draft model or an EAGLE-3 head, and {error}"
            ) from None

    def _check_tokenizer(self, draft: Path) -> None:
        theirs = Tokenizer.load(draft, self._settings.trust_remote_code)
        if theirs.vocabulary() != self.tokenizer.vocabulary():
            raise StartupError(
                f"The draft model's tokenizer differs from that of {self._model}; "
                "give --speculate a model of the same family, or ngram."
            )

    async def ready(self) -> Service:
        """The caller must keep `service.engine.run()` going for as long as it serves."""
        with ProgressDisplay() as display:
            info = await self._workers.wait_until_ready(
                lambda p: display.show(p.task, p.done, p.total)
            )
        log.info(
            "Loaded %s on %s in %s after %.1f s. Each rank holds up to %.2f GiB of weights and "
            "%.2f GiB of cache. The cache holds %d tokens, and a request may have %d.",
            self._model,
            info.device,
            info.dtype,
            time.monotonic() - self._began,
            info.weight_bytes / 2**30,
            info.cache_bytes / 2**30,
            info.num_blocks * info.block_size,
            info.max_model_len,
        )
        if pooling := self._pooling:
            log.info("%s", pooling.describe(info.vector_size))
        return Service(
            model=self._model,
            settings=self._settings,
            served=self._served,
            tokenizer=self.tokenizer,
            defaults=self._defaults,
            grammars=self._grammars,
            pooling=pooling,
            info=info,
            engine=Engine(self._workers, info, self._settings),
        )


def _choose_executor(settings: EngineSettings) -> Executor:
    if settings.executor == "local":
        return LocalExecutor(settings.tensor_parallel_size)
    if settings.enable_admin:
        raise StartupError(
            "--enable-admin does not work with --executor ray, whose nodes have files of their own."
        )
    if not find_spec("ray"):
        raise StartupError("--executor ray needs Ray; install Tailrace with its ray extra.")
    from ..engine.executors.ray.executor import RayExecutor

    return RayExecutor(settings)
