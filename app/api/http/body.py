"""Parses a JSON body, and validates it with errors that name the field."""

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import pydantic_core
from fastapi import Request
from pydantic import (
    BaseModel,
    ConfigDict,
    GetCoreSchemaHandler,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from ...errors import RequestError
from .json_limits import check_structure
from .lifetime import settings_of
from .upload import receive_body

Json = dict[str, Any]

# An unsupported field is accepted with the value that changes nothing: this one, or else false.
_HARMLESS = {
    **dict.fromkeys(("best_of", "n", "num_beams", "num_return_sequences"), 1),
    **dict.fromkeys(("min_new_tokens", "min_p", "min_tokens", "no_repeat_ngram_size"), 0),
    "add_generation_prompt": True,
    "function_call": "none",
    "include_reasoning": True,
    "parallel_tool_calls": True,
    "presence_penalty": 0,
    "tool_choice": "none",
    "verbosity": "medium",
}


def _fail_fast(schema: object) -> None:
    """Every list stops at its first bad item. An error for each of millions takes gigabytes."""
    if isinstance(schema, dict):
        if schema.get("type") == "list":
            schema["fail_fast"] = True
        schema = list(schema.values())
    if isinstance(schema, list | tuple):
        for part in schema:
            _fail_fast(part)


class Schema(BaseModel):
    """Unknown fields are ignored, and null means the default."""

    model_config = ConfigDict(allow_inf_nan=False, extra="ignore", protected_namespaces=())

    # Fields of other servers that would change the answer, so ignoring them would mislead.
    unsupported: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def __get_pydantic_core_schema__(
        cls, source: type[BaseModel], handler: GetCoreSchemaHandler
    ) -> pydantic_core.CoreSchema:
        schema = handler(source)
        _fail_fast(schema)
        return schema

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_refuse_unsupported(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name in filter(data.__contains__, cls.unsupported):
            if not _is_harmless(name, data[name]):
                raise RequestError(f"{name} is not supported.", name, "unsupported_parameter")
        return {key: value for key, value in data.items() if value is not None}


def _is_harmless(name: str, value: object) -> bool:
    usual = _HARMLESS.get(name, False)
    same_kind = isinstance(value, bool) == isinstance(usual, bool)  # since 0 == False
    return value in (None, [], {}) or (same_kind and value == usual)


S = TypeVar("S", bound=Schema)
T = TypeVar("T")


def expecting(description: str) -> WrapValidator:
    """One plain error for a union, in place of one for each of its members."""

    def check(value: object, handler: ValidatorFunctionWrapHandler) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"must be {description}") from None

    return WrapValidator(check)


def documented(schema: Any) -> dict[str, Any]:
    """The `openapi_extra` of a route with this body, or union of them; see `hoist_definitions`."""
    described = TypeAdapter(schema).json_schema(ref_template="#/components/schemas/{model}")
    return {
        "requestBody": {"required": True, "content": {"application/json": {"schema": described}}}
    }


def hoist_definitions(document: dict[str, Any]) -> None:
    """Move the nested schemas of `documented` bodies to where their references point."""
    shared = document.setdefault("components", {}).setdefault("schemas", {})
    for path in document["paths"].values():
        for operation in path.values():
            for content in operation.get("requestBody", {}).get("content", {}).values():
                shared.update(content["schema"].pop("$defs", {}))


async def read_body(request: Request, schema: type[S]) -> S:
    return await read_with(request, lambda data: validate(data, schema))


async def read_with(request: Request, check: Callable[[Json], T]) -> T:
    limit = settings_of(request).payload_limit
    return await receive_body(request, lambda body: check(parse(body)), limit)


def parse(body: bytes) -> Json:
    check_structure(body)
    try:
        data = pydantic_core.from_json(body.decode("utf-8-sig"), cache_strings=False)
    except ValueError as error:
        raise RequestError(f"The request is not valid JSON: {error}.") from None
    if not isinstance(data, dict):
        raise RequestError("The request must be a JSON object.")
    return data


def validate(data: Json, schema: type[S]) -> S:
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        if isinstance(cause := first.get("ctx", {}).get("error"), RequestError):
            raise cause from None
        path = ".".join(str(part)[:40] for part in first["loc"])
        problem = first["msg"].removeprefix("Value error, ")
        raise RequestError(f"{path}: {problem}.", path.partition(".")[0]) from None
