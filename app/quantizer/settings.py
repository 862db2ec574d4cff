"""The flags of `tailrace quantize`."""

from dataclasses import dataclass
from typing import Literal

from ..config import EngineSettings, Settings, flag
from ..errors import StartupError


@dataclass(frozen=True, kw_only=True)
class QuantizeSettings(Settings):
    dataset: str | None = flag(
        None, "Text like the model's work: a text or .jsonl file, or a hub data set NAME[:CONFIG]."
    )
    bits: int = flag(4, "Bits for each weight: 4 or 8.")
    group_size: int = flag(
        128, "Weights that share a scale: a multiple of 32, or -1 for one group."
    )
    samples: int = flag(128, "Pieces of text to calibrate on.", minimum=1)
    sample_length: int = flag(512, "Tokens in each piece.", minimum=2)
    revision: str | None = flag(None, "Branch, tag or commit of a hub model.")
    trust_remote_code: bool = flag(False, "Let a tokenizer run the Python code that it ships.")
    device: Literal["auto", "cpu", "cuda"] = flag("auto", "auto takes a GPU if there is one.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = flag(
        "auto", "The type that the text runs in. auto is as for serve."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.dataset:
            raise StartupError("GPTQ learns from text; name a text or .jsonl file with --dataset.")
        if self.bits not in (4, 8):
            raise StartupError(f"--bits must be 4 or 8, not {self.bits}.")
        if self.group_size != -1 and (self.group_size < 1 or self.group_size % 32):
            raise StartupError(
                f"--group-size must be a multiple of 32, or -1, not {self.group_size}."
            )

    @property
    def engine(self) -> EngineSettings:
        return EngineSettings(
            revision=self.revision,
            trust_remote_code=self.trust_remote_code,
            device=self.device,
            dtype=self.dtype,
        )
