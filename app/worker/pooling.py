"""Builds and runs a model whose steps end in a vector for each text, instead of a token."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from ..config import EngineSettings
from ..errors import StartupError
from ..loading.checkpoint import Checkpoint
from ..loading.model_config import ModelConfig
from ..loading.pooling import HeadActivation, PoolingConfig
from ..loading.weights import Weights
from ..models.base import Model
from ..models.decoder import Decoder
from ..models.encoder import EncoderSpec, TextEncoder
from ..models.families import bert, read_spec
from ..models.spec import ModelSpec
from ..ops.base import Limits
from ..protocol import MAX_STEPS_IN_FLIGHT, Progress, Start, StepPlan, StepResult
from ..sharding.layers import Projection
from .device import choose_dtype, choose_limits
from .pooler import HeadLayer, Pooler
from .runner import Forward, Runner


class PoolingRunner(Runner):
    def __init__(
        self,
        model: Model,
        weights: Weights,
        limits: Limits,
        tokenizer_size: int,
        config: PoolingConfig,
        pooler: Pooler,
    ) -> None:
        super().__init__(model, weights.ops, limits, tokenizer_size, group=weights.group)
        self._pooler, self._skips_prompts = pooler, not config.pools_prompt
        self._needs_whole_texts = config.needs_whole_texts
        self.vector_size = pooler.vector_size
        self.reuses_prefixes &= not config.needs_whole_texts
        self.token_counts = sorted({*self.token_counts, *pooler.buckets.sizes})

    def useful_blocks(self, num_blocks: int) -> int:
        """If texts are never cut, no block outlives its step."""
        if not self._needs_whole_texts:
            return num_blocks
        step = -(-self.limits.tokens // self.ops.block_size)
        return min(num_blocks, MAX_STEPS_IN_FLIGHT * step + self.limits.sequences)

    def capture_graphs(self, report: Callable[[Progress], None]) -> None:
        self._model.capture_graphs(report, "Capturing CUDA graphs")

    def forward(self, plan: StepPlan) -> Forward:
        if isinstance(model := self._model.model, TextEncoder):
            splits = [0 if self._skips_prompts else each.split for each in plan.admissions]
            model.plan([each.tokens for each in plan.admissions], splits)
        return super().forward(plan)

    def sample(self, step: Forward, masks: dict[int, bytes]) -> Callable[[], StepResult]:
        plan, chunks = step.plan, np.array(step.plan.sampled, np.int32)
        if not plan.sampled:
            vectors = torch.empty(0)
        else:
            skipped = np.zeros_like(chunks)
            if self._skips_prompts and self._needs_whole_texts:  # then each chunk is an admission
                skipped[:] = [each.split for each in plan.admissions]
            starts, ends = step.bounds[chunks], step.bounds[chunks + 1]
            vectors = self._pooler(step.hidden, starts, ends, skipped).to("cpu", non_blocking=True)
        done = torch.cuda.current_stream().record_event() if step.hidden.is_cuda else None

        def result() -> StepResult:
            if done:
                done.synchronize()
            return StepResult([0] * len(chunks), vectors=[row.tobytes() for row in vectors.numpy()])

        return result


def read_pooled_spec(config: ModelConfig, pooling: PoolingConfig) -> EncoderSpec | ModelSpec:
    if pooling.is_encoder:
        return bert.spec(config)
    if not isinstance(spec := read_spec(config), ModelSpec):
        raise StartupError(
            f"Tailrace cannot embed or score with {config.text('model_type')!r} models; it can "
            "with BERT, DistilBERT, RoBERTa, XLM-RoBERTa, MPNet and its native decoders."
        )
    return replace(spec, tied_head=True, logit_scale=1.0)  # so that it needs no head


def encoder_dtype(
    settings: EngineSettings, config: ModelConfig, device: torch.device
) -> torch.dtype:
    """An encoder's values are small, so they fit in float16, which has more digits."""
    if config.text("dtype", "torch_dtype", default="") != "bfloat16":
        config = config.with_values({"dtype": "float16"})
    return choose_dtype(settings, config, device)


def pooling_runner(
    start: Start, spec: EncoderSpec | ModelSpec, config: PoolingConfig, weights: Weights
) -> PoolingRunner:
    settings, ops, reach = start.settings, weights.ops, spec.max_positions
    length = settings.max_model_len or min(
        config.max_len or config.tokenizer_max_len or reach, reach
    )
    limits = choose_limits(replace(settings, max_model_len=length), ops.device, reach, False)
    if config.needs_whole_texts:
        limits = replace(limits, tokens=max(limits.tokens, limits.context))
    model: Model
    if isinstance(spec, EncoderSpec):
        model = TextEncoder(spec, weights, limits.tokens)
    else:
        model = Decoder(spec, weights, limits.context)
    head = _classifier(spec, weights) if config.is_cross_encoder else _dense(spec, config, weights)
    pooler = Pooler(ops, config.modes, spec.hidden_size, head, min(limits.sequences, limits.tokens))
    tokenizer_size = min(start.tokenizer_size, spec.vocab_size)
    return PoolingRunner(model, weights, limits, tokenizer_size, config, pooler)


def _classifier(spec: EncoderSpec | ModelSpec, weights: Weights) -> list[HeadLayer]:
    def layer(name: str, activation: HeadActivation, outputs: int) -> HeadLayer:
        weight = weights.unquantized(Projection(name, outputs, spec.hidden_size))
        bias = weights.whole(f"{name}.bias", outputs) if weights.has(f"{name}.bias") else None
        return HeadLayer(weights.ops, weight, bias, activation)

    if isinstance(spec, ModelSpec):
        return [layer("score", "identity", 1)]
    first, last = spec.classifier
    return [layer(*first, spec.hidden_size), layer(*last, 1)]


def _dense(
    spec: EncoderSpec | ModelSpec, config: PoolingConfig, weights: Weights
) -> list[HeadLayer]:
    layers, width = [], spec.hidden_size * len(config.modes)
    for dense in config.dense:
        if dense.inputs != width:
            raise StartupError(f"{dense.folder} takes {dense.inputs} inputs, but gets {width}.")
        checkpoint, width = Checkpoint(dense.folder), dense.outputs
        weight = checkpoint.tensor("linear.weight", dense.outputs, dense.inputs)
        bias = checkpoint.tensor("linear.bias", dense.outputs) if dense.bias else None
        layers.append(HeadLayer(weights.ops, weight, bias, dense.activation))
    return layers
