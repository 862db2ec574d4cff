"""From a model folder to a runner that is ready for its first step."""

import dataclasses
import gc
from bisect import bisect_right
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from msgspec.structs import replace
from torch import Tensor

from ..config import EngineSettings
from ..errors import StartupError
from ..kv_cache.groups import peak_blocks, pool_size
from ..loading.inventory import Inventory, Overwrite, Rehearsal, Untracked
from ..loading.transfer import sharing_the_gil, transfers
from ..ops.base import Ops
from ..ops.findings import FINDINGS, remembered
from ..ops.threads import torch_threads
from ..protocol import SLEEPING_PARTS, Progress, Ready, Start
from ..sharding.group import Unconnected
from .device import choose_ops, join_group, open_device
from .graphs import capturing
from .memory import MemoryGauge, is_out_of_memory, run_worst_steps
from .pooling import PoolingRunner
from .runner import Runner
from .source import Built, Source

if TYPE_CHECKING:
    from .sleep import SleepingMemory


class LoadedModel:
    """A rank's model. On a CPU, new weights and waking may replace `runner`, so do not keep it."""

    def __init__(self, start: Start, report: Callable[[Progress], None]) -> None:
        FINDINGS.clear()
        FINDINGS.update(start.findings or {})
        self.start, settings = start, start.settings
        source = Source(start)
        self.identity = source.identity
        self._device = device = open_device(settings, start.rank)
        self._threads, self._dtype = torch.get_num_threads(), source.dtype(device)
        self._group = group = join_group(settings, start.rank, start.rendezvous, device)
        in_background = device.type == "cuda"
        self._inventory = Inventory(in_background) if _keeps_addresses(device) else Untracked()
        self._memory, self._weights_dropped = _sleeping_memory(settings, device), False
        ops, memory = self._new_ops(), self._memory

        gauge = MemoryGauge(settings, device)
        gauge.check_weights_fit(source.least_bytes(ops) // group.size)
        try:
            with sharing_the_gil():  # matrices reach a GPU while its kernels compile
                with memory.weights.filling() if memory else nullcontext():
                    built = source.build(ops, group, report, self._inventory)
                self.runner = runner = built.runner
                self._packed_adapters = runner.adapters.packed if runner.adapters else {}
                self._inventory.finish(runner.models)
                ops.compile(runner.token_counts, partial(run_worst_steps, runner))
                if self._inventory.in_background:
                    transfers(device).wait()  # copies would disturb the trials' timing
            ops.prepare(runner.token_counts)
            [num_blocks] = remembered("blocks", lambda: [group.minimum(gauge.cache_blocks(runner))])
            if isinstance(runner, PoolingRunner) and not settings.kv_cache_tokens:
                num_blocks = runner.useful_blocks(num_blocks)
            self.ready = _describe(settings, built, num_blocks)
            with memory.cache.filling() if memory else nullcontext():
                runner.allocate_cache(num_blocks)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise gauge.too_large("It ran out while loading") from None
        if ops.uses_graphs and group.capturable and not settings.enforce_eager:
            new_pool = memory.graph_pool if memory else torch.cuda.graph_pool_handle
            # Streams wait for a restart. But neither NCCL nor sleep should meet a late recording.
            restarts = start.findings is not None
            with capturing(new_pool, on_demand=restarts and group.size == 1 and not memory):
                runner.capture_graphs(report)

    def replace_weights(
        self, folder: Path | None = None, tensors: Mapping[str, Tensor] | None = None
    ) -> None:
        """With a folder's, or the present one's, and whole `tensors` laid over them.

        Nothing has changed after a StartupError, which means that they do not fit, or after a
        NotImplementedError, which means that only new workers can take them.
        """
        start = replace(self.start, folder=str(folder or self.start.folder))
        source = Source(start, tensors)
        source.check_same_model(self.identity)
        if (dtype := source.dtype(self._device)) != self._dtype:
            raise StartupError(
                f"It would run in {dtype}, but the model runs in {self._dtype}; start with --dtype."
            )
        with torch_threads(self._threads):  # as many as the first load had
            if _keeps_addresses(self._device):
                self._overwrite(start, tensors)
            else:
                self._rebuild(source)
        self.start, self._weights_dropped = start, False

    def sleep(self, level: int) -> None:
        """The cache is dropped. At level 1 the weights go to the host, and at 2 are dropped too."""
        drops = level > 1 or self._weights_dropped
        if self._memory:
            self._forget_images()
            self._memory.sleep(self._inventory.large_tensors() if drops else ())
        elif self._device.type != "cpu":
            raise StartupError("On a GPU, a model can sleep only if it started with enable_admin.")
        elif not drops:
            self.runner.allocate_cache(self.ready.num_blocks)  # which is free until it is written
        elif not self._weights_dropped:
            del self.runner
            _collect_garbage()
        self._weights_dropped = drops

    def wake(self, tags: Collection[str] = SLEEPING_PARTS) -> None:
        """Weights that were dropped are read from the present folder."""
        if "weights" in tags and self._weights_dropped:
            self.replace_weights()
        elif "weights" in tags and self._memory:
            self._memory.wake_weights()
        if "kv_cache" in tags and self._memory:
            self._memory.wake_cache()

    def _rebuild(self, source: Source) -> None:
        """Beside the old model, which a failure so leaves as it was."""
        ops = self._new_ops()
        built = source.build(ops, self._group, lambda _: None, Untracked())
        self._check_same_service(built)
        ops.prepare(built.runner.token_counts)
        built.runner.allocate_cache(self.ready.num_blocks)
        if built.runner.adapters:
            built.runner.adapters.packed = self._packed_adapters
        self.runner = built.runner
        _collect_garbage()

    def _overwrite(self, start: Start, tensors: Mapping[str, Tensor] | None) -> None:
        """Twice: first to see that it will work."""
        if not self.identity.spec or self.identity.pooling:
            raise NotImplementedError("This kind of model takes no new weights in place.")
        plain = dataclasses.replace(start.settings, enable_lora=False, lora_modules=None)
        start = replace(start, settings=plain, adapters={})  # which stay as they are
        if self._memory:
            self._memory.wake_weights()
        try:
            self._build_again(Source(start, tensors), Rehearsal(self._inventory))
        except torch.OutOfMemoryError:
            raise NotImplementedError("The GPU has no room for a layer of new weights.") from None
        try:
            self._build_again(Source(start, tensors), Overwrite(self._inventory))
        except (StartupError, NotImplementedError) as error:
            raise RuntimeError(f"Only some of the weights were replaced. {error}") from None
        self._forget_images()
        if self.runner.adapters:
            self.runner.adapters.loader.forget_base()
        gc.collect()
        torch.cuda.empty_cache()

    def _build_again(self, source: Source, inventory: Inventory) -> None:
        built = source.build(self._new_ops(), Unconnected(self._group), lambda _: None, inventory)
        self._check_same_images(built)
        inventory.finish(built.runner.models)

    def _check_same_service(self, built: Built) -> None:
        self._check_same_images(built)
        old, new = self.ready, _describe(self.start.settings, built, self.ready.num_blocks)
        new.image_refusal = old.image_refusal  # which may name the folder
        if self.identity.spec:  # the files may hold it in wider floats
            new.weight_bytes, new.drafter = old.weight_bytes, old.drafter
        if new != old:
            raise StartupError("Its weights are of another shape than those being served.")

    def _check_same_images(self, built: Built) -> None:
        if bool(built.image_refusal) != bool(self.ready.image_refusal):
            cause = built.image_refusal or self.ready.image_refusal
            raise StartupError(
                f"Only one of the old and the new model takes images, since {cause}."
            )

    def _forget_images(self) -> None:
        if self.runner.images:
            self.runner.images.encoder.forget()

    def _new_ops(self) -> Ops:
        return choose_ops(self.start.settings, self._device, self._dtype)


def load_runner(start: Start, report: Callable[[Progress], None]) -> tuple[Runner, Ready]:
    model = LoadedModel(start, report)
    return model.runner, model.ready


def _keeps_addresses(device: torch.device) -> bool:
    """A GPU's graphs need that. On a CPU, it is simpler to build a new model."""
    return device.type == "cuda"


def _sleeping_memory(settings: EngineSettings, device: torch.device) -> "SleepingMemory | None":
    if device.type == "cpu" or not settings.enable_admin:
        return None
    from .sleep import SleepingMemory  # it needs cuda.bindings

    return SleepingMemory(device)


def _collect_garbage() -> None:
    """The worker has frozen what start-up made, and a model has cycles."""
    was_frozen = gc.get_freeze_count()
    gc.unfreeze()
    gc.collect()
    if was_frozen:
        gc.freeze()


def _describe(settings: EngineSettings, built: Built, num_blocks: int) -> Ready:
    runner, ops = built.runner, built.runner.ops
    return Ready(
        device=torch.cuda.get_device_name() if ops.device.type == "cuda" else "cpu",
        dtype=str(ops.dtype).removeprefix("torch."),
        vocab_size=runner.tokenizer_size,
        max_model_len=_fit_context(settings, runner, num_blocks),
        token_budget=runner.limits.tokens,
        block_size=ops.block_size,
        num_blocks=num_blocks,
        weight_bytes=built.weight_bytes,
        cache_bytes=runner.cache_bytes(num_blocks),
        reuses_prefixes=runner.reuses_prefixes and settings.enable_prefix_caching,
        cache_groups=runner.cache_groups,
        token_tile=ops.token_tile,
        decoder_start=runner.encoder.decoder_start if runner.encoder else None,
        drafter=runner.drafter,
        vector_size=runner.vector_size if isinstance(runner, PoolingRunner) else 0,
        image_refusal=built.image_refusal,
        findings=FINDINGS,
    )


def _fit_context(settings: EngineSettings, runner: Runner, num_blocks: int) -> int:
    groups, limits, block_size = runner.cache_groups, runner.limits, runner.ops.block_size
    cache_tokens = bisect_right(
        range(1, limits.context + 1),
        pool_size(groups, num_blocks),
        key=lambda length: peak_blocks(groups, block_size, length, length, limits.tokens),
    )
    if cache_tokens < (settings.max_model_len or 1):
        raise StartupError(
            f"The cache has room for a request of only {cache_tokens} tokens; lower "
            "--max-model-len, or raise --kv-cache-tokens or --gpu-memory-utilization."
        )
    return cache_tokens
