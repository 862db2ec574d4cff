"""The fields that ask for structured output."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from ...errors import RequestError
from ...text import constraints
from ...text.constraints import Constraint
from ..http.body import Json, Schema, parse


def parse_if_text(value: object) -> object:
    if not isinstance(value, str):
        return value
    try:
        return parse(value.encode())
    except RequestError:
        raise ValueError("must be a JSON object, or a string that holds one") from None


JsonOrText = Annotated[Json, BeforeValidator(parse_if_text, json_schema_input_type=Json | str)]
_ANY_OBJECT = {"type": "object"}


def json_constraint(schema: Json, param: str) -> Constraint:
    return Constraint(lambda: constraints.json_value(schema), param)


def regex_constraint(pattern: str, param: str) -> Constraint:
    return Constraint(lambda: constraints.regex(pattern), param)


class NamedSchema(Schema):
    json_schema: Json = Field(_ANY_OBJECT, alias="schema")


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_tgi_shape(cls, data: Any) -> Any:
        """huggingface_hub rewrites a schema into this shape, where it would go unenforced."""
        if isinstance(data, dict) and data.get("value") is not None:
            raise RequestError(
                "response_format.value, which is TGI's shape, is not supported; "
                "send the schema as structured_outputs.json.",
                "response_format",
                "unsupported_parameter",
            )
        return data

    def constraint(self) -> Constraint | None:
        if self.type == "text":
            return None
        if self.type == "json_object":
            return json_constraint(_ANY_OBJECT, "response_format")
        if self.json_schema is None:
            raise RequestError("response_format.json_schema is missing.", "response_format")
        return json_constraint(self.json_schema.json_schema, "response_format")


class StructuredOutputs(Schema):
    json_schema: JsonOrText | None = Field(None, alias="json")
    regex: Annotated[str, Field(min_length=1)] | None = None
    choice: Annotated[list[str], Field(min_length=1, fail_fast=True)] | None = None

    unsupported = (
        "disable_additional_properties",
        "grammar",
        "structural_tag",
        "whitespace_pattern",
    )

    def constraint(self) -> Constraint:
        param = "structured_outputs"
        match self.json_schema, self.regex, self.choice:
            case dict(schema), None, None:
                return json_constraint(schema, param)
            case None, str(pattern), None:
                return regex_constraint(pattern, param)
            case None, None, list(texts):
                return Constraint(lambda: constraints.one_of(texts), param)
        raise RequestError(f"{param} takes exactly one of json, regex and choice.", param)
