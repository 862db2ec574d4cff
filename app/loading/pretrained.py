"""Has transformers load a model that no native family serves."""

import logging
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

import torch
import transformers

from ..errors import StartupError, first_line
from ..ops.base import Ops
from ..protocol import Start
from .model_config import ModelConfig
from .quant.scheme import Scheme

log = logging.getLogger(__name__)

_SCALES = "weight_scale", "weight_scale_inv", "SCB"


def load_pretrained(start: Start, config: ModelConfig, ops: Ops, scheme: Scheme) -> Any:
    model_type, trusted = config.text("model_type"), start.settings.trust_remote_code
    if not (trusted and config.has("auto_map")):
        if model_type not in transformers.CONFIG_MAPPING:
            cure = (
                "read the code that the checkpoint ships, then pass --trust-remote-code"
                if config.has("auto_map")
                else "a newer transformers may"
            )
            raise StartupError(f"Neither Tailrace nor transformers knows {model_type!r}: {cure}.")
        if not _is_causal(config):
            raise StartupError(f"{model_type!r} is neither a causal language model nor T5.")
    options = _quantization_options(config, ops, scheme)
    try:
        model, found = transformers.AutoModelForCausalLM.from_pretrained(
            start.folder,
            dtype=ops.dtype,
            trust_remote_code=trusted,
            ignore_mismatched_sizes=True,  # to name the tensor below
            output_loading_info=True,
            **options,
        )
    except Exception as error:
        cause = first_line(error)
        raise StartupError(f"transformers cannot load this {model_type} model: {cause}") from None
    if found["missing_keys"]:
        raise StartupError(f"The checkpoint lacks the tensor {min(found['missing_keys'])}.")
    if found["mismatched_keys"]:
        name, stored, wanted = min(found["mismatched_keys"])
        raise StartupError(
            f"The tensor {name} has shape {list(stored)}, but config.json implies {list(wanted)}."
        )
    _refuse_dropped_scales(model, found["unexpected_keys"])
    if ops.device.type == "cpu":
        _avoid_avx512_faults(model)
    return (model if options else model.to(ops.device)).eval()


def _is_causal(config: ModelConfig) -> bool:
    """AutoModelForCausalLM also loads BERT and models for embeddings, whose tokens see ahead."""
    kind = transformers.CONFIG_MAPPING[config.text("model_type")]
    if kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not config.flag("is_decoder", "causal"):
        return False
    return (
        kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and config.flag("is_causal", default=True)
        and config.values.get("use_bidirectional_attention") not in (True, "all")
        and not config.flag("is_encoder_decoder")
    )


def _refuse_dropped_scales(model: Any, unread: Iterable[str]) -> None:
    """transformers takes the codes of a format that it does not know for the weights themselves."""
    modules = dict(model.named_modules())
    for name in sorted(unread):
        module, _, part = name.rpartition(".")
        if part in _SCALES and module in modules:
            raise StartupError(
                f"transformers would ignore the tensor {name}, so it cannot read this quantized "
                "checkpoint; use the original one."
            )


def _quantization_options(config: ModelConfig, ops: Ops, scheme: Scheme) -> dict[str, Any]:
    """transformers reads a quantized checkpoint itself, and names any library that it lacks."""
    kind, model_type = scheme.rounding, config.text("model_type")
    if not kind and not scheme.read:
        return {}
    if kind == "fp8":
        raise StartupError(
            f"{model_type!r} models run through transformers, without --quantize fp8; "
            "use int8, nf4 or fp4."
        )
    if not (find_spec("bitsandbytes") and find_spec("accelerate")):
        raise StartupError(
            f"Quantized {model_type!r} models run through transformers and bitsandbytes; "
            "run pip install 'tailrace[quant]'."
        )
    options: dict[str, Any] = {"device_map": {"": ops.device}}
    if kind == "int8":
        logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # it warns at every product
        options["quantization_config"] = transformers.BitsAndBytesConfig(load_in_8bit=True)
    elif kind:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_compute_dtype=ops.dtype
        )
    return options


def _avoid_avx512_faults(model: Any) -> None:
    """With AVX-512, bitsandbytes rounds 4-bit products to bfloat16 and misreads split blocks."""
    for name, layer in model.named_modules():
        if type(layer).__name__ != "Linear4bit":
            continue
        layer.support_avx512bf16_for_cpu = False
        block = layer.weight.quant_state.blocksize
        if layer.in_features % block and torch.backends.cpu.get_cpu_capability() == "AVX512":
            raise StartupError(
                f"On this processor, bitsandbytes cannot run {name} in 4 bits, since its "
                f"{layer.in_features} inputs are no multiple of {block}; use int8 instead."
            )
