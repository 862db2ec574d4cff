"""The request of TGI's generation routes."""

from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from ...errors import RequestError, excerpt
from ...generation.options import Options
from ...generation.prompts import Prompt, Truncation
from ...generation.service import Service
from ...protocol import MAX_TOP_LOGPROBS
from ...text.constraints import Constraint
from ..http.body import Json, Schema, expecting
from ..openai.formats import json_constraint, parse_if_text, regex_constraint
from ..openai.schemas import Choices, Penalty, Salt, Seed, Share, Side, StopStrings

_DEFAULT_NEW_TOKENS = 100
Positive = Annotated[int, Field(ge=1, lt=2**31)]


class TgiGrammar(Schema):
    type: Literal["json", "json_schema", "regex"]
    value: Annotated[Json | str, expecting("a JSON schema or a regular expression")]

    def constraint(self) -> Constraint:
        if self.type == "regex":
            if not self.value or not isinstance(self.value, str):
                raise RequestError("A regex grammar needs a pattern as its value.", "grammar")
            return regex_constraint(self.value, "grammar")
        schema: Any = self.value
        if self.type == "json_schema" and isinstance(schema.get("schema"), dict):
            schema = schema["schema"]
        return json_constraint(schema, "grammar")

    @field_validator("value")
    @classmethod
    def _parse_schema(cls, value: object, info: ValidationInfo) -> object:
        return value if info.data.get("type") == "regex" else parse_if_text(value)


class Parameters(Schema):
    max_new_tokens: Positive | None = None
    best_of: Choices = 1
    seed: Seed | None = None
    do_sample: bool = False
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_k: Positive | None = None
    top_p: Share | None = None
    typical_p: Annotated[float, Field(gt=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    frequency_penalty: Penalty = 0.0
    stop: StopStrings = Field(default_factory=list)
    truncate: Positive | None = None
    truncation_side: Side = "left"
    cache_salt: Salt = ""
    adapter_id: str | None = None
    grammar: TgiGrammar | None = None
    return_full_text: bool = False
    details: bool = False
    decoder_input_details: bool = False
    top_n_tokens: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0

    unsupported = (
        *("stop_sequences", "watermark"),
        # The names that transformers and OpenAI's routes have, and TGI has not.
        *("allowed_token_ids", "bad_words", "ignore_eos", "logit_bias", "max_tokens", "min_p"),
        *("min_new_tokens", "min_tokens", "n", "no_repeat_ngram_size", "num_beams"),
        *("num_return_sequences", "presence_penalty", "response_format", "stop_token_ids"),
        "structured_outputs",
    )

    @property
    def samples(self) -> bool:
        tuned = self.temperature, self.top_k, self.top_p, self.typical_p
        return self.do_sample or any(value is not None for value in tuned)


class TgiRequest(Schema):
    inputs: str
    parameters: Parameters = Field(default_factory=Parameters)
    stream: bool = False
    cache_salt: Salt = ""  # here or among the parameters

    # These belong among the parameters.
    unsupported = ("grammar", "max_new_tokens", "seed", "stop", "temperature")

    async def prepare(self, service: Service, stream: bool) -> tuple[list[Prompt], Options]:
        given = self.parameters
        if given.best_of > 1 and (stream or not given.samples):
            raise RequestError("best_of needs sampling, and cannot be streamed.", "best_of")
        if given.decoder_input_details and stream:
            raise RequestError("decoder_input_details cannot be streamed.", "decoder_input_details")
        if len({self.cache_salt, given.cache_salt} - {""}) > 1:
            raise RequestError("cache_salt is given twice, with two values.", "cache_salt")
        if given.adapter_id and given.adapter_id not in service.names:
            problem = f"There is no adapter {excerpt(given.adapter_id)}; /v1/models lists them."
            raise RequestError(problem, "adapter_id")
        temperature = given.temperature if given.samples else 0.0
        if temperature is None:
            temperature = service.defaults.sampling["temperature"] or 1.0
        if given.seed is None:
            given.seed = service.seeds.getrandbits(53)  # exact in JavaScript too
        scored = stream or given.details or given.decoder_input_details or given.best_of > 1
        options = Options(
            model=given.adapter_id,
            max_tokens=given.max_new_tokens,
            fallback_max_tokens=_DEFAULT_NEW_TOKENS,
            n=given.best_of,  # the details list the others too
            seed=given.seed,
            temperature=temperature,
            top_k=given.top_k,
            top_p=given.top_p,
            typical_p=given.typical_p,
            repetition_penalty=given.repetition_penalty,
            frequency_penalty=given.frequency_penalty,
            stop=given.stop,
            include_stop_str_in_output=True,
            logprobs=given.top_n_tokens if scored else None,
            prompt_logprobs=given.decoder_input_details and service.info.decoder_start is None,
            cache_salt=self.cache_salt or given.cache_salt,
        )
        truncate = Truncation(given.truncate, given.truncation_side) if given.truncate else None
        prompt = await service.prompts.encode(self.inputs, truncate=truncate, param="inputs")
        constraint = given.grammar.constraint() if given.grammar else None
        return [prompt], await service.constrain(options, constraint)
