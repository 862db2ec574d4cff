"""Decides from the checkpoint's settings and `--quantize` how the weights are to be read."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ...errors import StartupError
from ...ops.quantized import Kind
from ..files import QUANTIZER_FILES, read_json
from ..model_config import ModelConfig
from .bnb import bnb_reader
from .compressed import compressed_tensors_reader
from .fp8 import Fp8Reader, fbgemm_reader, fp8_reader, modelopt_reader
from .integers import awq_reader, gptq_reader
from .mxfp4 import mxfp4_reader
from .source import Reader

_READERS: dict[str, Callable[[ModelConfig], Reader]] = {
    "awq": awq_reader,
    "bitsandbytes": bnb_reader,
    "compressed-tensors": compressed_tensors_reader,
    "fbgemm_fp8": fbgemm_reader,
    "fp8": fp8_reader,
    "gptq": gptq_reader,
    "modelopt": modelopt_reader,
    "mxfp4": mxfp4_reader,
}
ROUNDINGS: dict[str | None, Kind] = {
    "int8": "int8",
    "nf4": "nf4",
    "fp4": "fp4",
    "fp8": "fp8",
    "bitsandbytes": "int8",
    "bitsandbytes-nf4": "nf4",
}


@dataclass(frozen=True)
class Scheme:
    """At most one is set."""

    read: Reader | None = None  # the checkpoint is quantized
    rounding: Kind | None = None  # it is to be quantized while it loads

    @property
    def input_limit(self) -> float | None:
        """The magnitude at which a quantized layer's inputs saturate."""
        return self.read.input_limit if isinstance(self.read, Fp8Reader) else None


def choose_scheme(folder: Path, config: ModelConfig, flag: str | None) -> Scheme:
    stored = stored_settings(folder, config)
    if stored is None:
        if flag and flag not in ROUNDINGS:
            raise StartupError(
                f"--quantize {flag} needs a checkpoint that is stored in that format; make one "
                "with tailrace quantize, or use --quantize int8, nf4, fp4 or fp8."
            )
        return Scheme(rounding=ROUNDINGS.get(flag))
    method = stored.text("quant_method").lower()
    if method not in _READERS:
        stored.refuse("quant_method", method, f"use one of {', '.join(_READERS)}")
    read = _READERS[method](stored)
    name = "fp8" if isinstance(read, Fp8Reader) else _format_name(method, stored)
    if flag and flag != method and ROUNDINGS.get(flag) != name:
        raise StartupError(f"The checkpoint is already quantized, as {name}; drop --quantize.")
    return Scheme(read=read)


def stored_settings(folder: Path, config: ModelConfig) -> ModelConfig | None:
    """config.json's, or else those in the file that some quantizers write beside it."""
    inner = config.section("quantization_config")
    if not inner.values:
        inner = config.text_config().section("quantization_config")
    if not inner.values and (older := config.section("compression_config")).values:
        return older.with_defaults({"quant_method": "compressed-tensors"})
    if inner.has("quant_method"):
        return inner
    if inner.has("quant_algo"):
        return inner.with_defaults({"quant_method": "modelopt"})
    if inner.flag("load_in_4bit") or inner.flag("load_in_8bit"):
        return inner.with_defaults({"quant_method": "bitsandbytes"})
    for name, method in QUANTIZER_FILES.items():
        if (folder / name).exists():
            return ModelConfig({"quant_method": method} | read_json(folder / name), source=name)
    return inner if inner.values else None


def _format_name(method: str, stored: ModelConfig) -> str:
    if method != "bitsandbytes":
        return method
    if stored.flag("load_in_8bit"):
        return "int8"
    return stored.text("bnb_4bit_quant_type", default="fp4")
