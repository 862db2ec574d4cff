"""From a model folder to a runner that is ready for its first step."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch

from ..config import EngineSettings
from ..errors import StartupError
from ..model_files import read_json
from ..protocol import Progress, Ready, Start
from .checkpoint import Checkpoint
from .decoder import Decoder
from .device import choose_dtype, choose_ops, join_group, open_device
from .families import read_spec
from .memory import MemoryGauge
from .model_config import ModelConfig
from .ops.base import Limits
from .runner import Runner
from .weights import Weights

log = logging.getLogger(__name__)


def load_runner(start: Start, report: Callable[[Progress], None]) -> tuple[Runner, Ready]:
    settings, folder = start.settings, Path(start.folder)
    config = ModelConfig(read_json(folder / "config.json"))
    spec = read_spec(config)
    device = open_device(settings, start.rank)
    ops = choose_ops(device, choose_dtype(settings, config, device))
    group = join_group(settings, start.rank, start.rendezvous, device)
    limits = _limits(settings, spec.max_positions, device)
    tokenizer_size = min(start.tokenizer_size, spec.vocab_size)

    checkpoint = Checkpoint(folder)
    gauge = MemoryGauge(settings, device)
    gauge.check_weights_fit(checkpoint.values * ops.dtype.itemsize // group.size)
    weights = Weights(checkpoint, ops, group, report, spec.names.prefix)
    try:
        runner = Runner(Decoder(spec, weights, limits.context), ops, limits, tokenizer_size)
        num_blocks = group.minimum(gauge.cache_blocks(runner, tokenizer_size))
    except torch.OutOfMemoryError:
        raise gauge.too_large("It ran out while loading") from None
    if start.rank == 0:
        _warn_of_unread(checkpoint)
    max_len = _fit_context(settings, limits.context, num_blocks * ops.block_size)
    runner.cache = runner.layout.allocate(num_blocks, device)
    if ops.uses_graphs and group.capturable:
        runner.capture_graphs(report)
    return runner, Ready(
        device=torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
        dtype=str(ops.dtype).removeprefix("torch."),
        vocab_size=tokenizer_size,
        max_model_len=max_len,
        token_budget=limits.tokens,
        block_size=ops.block_size,
        num_blocks=num_blocks,
        weight_bytes=weights.bytes,
        cache_bytes=num_blocks * runner.layout.block_bytes,
    )


def _limits(settings: EngineSettings, max_positions: int, device: torch.device) -> Limits:
    context = settings.max_model_len or max_positions
    if context > max_positions:
        raise StartupError(
            f"--max-model-len is {context}, but the model reaches only {max_positions} tokens."
        )
    tokens = settings.max_num_batched_tokens or (8192 if device.type == "cuda" else 512)
    return Limits(min(tokens, settings.max_num_seqs * context), settings.max_num_seqs, context)


def _fit_context(settings: EngineSettings, context: int, cache_tokens: int) -> int:
    if settings.max_model_len and context > cache_tokens:
        raise StartupError(
            f"--max-model-len is {context}, but the cache holds only {cache_tokens} tokens; "
            "lower it, or raise --kv-cache-tokens or --gpu-memory-utilization."
        )
    return min(context, cache_tokens)


def _warn_of_unread(checkpoint: Checkpoint) -> None:
    buffers = ("attn.bias", "attention.bias", "masked_bias", "inv_freq")  # of old checkpoints
    unread = sorted(name for name in checkpoint.unread if not name.endswith(buffers))
    if unread:
        log.warning("config.json has no use for %d tensors, such as %s.", len(unread), unread[0])
