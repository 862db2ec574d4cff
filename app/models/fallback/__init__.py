"""Serves any other causal model through transformers' own code."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...errors import StartupError
from ...loading.model_config import ModelConfig
from ...loading.pretrained import load_pretrained
from ...loading.quant.scheme import Scheme
from ...ops.base import Ops
from ...protocol import Start
from ...worker.device import choose_limits
from ...worker.runner import Runner
from .packed import try_packed
from .sequential import SequentialRunner

log = logging.getLogger(__name__)

_LENGTH_KEYS = "max_position_embeddings", "n_positions", "max_seq_len", "seq_length"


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
    model = load_pretrained(start, config, ops, scheme)
    text = model.config.get_text_config()
    length = next((n for key in _LENGTH_KEYS if (n := getattr(text, key, None) or 0) > 0), None)
    limits = choose_limits(settings, ops.device, length or 2048, extrapolates=length is None)
    tokenizer_size = min(start.tokenizer_size, text.vocab_size)

    lacks = "repeatable output, CUDA graphs and tensor parallelism"
    with _unrounded_inputs(model):
        runner: Runner | None = try_packed(model, ops, limits, tokenizer_size)
        if not runner:
            runner = SequentialRunner(model, ops, limits, tokenizer_size)
            lacks = f"batching, prefix reuse, {lacks}"
    log.warning("This %s model runs through transformers, so without %s.", model_type, lacks)
    return runner, model.get_memory_footprint()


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
