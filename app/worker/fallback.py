"""Finds, by trial runs, the fastest way to run a transformers model that gives its own logits."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import StartupError, first_line
from ..loading.model_config import ModelConfig
from ..loading.pretrained import load_pretrained
from ..loading.quant.scheme import Scheme
from ..models.fallback.packed import PackedModel, may_be_packed
from ..models.fallback.sequential import SequentialModel
from ..ops.base import Limits, Ops
from ..protocol import Admission, Sampling, Start, StepPlan
from .device import choose_limits
from .runner import Runner

log = logging.getLogger(__name__)

_LENGTH_KEYS = "max_position_embeddings", "n_positions", "max_seq_len", "seq_length"
_MAX_STEP_TOKENS = 2048  # a step may hold logits for all of its tokens


def load_fallback(
    start: Start, config: ModelConfig, ops: Ops, scheme: Scheme
) -> tuple[Runner, int]:
    """Returns the runner, and the size of its weights in bytes."""
    settings, model_type = start.settings, config.text("model_type")
    if settings.tensor_parallel_size > 1:
        raise StartupError(
            f"{model_type!r} models run through transformers, on one rank; "
            "drop --tensor-parallel-size."
        )
    if start.adapters:
        raise StartupError(
            f"{model_type!r} models run through transformers, without adapters; "
            f"merge {next(iter(start.adapters))} into its base model."
        )
    model = load_pretrained(start, config, ops, scheme)
    text = model.config.get_text_config()
    length = next((n for key in _LENGTH_KEYS if (n := getattr(text, key, None) or 0) > 0), None)
    limits = choose_limits(settings, ops.device, length or 2048, extrapolates=length is None)
    limits = replace(limits, tokens=min(limits.tokens, _MAX_STEP_TOKENS))
    with _unrounded_inputs(model):
        runner = _fastest_runner(model, ops, limits, min(start.tokenizer_size, text.vocab_size))
    lacks = "repeatable output, CUDA graphs and tensor parallelism"
    lacks = lacks if runner.reuses_prefixes else f"batching, prefix reuse, {lacks}"
    log.warning("This %s model runs through transformers, so without %s.", model_type, lacks)
    return runner, model.get_memory_footprint()


def _fastest_runner(module: Any, ops: Ops, limits: Limits, tokenizer_size: int) -> Runner:
    shape = min(2, limits.sequences), min(9, limits.context)
    texts = np.random.default_rng(0).integers(tokenizer_size, size=shape)
    wanted = _plain_logits(module, ops.upload(texts))[:, -1].float()
    if may_be_packed(module):
        own_attention = module.config._attn_implementation
        runner = Runner(PackedModel(module, ops), ops, limits, tokenizer_size)
        if _gives_logits(runner, texts.tolist(), wanted):
            return runner
        module.set_attn_implementation(own_attention)
    sequential = SequentialModel(module, ops)
    runner = Runner(sequential, ops, limits, tokenizer_size)
    sequential.keeps_state = _gives_logits(runner, texts.tolist(), wanted)
    return runner


def _plain_logits(module: Any, token_ids: Tensor) -> Tensor:
    try:
        logits: Tensor = module(input_ids=token_ids, use_cache=False).logits
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # often shipped code that was written for an older transformers
        raise StartupError(f"transformers cannot run this model: {first_line(error)}") from None
    return logits


def _gives_logits(runner: Runner, texts: list[list[int]], wanted: Tensor) -> bool:
    """A prefill of all but the last token of each text, and then a decode."""
    count, length, groups = len(texts), len(texts[0]), len(runner.cache_groups)
    runner.allocate_cache(count)
    plan = StepPlan(
        [Admission(at, text, length, Sampling()) for at, text in enumerate(texts)],
        [(at, group, 0, [at * groups + group]) for at in range(count) for group in range(groups)],
    )
    try:
        for start, end in ((0, length - 1), (length - 1, length)):
            plan.seq_indices = list(range(count))
            plan.starts, plan.counts = [start] * count, [end - start] * count
            got, plan = runner.forward(plan).hidden.float(), StepPlan()
    except Exception:  # whatever the model's code objects to, there is a plainer way to run it
        return False
    error = (got - wanted).norm() / (wanted - wanted.mean(1, keepdim=True)).norm()
    return bool(error < max(1e-3, 16 * torch.finfo(runner.ops.dtype).eps))


@contextmanager
def _unrounded_inputs(model: Any) -> Iterator[None]:
    """LLM.int8 rounds inputs by the batch, which fails the runners' trials. It spares outliers."""
    layers = [m for m in model.modules() if type(m).__name__ == "Linear8bitLt"]
    thresholds = [layer.state.threshold for layer in layers]
    for layer in layers:
        layer.state.threshold = 1e-6
    yield
    for layer, threshold in zip(layers, thresholds, strict=True):
        layer.state.threshold = threshold
