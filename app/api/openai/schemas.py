"""The fields that OpenAI-style generation requests have in common."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, StrictInt

from ...errors import RequestError
from ...generation.generation import Generation
from ...generation.options import MAX_BAD_WORDS, MAX_CHOICES, MAX_STOP_STRINGS, Options
from ...generation.prompts import Prompt, Truncation
from ...generation.service import Service
from ...protocol import MAX_LISTED_TOKENS, MAX_TOP_LOGPROBS
from ...text.constraints import Constraint
from ..http.body import Schema
from .envelope import Envelope, StreamOptions
from .formats import ResponseFormat, StructuredOutputs

TokenIds = list[StrictInt]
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
Salt = Annotated[str, Field(max_length=1024)]
Side = Literal["left", "right"]
_PLAIN_TEXT = ResponseFormat(type="text")


def _check_kept(count: int) -> int:
    if not count:
        raise ValueError("must be at least 1, or -1")
    return count


KeptTokens = Annotated[int, Field(ge=-1), AfterValidator(_check_kept)]


def _check_length(given: object) -> object:
    """Before the entries are checked, each of which could add an error."""
    if isinstance(given, dict) and len(given) > MAX_LISTED_TOKENS:
        raise ValueError(f"may have at most {MAX_LISTED_TOKENS} entries")
    return given


class SamplingFields(Schema):
    """What chat, completions, Responses and Messages all take, under the same names."""

    model: str | None = None
    stream: bool = False
    min_tokens: Count = 0
    seed: Seed | None = None

    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    typical_p: Annotated[float, Field(gt=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Annotated[
        dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_check_length)
    ] = Field(default_factory=dict)
    allowed_token_ids: Annotated[TokenIds, Field(min_length=1, max_length=2**19)] | None = None
    bad_words: list[Annotated[str, Field(pattern=r"\S", max_length=256)]] = Field(
        default_factory=list, max_length=MAX_BAD_WORDS
    )

    stop_token_ids: TokenIds = Field(default_factory=list, max_length=MAX_LISTED_TOKENS)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    cache_salt: Salt = ""

    unsupported: ClassVar[tuple[str, ...]] = (
        "grammar",
        "guided_choice",
        "guided_grammar",
        "guided_json",
        "guided_regex",
        "guided_whitespace_pattern",
        "json_schema",
        "logits_processors",
        "logprob_token_ids",
        "max_new_tokens",
        "prompt_embeds",
        "repetition_detection",
        "structural_tag",
        "use_beam_search",
    )

    def sampling(
        self,
        max_tokens: int | None,
        stop: Sequence[str],
        logprobs: int | None = None,
        *,
        n: int = 1,
        best_of: int | None = None,
        prompt_logprobs: bool = False,
        fallback_max_tokens: int | None = None,
    ) -> Options:
        """The arguments are what differs from route to route."""
        return Options(
            model=self.model,
            max_tokens=max_tokens,
            fallback_max_tokens=fallback_max_tokens,
            min_tokens=self.min_tokens,
            n=n,
            best_of=best_of,
            seed=self.seed,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            typical_p=self.typical_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            allowed_token_ids=self.allowed_token_ids,
            bad_words=self.bad_words,
            stop=stop,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            include_stop_str_in_output=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            cache_salt=self.cache_salt,
        )


class GenerationRequest(SamplingFields):
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    n: Choices = 1
    best_of: Choices | None = None
    stop: StopStrings = Field(default_factory=list)

    truncate_prompt_tokens: KeptTokens | None = None
    truncation_side: Side = "left"
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    prompt_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None

    response_format: ResponseFormat = Field(default_factory=lambda: _PLAIN_TEXT)
    structured_outputs: StructuredOutputs | None = None

    unsupported: ClassVar[tuple[str, ...]] = (
        *SamplingFields.unsupported,
        *("max_output_tokens", "previous_response_id", "stop_sequences"),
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

    def options(
        self,
        *,
        logprobs: int | None,
        prompt_logprobs: bool = False,
        fallback_max_tokens: int | None = None,
    ) -> Options:
        if self.stream and (self.best_of or self.n) > self.n:
            raise RequestError("best_of cannot be streamed: the best is known last.", "best_of")
        if self.prompt_logprobs is not None:
            if self.stream:
                raise RequestError("prompt_logprobs cannot be streamed.", "prompt_logprobs")
            # One count serves both, and each list is cut to its own length for the reply.
            logprobs, prompt_logprobs = max(logprobs or 0, self.prompt_logprobs), True
        newer = self.max_completion_tokens
        return self.sampling(
            self.max_tokens if newer is None else newer,
            self.stop,
            logprobs,
            n=self.n,
            best_of=self.best_of,
            prompt_logprobs=prompt_logprobs,
            fallback_max_tokens=fallback_max_tokens,
        )

    def truncation(self, service: Service, options: Options) -> Truncation | None:
        """-1 keeps as many prompt tokens as leave room for the output."""
        kept = self.truncate_prompt_tokens
        if kept == -1:
            kept = service.info.max_model_len
            if service.info.decoder_start is None:  # else the output has a context of its own
                given = options.max_tokens
                output = options.fallback_max_tokens if given is None else given
                kept = max(1, kept - max(output or 1, options.min_tokens))
        return None if kept is None else Truncation(kept, self.truncation_side)
