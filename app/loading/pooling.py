"""How a model turns a text into a vector or a score, and what a request may ask of it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ..errors import RequestError, excerpt

HeadActivation = Literal["identity", "tanh", "relu", "gelu"]


@dataclass(frozen=True)
class Dense:
    """A linear layer after the pooling."""

    folder: Path
    inputs: int
    outputs: int
    bias: bool
    activation: HeadActivation


@dataclass(frozen=True, kw_only=True)
class PoolingConfig:
    is_encoder: bool  # otherwise a decoder
    is_cross_encoder: bool = False  # it reads a pair of texts, and its own head gives a score
    modes: tuple[str, ...]
    dense: tuple[Dense, ...] = ()
    normalize: bool = False
    sigmoid: bool = False  # of a cross-encoder's score
    similarity: str = "cosine"
    dimensions: int | None = None  # that are kept by default
    matryoshka: bool = False  # a request may keep fewer
    matryoshka_dimensions: tuple[int, ...] = ()  # if any, only these

    max_len: int | None = None  # as the files ask
    tokenizer_max_len: int | None = None
    lowercase: bool = False
    prompts: dict[str, str] = field(default_factory=dict)  # prefixes for texts, by name
    default_prompt: str = ""
    pools_prompt: bool = True
    padding_id: int | None = None

    @property
    def needs_whole_texts(self) -> bool:
        """Only a decoder's last token is the same when the text is cut up, or partly cached."""
        return self.is_encoder or self.modes != ("lasttoken",)

    @property
    def pair_prompts(self) -> tuple[str, str]:
        """For a query and for a document."""
        named, default = self.prompts, self.default_prompt
        if self.is_cross_encoder:
            return default, ""
        names = (name for name in ("document", "passage", "corpus") if named.get(name))
        return named.get("query", default), named.get(next(names, "document"), default)

    def prompt(self, name: str | None) -> str:
        if name is not None and name not in self.prompts:
            raise RequestError(
                f"This model has no prompt named {excerpt(name)}; "
                f"it has {', '.join(self.prompts) or 'none'}.",
                "prompt_name",
            )
        return self.default_prompt if name is None else self.prompts[name]

    def check_dimensions(self, asked: int | None, vector_size: int) -> None:
        if asked is None or asked in (vector_size, self.dimensions):
            return
        if not self.matryoshka:
            usual = self.dimensions or vector_size
            allowed = f"{usual}, since config.json does not set is_matryoshka"
        elif asked > vector_size:
            allowed = f"at most {vector_size}"
        elif (listed := self.matryoshka_dimensions) and asked not in listed:
            allowed = f"one of {', '.join(map(str, listed))}"
        else:
            return
        raise RequestError(f"For this model, dimensions must be {allowed}.", "dimensions")

    def describe(self, vector_size: int) -> str:
        if self.is_cross_encoder:
            return f"It scores pairs of texts, {'from 0 to 1' if self.sigmoid else 'as logits'}."
        return (
            f"It embeds texts in {self.dimensions or vector_size} dimensions, with "
            f"{' and '.join(self.modes)} pooling, {'' if self.normalize else 'not '}normalized."
        )
