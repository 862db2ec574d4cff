"""Builds a native model, its draft model or head if it has one, and the runner around them."""

import copy
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..config import EngineSettings
from ..errors import StartupError
from ..loading.adapters import AdapterLoader
from ..loading.checkpoint import Checkpoint, read_config
from ..loading.heads import is_draft_head
from ..loading.quant.scheme import choose_scheme
from ..loading.unread import check_unread
from ..loading.weights import Weights
from ..models.decoder import Decoder, DeferredLastLayer
from ..models.families import read_spec
from ..models.heads.base import DraftHead, TappedDecoder
from ..models.heads.eagle import EagleHead
from ..models.heads.eagle_spec import read_eagle_spec
from ..models.heads.mtp import PredictionLayer, has_prediction_layer
from ..models.spec import ModelSpec, T5Spec
from ..models.t5 import T5
from ..ops.base import Limits
from ..protocol import MTP, NGRAM, Progress, Start
from .adapters import Adapters
from .device import check_dtype, choose_limits
from .image_encoder import ImageEncoder
from .images import Images
from .runner import Runner
from .speculation.costs import describe_drafter, describe_head

if TYPE_CHECKING:
    from ..models.towers.base import Tower

log = logging.getLogger(__name__)


def native_runner(
    start: Start,
    spec: ModelSpec | T5Spec,
    weights: Weights,
    report: Callable[[Progress], None],
    tower: "Tower | None",
) -> tuple[Runner, int]:
    """Returns the runner, and the size of its weights in bytes."""
    ops, tokenizer_size = weights.ops, min(start.tokenizer_size, spec.vocab_size)
    limits = choose_limits(start.settings, ops.device, spec.max_positions, spec.extrapolates)
    if start.adapters or start.settings.changes_adapters:
        # T5 has three embeddings in transformers, and only one here.
        weights.adapters = AdapterLoader(start, ops, spec.prefix, isinstance(spec, ModelSpec))
    if isinstance(spec, ModelSpec):
        return _decoder_runner(start.settings, spec, weights, limits, tokenizer_size, report, tower)
    limits = replace(limits, tokens=max(limits.tokens, limits.context))  # a source is never chunked
    model = T5(spec, weights)
    adapters = _finish_adapters(start.settings, weights, limits)
    return Runner(model, ops, limits, tokenizer_size, adapters=adapters), weights.bytes


def _decoder_runner(
    settings: EngineSettings,
    spec: ModelSpec,
    weights: Weights,
    limits: Limits,
    tokenizer_size: int,
    report: Callable[[Progress], None],
    tower: "Tower | None",
) -> tuple[Runner, int]:
    ops, group, speculate = weights.ops, weights.group, settings.speculate
    if speculate and limits.tokens < 2:
        raise StartupError("--speculate needs a --max-num-batched-tokens of at least 2.")
    # What drafts is loaded first, so that a wrong choice is refused in seconds.
    draft, head, reach, size = None, None, limits.context, 0
    if speculate == MTP:
        head, size = _load_prediction_layer(spec, weights, limits)
    elif speculate and speculate != NGRAM:
        is_head = is_draft_head(folder := Path(speculate))
        try:
            if is_head:
                head, size = _load_eagle(folder, spec, weights, limits)
            else:
                draft, reach, size = _load_draft(folder, weights, limits, tokenizer_size, report)
        except StartupError as error:
            what = f"head in {folder}" if is_head else "model"
            raise StartupError(f"The draft {what} is unusable: {error}") from None
    if speculate != MTP and group.rank == 0 and has_prediction_layer(spec, weights):
        log.info("The checkpoint's prediction layer is unused; --speculate mtp drafts with it.")

    decoder, images, drafter = Decoder(spec, weights, limits.context), None, None
    if head:
        drafter = describe_head(ops.device, limits, head, spec)
    elif speculate:
        drafter = describe_drafter(ops.device, limits, reach, size / weights.bytes)
    if tower:
        images = Images(ImageEncoder(tower, ops, limits), ops, limits, decoder.first_rope)
        size += tower.bytes
        if weights.adapters:
            weights.adapters.check_spare_tower()
    model = TappedDecoder(decoder, head, limits.tokens) if head else DeferredLastLayer(decoder)
    adapters = _finish_adapters(settings, weights, limits)
    runner = Runner(model, ops, limits, tokenizer_size, drafter, draft, group, adapters, images)
    return runner, weights.bytes + size


def _finish_adapters(settings: EngineSettings, weights: Weights, limits: Limits) -> Adapters | None:
    if not (loader := weights.adapters):
        return None
    adapters = Adapters(loader, settings.max_loras, limits)
    weights.bytes += adapters.bytes
    return adapters


def _load_prediction_layer(
    spec: ModelSpec, large: Weights, limits: Limits
) -> tuple[DraftHead, int]:
    """Returns the head, and the size of its weights in bytes."""
    if not has_prediction_layer(spec, large):
        reason = "Tailrace reads one only from Qwen3.5, Qwen3-Next, GLM and DeepSeek"
        if spec.prediction:
            reason = f"this checkpoint lacks {spec.prediction.state_norm}.weight"
        raise StartupError(
            f"--speculate mtp needs a prediction layer, and {reason}; "
            "give it ngram, an EAGLE-3 head or a draft model."
        )
    weights = copy.copy(large)
    weights.adapters, weights.bytes = None, 0
    return PredictionLayer(spec, weights, limits.context), weights.bytes


def _load_eagle(
    folder: Path, target: ModelSpec, large: Weights, limits: Limits
) -> tuple[DraftHead, int]:
    checkpoint = Checkpoint(folder)
    config = read_config(folder, checkpoint)
    spec, scheme = read_eagle_spec(config, target), choose_scheme(folder, config, None)
    weights = Weights(checkpoint, large.ops, large.group, lambda _: None, "model.", scheme)
    head = EagleHead(spec, weights, limits.context)
    check_unread(checkpoint, config)
    return head, weights.bytes


def _load_draft(
    folder: Path,
    large: Weights,
    limits: Limits,
    tokenizer_size: int,
    report: Callable[[Progress], None],
) -> tuple[Decoder, int, int]:
    """Returns the model, how many positions it reaches, and the size of its weights in bytes."""
    checkpoint = Checkpoint(folder)
    config = read_config(folder, checkpoint)
    kind, spec = config.text("model_type"), read_spec(config)
    if not isinstance(spec, ModelSpec):
        raise StartupError(f"{kind!r} models cannot draft; give --speculate another, or ngram.")
    check_dtype(large.ops.dtype, config, spec)
    if spec.vocab_size < tokenizer_size:
        raise StartupError(
            f"it knows only {spec.vocab_size} of the {tokenizer_size} tokens; "
            "give --speculate another, or ngram."
        )

    def report_draft(progress: Progress) -> None:
        report(Progress("Loading the draft model", progress.done, progress.total))

    scheme = choose_scheme(folder, config, None)
    weights = Weights(checkpoint, large.ops, large.group, report_draft, spec.prefix, scheme)
    reach = limits.context if spec.extrapolates else min(limits.context, spec.max_positions)
    draft = Decoder(spec, weights, reach)
    check_unread(checkpoint, config)
    return draft, reach, weights.bytes
