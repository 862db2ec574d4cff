"""The fields that OpenAI-style generation requests have in common."""

import dataclasses
from abc import abstractmethod
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, StrictInt

from ...errors import RequestError
from ...generation.generation import Generation
from ...generation.options import MAX_CHOICES, MAX_STOP_STRINGS, Options
from ...generation.prompts import Prompt
from ...generation.service import Service
from ...protocol import MAX_LISTED_TOKENS
from ...text.constraints import Constraint
from ..http.body import Schema
from .envelope import Envelope, StreamOptions
from .formats import ResponseFormat, StructuredOutputs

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
_PLAIN_TEXT = ResponseFormat(type="text")


class GenerationRequest(Schema):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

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
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(
        default_factory=dict, max_length=MAX_LISTED_TOKENS
    )

    stop: StopStrings = Field(default_factory=list)
    stop_token_ids: TokenIds = Field(default_factory=list, max_length=MAX_LISTED_TOKENS)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None
    cache_salt: Annotated[str, Field(max_length=1024)] = ""
    return_token_ids: bool = False

    response_format: ResponseFormat = Field(default_factory=lambda: _PLAIN_TEXT)
    structured_outputs: StructuredOutputs | None = None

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
        "return_tokens_as_token_ids",
        "structural_tag",
        "use_beam_search",
    )

    @abstractmethod
    async def prepare(self, service: Service) -> tuple[list[Prompt], Options]:
        """Check the request against the model, and turn it into what `Service.generate` takes."""

    @abstractmethod
    def envelope(self, service: Service, generation: Generation) -> Envelope: ...

    def constraint(self) -> Constraint | None:
        constraint = self.response_format.constraint()
        if self.structured_outputs and constraint:
            raise RequestError(
                "Give response_format or structured_outputs, not both.", "structured_outputs"
            )
        return self.structured_outputs.constraint() if self.structured_outputs else constraint

    def options(self, **route_options: Any) -> Options:
        """Fields named alike carry over, unless the route says otherwise."""
        if self.stream and (self.best_of or self.n) > self.n:
            raise RequestError("best_of cannot be streamed: the best is known last.", "best_of")
        values = {name: getattr(self, name) for name in _SHARED_FIELDS}
        if self.max_completion_tokens is not None:
            values["max_tokens"] = self.max_completion_tokens
        return Options(**values | route_options)

    def truncation(self, service: Service, options: Options) -> int | None:
        """How many prompt tokens to keep. -1 keeps as many as leave room for the output."""
        if self.truncate_prompt_tokens == 0:
            raise RequestError(
                "truncate_prompt_tokens must be at least 1, or -1.", "truncate_prompt_tokens"
            )
        if self.truncate_prompt_tokens != -1:
            return self.truncate_prompt_tokens
        if service.info.decoder_start is not None:  # the output has a context of its own
            return service.info.max_model_len
        output = options.fallback_max_tokens if options.max_tokens is None else options.max_tokens
        return max(1, service.info.max_model_len - max(output or 1, options.min_tokens))


_SHARED_FIELDS = GenerationRequest.model_fields.keys() & {
    f.name for f in dataclasses.fields(Options)
}
