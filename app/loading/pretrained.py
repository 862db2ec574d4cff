"""Has transformers load a model that no native family serves."""

import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from ..errors import StartupError
from ..ops.base import Ops
from ..protocol import Start
from .checkpoint import Checkpoint, unscaled_error
from .model_config import ModelConfig
from .quant.fp8 import Fp8Reader, scale_name
from .quant.scheme import Scheme
from .redact import redacted
from .rope_config import rope_type, unscaled_parameters, yarn_attention_factor
from .unread import is_harmless, refuse_unused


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
    checkpoint, options = Checkpoint(Path(start.folder)), _quantization_options(config, ops, scheme)
    tensors = _corrected_tensors(checkpoint, config, scheme, ops.dtype)
    try:
        settings = transformers.AutoConfig.from_pretrained(start.folder, trust_remote_code=trusted)
        _correct_rope(settings.get_text_config(), config.text_config())
        if isinstance(scheme.read, Fp8Reader):  # the tensors are no longer quantized
            for part in (settings, settings.get_text_config()):
                vars(part).pop("quantization_config", None)
        model, found = _from_pretrained(start, settings, tensors, dtype=ops.dtype, **options)
    except StartupError:
        raise
    except Exception as error:
        cause = redacted(error)
        raise StartupError(f"transformers cannot load this {model_type} model: {cause}") from None
    if found["missing_keys"]:
        raise StartupError(f"The checkpoint lacks the tensor {min(found['missing_keys'])}.")
    if found["mismatched_keys"]:
        name, stored, wanted = min(found["mismatched_keys"])
        raise StartupError(
            f"The tensor {name} has shape {list(stored)}, but config.json implies {list(wanted)}."
        )
    refuse_unused(found["unexpected_keys"], checkpoint, config)
    if scheme.input_limit:
        _limit_inputs(model, checkpoint, scheme.input_limit)
    if ops.device.type == "cpu":
        _avoid_avx512_faults(model)
        if not options:
            _copy_out_of_files(model)
    return (model if options else model.to(ops.device)).eval()


def _from_pretrained(
    start: Start, settings: Any, tensors: dict[str, Tensor] | None, **options: Any
) -> Any:
    """The model, and the tensors that did not fit it."""
    auto, trusted = transformers.AutoModelForCausalLM, start.settings.trust_remote_code
    options |= {"ignore_mismatched_sizes": True, "output_loading_info": True}
    if tensors is None:
        return auto.from_pretrained(
            start.folder, config=settings, trust_remote_code=trusted, **options
        )
    with torch.device("meta"):  # only the model's own class takes tensors in place of a folder
        empty = auto.from_config(settings, trust_remote_code=trusted)
    return type(empty).from_pretrained(None, config=empty.config, state_dict=tensors, **options)


def _corrected_tensors(
    checkpoint: Checkpoint, config: ModelConfig, scheme: Scheme, dtype: torch.dtype
) -> dict[str, Tensor] | None:
    """None if transformers reads the files rightly by itself.

    It takes a tensor's last copy whatever the index says, and drops FP8 scales that it does not
    expect, so FP8 weights are scaled here.
    """
    if not checkpoint.float8 and not checkpoint.has_stale_copies:
        return None
    scales = {scale_name(checkpoint, name) for name in checkpoint.float8}
    tensors = {}
    for name in sorted(name for name in checkpoint.names if name not in scales):
        if name not in checkpoint.float8:
            tensors[name] = checkpoint.raw(name)
        elif is_harmless(name, checkpoint, config):
            continue  # should the model want it after all, it is reported as missing
        elif isinstance(scheme.read, Fp8Reader):
            tensors[name] = scheme.read.dequantize(checkpoint, name, dtype)
        else:
            raise unscaled_error(name)
    return tensors


def _correct_rope(settings: Any, config: ModelConfig) -> None:
    """Give transformers' settings the meaning that a native family would read."""
    parameters = getattr(settings, "rope_parameters", None) or {}
    by_layer_type = [part for part in parameters.values() if isinstance(part, dict)]
    added = config.section("rope_scaling")
    rope_type(added if added.values else config.section("rope_parameters"))  # refuses unclear ones
    if added.values and not by_layer_type:
        unscaled = unscaled_parameters(config)
        parameters.update({key: unscaled[key] for key in unscaled if not added.has(key)})
    for values in by_layer_type or [parameters]:
        if values.get("rope_type") != "yarn":
            continue
        rope = ModelConfig(values)
        if (extrapolation := rope.number("extrapolation_factor", default=1.0)) != 1:
            rope.refuse("extrapolation_factor", extrapolation)
        if rope.has("attn_factor") or rope.has("apply_yarn_scaling"):
            values["attention_factor"] = yarn_attention_factor(rope, rope.number("factor"))


def _limit_inputs(model: Any, checkpoint: Checkpoint, limit: float) -> None:
    modules = dict(model.named_modules())
    for name in sorted(checkpoint.float8):
        if (module := modules.get(name.removesuffix(".weight"))) is None:
            raise StartupError(f"transformers cannot apply activation_scale_ub to {name}.")
        module.register_forward_pre_hook(lambda _, inputs: inputs[0].clamp(-limit, limit))


def _copy_out_of_files(model: Any) -> None:
    """Tensors of the right dtype are still mapped, and would change if their file did."""
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()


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


def _quantization_options(config: ModelConfig, ops: Ops, scheme: Scheme) -> dict[str, Any]:
    """transformers reads the formats other than FP8 itself, and names any library that it lacks."""
    kind, model_type = scheme.rounding, config.text("model_type")
    if not kind and (not scheme.read or isinstance(scheme.read, Fp8Reader)):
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
    if ops.device.type == "cpu":
        options["disable_mmap"] = True  # its scales would stay mapped, see _copy_out_of_files
    if kind == "int8":
        logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # it warns at every matmul
        options["quantization_config"] = transformers.BitsAndBytesConfig(load_in_8bit=True)
    elif kind:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_compute_dtype=ops.dtype
        )
    return options


def _avoid_avx512_faults(model: Any) -> None:
    """With AVX-512, bitsandbytes rounds 4-bit matmuls to bfloat16 and misreads split blocks."""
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
