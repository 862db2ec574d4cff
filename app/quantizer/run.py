"""From a model and some text to a GPTQ checkpoint."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..chat.template import ChatTemplate
from ..errors import StartupError
from ..loading.checkpoint import Checkpoint, read_config
from ..loading.hub import fetch_model
from ..loading.model_config import ModelConfig
from ..loading.quant.scheme import stored_settings
from ..loading.unread import check_unread
from ..models.families import read_spec
from ..models.spec import ModelSpec
from ..progress import ProgressDisplay
from ..sharding.layers import Projection
from ..text.tokenizer import Tokenizer
from ..worker.device import choose_dtype, choose_ops, open_device
from .calibration import Calibration
from .dataset import read_pieces
from .output import check_writable, write_checkpoint
from .settings import QuantizeSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class QuantizeResult:
    """The perplexities are on `held_out_tokens` of the data set that calibration did not see."""

    perplexity_before: float
    perplexity_after: float
    held_out_tokens: int


def quantize(
    model: str | os.PathLike[str], out: str | os.PathLike[str], **options: Any
) -> QuantizeResult:
    """Write a GPTQ checkpoint of `model` to the new folder `out`.

    The options are the flags of `tailrace quantize`, and `dataset` is required.
    """
    return run(os.fspath(model), Path(out), QuantizeSettings.from_options(options))


@torch.inference_mode()
def run(model: str, out: Path, settings: QuantizeSettings) -> QuantizeResult:
    assert settings.dataset
    check_writable(out := out.expanduser())
    folder = fetch_model(model, settings.engine)
    checkpoint = Checkpoint(folder)
    config = read_config(folder, checkpoint)
    spec = _decoder_spec(folder, config)

    tokenizer = Tokenizer.load(folder, settings.trust_remote_code)
    template = ChatTemplate.of(tokenizer, None)
    length = min(settings.sample_length, spec.max_positions)
    pieces = read_pieces(settings.dataset, tokenizer, template, settings.samples, length)
    texts, held_out = map(torch.tensor, pieces)
    if max(texts.max().item(), held_out.max().item()) >= spec.vocab_size:
        raise StartupError(f"{model}'s tokenizer has tokens that the model lacks; replace it.")

    device = open_device(settings.engine, 0)
    if device.type == "cuda":  # a worker needs a stream of its own, but the caller expects this one
        torch.cuda.set_stream(torch.cuda.default_stream())
    ops = choose_ops(settings.engine, device, choose_dtype(settings.engine, config, device, spec))
    try:
        calibration = Calibration(spec, checkpoint, ops, length)
        _check_shapes(calibration.projections, settings)
        checkpoint.unread -= _read_later(checkpoint, spec, calibration.projections)
        check_unread(checkpoint, config)
        with ProgressDisplay() as display:
            done = calibration.run(
                texts,
                held_out,
                settings.bits,
                settings.group_size,
                lambda progress: display.show(progress.task, progress.done, progress.total),
            )
    except torch.OutOfMemoryError:
        raise StartupError(f"One layer does not fit on {device}; use --device cpu.") from None

    tensors = _all_tensors(checkpoint, spec, calibration.projections, done.tensors)
    write_checkpoint(out, folder, tensors, config.values, _quantization_config(settings))
    scored = held_out[:, 1:].numel()
    return QuantizeResult(done.perplexity_before, done.perplexity_after, scored)


def _decoder_spec(folder: Path, config: ModelConfig) -> ModelSpec:
    if stored_settings(folder, config):
        raise StartupError("The model is already quantized; start from its original checkpoint.")
    if not isinstance(spec := read_spec(config), ModelSpec):
        model_type = config.text("model_type")
        raise StartupError(
            f"tailrace quantize does not take {model_type!r} models; "
            "serve this one with --quantize int8 or nf4."
        )
    return spec


def _check_shapes(projections: list[Projection], settings: QuantizeSettings) -> None:
    per_word, size = 32 // settings.bits, settings.group_size
    if odd := next((p for p in projections if p.inputs % per_word or p.outputs % per_word), None):
        raise StartupError(
            f"{odd.name} is {odd.outputs} by {odd.inputs}, but GPTQ packs {per_word} weights to a "
            "word; serve this model with --quantize int8 or nf4."
        )
    if uneven := next((p for p in projections if p.inputs % size), None):
        log.warning(
            "--group-size %d does not divide the %d inputs of %s, so its last group is short. "
            "Tailrace serves that; some other servers do not.",
            *(size, uneven.inputs, uneven.name),
        )


def _read_later(checkpoint: Checkpoint, spec: ModelSpec, projections: list[Projection]) -> set[str]:
    """Calibration reads these a layer at a time."""
    return {
        checkpoint.resolve(f"{module.name}.{part}", spec.prefix)
        for module in projections
        for part in (("weight", "bias") if module.bias else ("weight",))
    }


def _all_tensors(
    checkpoint: Checkpoint, spec: ModelSpec, replaced: list[Projection], packed: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Under their full names, which some loaders need."""
    gone = {checkpoint.resolve(f"{module.name}.weight", spec.prefix) for module in replaced}
    kept = {name: checkpoint.raw(name).clone() for name in sorted(checkpoint.names - gone)}
    first = f"{replaced[0].name}.weight"
    prefix = checkpoint.resolve(first, spec.prefix).removesuffix(first)
    if prefix not in ("", spec.prefix):  # a wrapped model, whose towers stay as they are
        return kept | {prefix + name: tensor for name, tensor in packed.items()}
    whole = spec.prefix, f"{spec.names.head}."
    return {
        name if name.startswith(whole) else spec.prefix + name: tensor
        for name, tensor in (kept | packed).items()
    }


def _quantization_config(settings: QuantizeSettings) -> dict[str, Any]:
    return {
        "quant_method": "gptq",
        "checkpoint_format": "gptq",
        "bits": settings.bits,
        "group_size": settings.group_size,
        "sym": True,
        "desc_act": False,
        "lm_head": False,
    }
