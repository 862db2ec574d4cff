"""The fields that OpenAI-style generation requests have in common."""

import dataclasses
from typing import Annotated, Any, ClassVar

from pydantic import (
    BeforeValidator,
    Field,
    StrictInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from ..errors import RequestError
from ..generation.options import MAX_CHOICES, MAX_STOP_STRINGS, Options
from .body import Schema

TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Choices = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
_Stops = Annotated[list[Annotated[str, Field(min_length=1)]], Field(max_length=MAX_STOP_STRINGS)]
StopStrings = Annotated[
    _Stops,
    BeforeValidator(
        lambda stop: [stop] * bool(stop) if isinstance(stop, str) else stop,
        json_schema_input_type=str | _Stops,
    ),
]


def expecting(description: str) -> WrapValidator:
    """One plain error for a union, in place of one for each of its members."""

    def check(value: object, handler: ValidatorFunctionWrapHandler) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"must be {description}") from None

    return WrapValidator(check)


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationRequest(Schema):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Count = 0
    n: Choices = 1
    best_of: Choices | None = None
    seed: Seed | None = None

    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    typical_p: Annotated[float, Field(gt=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(default_factory=dict)

    stop: StopStrings = Field(default_factory=list)
    stop_token_ids: TokenIds = Field(default_factory=list)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    cache_salt: Annotated[str, Field(max_length=1024)] = ""
    return_token_ids: bool = False

    # Fields of OpenAI and vLLM that would change the answer, so ignoring them would mislead.
    unsupported: ClassVar[tuple[str, ...]] = (
        "allowed_token_ids",
        "bad_words",
        "guided_choice",
        "guided_grammar",
        "guided_json",
        "guided_regex",
        "logits_processors",
        "prompt_embeds",
        "prompt_logprobs",
        "response_format",
        "structured_outputs",
        "tool_choice",
        "tools",
        "use_beam_search",
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: Any) -> Any:
        for name in cls.unsupported:
            value = data.get(name) if isinstance(data, dict) else None
            if value is not False and value not in (None, [], {}, "none", {"type": "text"}):
                raise RequestError(f"{name} is not supported.", name, "unsupported_parameter")
        return data

    def options(self, **route_options: Any) -> Options:
        """Fields named alike carry over, unless the route says otherwise."""
        if self.stream and (self.best_of or self.n) > self.n:
            raise RequestError("best_of cannot be streamed: the best is known last.", "best_of")
        shared = {field.name for field in dataclasses.fields(Options)} & _FIELDS
        values = {name: getattr(self, name) for name in shared}
        if self.max_completion_tokens is not None:
            values["max_tokens"] = self.max_completion_tokens
        return Options(**values | route_options)

    def truncation(self, max_len: int) -> int | None:
        """How many prompt tokens to keep. -1 keeps as many as leave room for the output."""
        if self.truncate_prompt_tokens == 0:
            raise RequestError(
                "truncate_prompt_tokens must be at least 1, or -1.", "truncate_prompt_tokens"
            )
        if self.truncate_prompt_tokens == -1:
            return max(1, max_len - (self.max_completion_tokens or self.max_tokens or 1))
        return self.truncate_prompt_tokens


_FIELDS = frozenset(GenerationRequest.model_fields)
