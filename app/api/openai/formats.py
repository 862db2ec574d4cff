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
_WRAPPER = {"name", "description", "strict", "schema"}
_MISPLACED = {"properties", "required", "additionalProperties", "items", "enum", "$defs"}


def json_constraint(schema: Json, param: str) -> Constraint:
    return Constraint(lambda: constraints.json_value(schema), param)


def regex_constraint(pattern: str, param: str) -> Constraint:
    return Constraint(lambda: constraints.checked_regex(pattern), param)


class NamedSchema(Schema):
    json_schema: Json = Field(_ANY_OBJECT, alias="schema")

    @model_validator(mode="before")
    @classmethod
    def _take_a_bare_schema(cls, data: Any) -> Any:
        """Clients often leave out the wrapper, and put the schema's keywords in its place."""
        if not isinstance(data, dict):
            return data
        keywords = {key: value for key, value in data.items() if key not in _WRAPPER}
        if data.get("schema") is None:
            return {"schema": keywords} if keywords else data
        if misplaced := sorted(keywords.keys() & _MISPLACED):
            raise ValueError(f"{misplaced[0]} belongs inside schema, not beside it")
        return data


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    bare_schema: JsonOrText | None = Field(default=None, alias="schema")  # as llama.cpp takes it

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
        param, named = "response_format", self.json_schema
        schemas = [named.json_schema] if named else []
        schemas += [] if self.bare_schema is None else [self.bare_schema]
        if len(schemas) > 1:
            raise RequestError(f"{param} takes one of json_schema and schema, not both.", param)
        if self.type == "text":
            if schemas:
                raise RequestError(f"{param} has a schema, so its type must be json_schema.", param)
            return None
        if self.type == "json_schema" and not schemas:
            raise RequestError(f"{param}.json_schema is missing.", param)
        schema = schemas[0] if schemas else {}
        return json_constraint(
            _ANY_OBJECT | schema if self.type == "json_object" else schema, param
        )


class StructuredOutputs(Schema):
    json_schema: JsonOrText | None = Field(None, alias="json")
    regex: Annotated[str, Field(min_length=1)] | None = None
    choice: Annotated[list[str], Field(min_length=1)] | None = None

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
