"""From a model folder to a runner that is ready for its first step."""

from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from ..config import EngineSettings
from ..errors import StartupError
from ..kv_cache.groups import peak_blocks, pool_size
from ..loading.checkpoint import Checkpoint, read_config
from ..loading.quant.scheme import Scheme, choose_scheme
from ..loading.sentence_transformers import read_pooling
from ..loading.unread import check_unread
from ..loading.weights import Weights
from ..models.encoder import EncoderSpec
from ..models.families import read_spec
from ..models.spec import ModelSpec
from ..ops.base import Ops
from ..ops.quantized import BITS
from ..protocol import Progress, Ready, Start
from .assembly import native_runner
from .device import choose_dtype, choose_ops, join_group, open_device
from .image_encoder import load_tower
from .memory import MemoryGauge, is_out_of_memory, run_worst_steps
from .pooling import PoolingRunner, pooling_runner, read_pooled_spec
from .runner import Runner

_MOST_STEPS_IN_FLIGHT = 3


def load_runner(start: Start, report: Callable[[Progress], None]) -> tuple[Runner, Ready]:
    settings, folder = start.settings, Path(start.folder)
    checkpoint = Checkpoint(folder)
    config = read_config(folder, checkpoint)
    scheme = choose_scheme(folder, config, settings.quantize)
    pooling = read_pooling(folder, settings)
    pooled = read_pooled_spec(config, pooling) if pooling else None
    spec = None if isinstance(pooled, EncoderSpec) else pooled or read_spec(config)
    if pooled and not spec and config.text("dtype", "torch_dtype", default="") != "bfloat16":
        config = config.with_values(
            {"dtype": "float16"}
        )  # an encoder's values are small, so they fit
    kind = config.text("model_type")
    if settings.speculate and not isinstance(spec, ModelSpec):
        raise StartupError(f"{kind!r} models cannot verify drafts; drop --speculate.")
    device = open_device(settings, start.rank)
    ops = choose_ops(settings, device, choose_dtype(settings, config, device, spec))
    group = join_group(settings, start.rank, start.rendezvous, device)

    gauge = MemoryGauge(settings, device)
    gauge.check_weights_fit(_least_bytes(checkpoint, scheme, ops) // group.size)
    image_refusal = f"Tailrace gives this {kind!r} model only text"
    try:
        runner: Runner
        if pooling and pooled:
            weights = Weights(checkpoint, ops, group, report, pooled.prefix, scheme)
            runner, weight_bytes = pooling_runner(start, pooled, pooling, weights), weights.bytes
            check_unread(checkpoint, config)
        elif spec:
            weights = Weights(checkpoint, ops, group, report, spec.prefix, scheme)
            tower, image_refusal = load_tower(folder, config, spec, settings, checkpoint, ops)
            runner, weight_bytes = native_runner(start, spec, weights, report, tower)
            check_unread(checkpoint, config)
        else:
            from .fallback import load_fallback  # importing transformers takes seconds

            runner, weight_bytes = load_fallback(start, config, ops, scheme)
        ops.compile(runner.token_counts, partial(run_worst_steps, runner))
        ops.prepare(runner.token_counts)
        num_blocks = group.minimum(gauge.cache_blocks(runner))
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise gauge.too_large("It ran out while loading") from None

    if pooling and pooling.needs_whole_texts and not settings.kv_cache_tokens:
        step = -(-runner.limits.tokens // ops.block_size)  # no block outlives its step
        num_blocks = min(num_blocks, _MOST_STEPS_IN_FLIGHT * step + runner.limits.sequences)
    max_len = _fit_context(settings, runner, num_blocks)
    runner.allocate_cache(num_blocks)
    if ops.uses_graphs and group.capturable and not settings.enforce_eager:
        runner.capture_graphs(report)
    return runner, Ready(
        device=torch.cuda.get_device_name() if device.type == "cuda" else "cpu",
        dtype=str(ops.dtype).removeprefix("torch."),
        vocab_size=runner.tokenizer_size,
        max_model_len=max_len,
        token_budget=runner.limits.tokens,
        block_size=ops.block_size,
        num_blocks=num_blocks,
        weight_bytes=weight_bytes,
        cache_bytes=runner.cache_bytes(num_blocks),
        reuses_prefixes=runner.reuses_prefixes and settings.enable_prefix_caching,
        cache_groups=runner.cache_groups,
        token_tile=ops.token_tile,
        decoder_start=runner.encoder.decoder_start if runner.encoder else None,
        drafter=runner.drafter,
        vector_size=runner.vector_size if isinstance(runner, PoolingRunner) else 0,
        image_refusal=image_refusal,
    )


def _least_bytes(checkpoint: Checkpoint, scheme: Scheme, ops: Ops) -> int:
    """Of the loaded weights. A model that fails by less is caught when memory runs out."""
    bits = 16 if ops.widens_weights or scheme.read else 8 * ops.dtype.itemsize
    if scheme.rounding:
        bits = BITS[scheme.rounding]
    return checkpoint.floats * bits // 8 + checkpoint.packed_bytes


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
