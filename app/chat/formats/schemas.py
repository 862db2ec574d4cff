"""What the syntaxes that are not JSON need to know of a JSON schema."""

import ast
import json
import math
import re
import warnings
from collections.abc import Iterator
from typing import Any

from .arguments import Schema, to_json

ALL_TYPES = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
_TYPE_NAMES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    tuple: "array",
    dict: "object",
}
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_MAX_BRANCHES = 256  # a schema may refer to itself
_MAX_PYTHON_CHARACTERS = 2**16


def resolve(schema: Any, root: Schema) -> Schema:
    """Follow a `$ref`, or an `allOf` of one. Whatever cannot be followed stays in the result."""
    for _ in range(16):
        if not isinstance(schema, dict):
            return {"enum": []} if schema is False else {}
        match schema:
            case {"$ref": str(pointer), **rest} if pointer.startswith("#"):
                target: Any = root
                for step in pointer.split("/")[1:]:
                    target = target.get(step) if isinstance(target, dict) else None
            case {"allOf": [target], **rest}:
                pass
            case _:
                break
        shared = target.keys() & rest.keys() if isinstance(target, dict) else None
        if shared is None or shared - {"title", "description", "default", "type", "$defs"}:
            break
        schema = target | rest
    return dict(schema)


def parameter(root: Schema, name: str) -> Any:
    """The schema of one of a tool's arguments."""
    for branch in (resolve(root, root), *_branches(root, root)):
        if isinstance(declared := branch.get("properties"), dict) and name in declared:
            return declared[name]
    return root.get("additionalProperties") or {}


def types_of(schema: Any, root: Schema) -> frozenset[str]:
    return frozenset(name for branch in _branches(schema, root) for name in own_types(branch))


def has_format(schema: Any, root: Schema) -> bool:
    return any("format" in branch for branch in _branches(schema, root))


def own_types(schema: Schema) -> frozenset[str]:
    """Of a schema that is no union."""
    match schema:
        case {"const": value}:
            return frozenset([type_name(value)])
        case {"enum": list(values)}:
            return frozenset(map(type_name, values))
        case {"type": str(name)} if name in ALL_TYPES:
            return frozenset([name, "null"] if schema.get("nullable") else [name])
        case {"type": list(names)}:
            return ALL_TYPES.intersection(map(str, names)) or ALL_TYPES
    return ALL_TYPES


def type_name(value: object) -> str:
    return _TYPE_NAMES[type(value)]


def typed(text: str, types: frozenset[str]) -> str:
    """As JSON, what a model meant by unquoted text. What fits no other type stays a string."""
    if "number" in types and _NUMBER.fullmatch(text.strip()):
        return text.strip()  # every digit of it
    return to_json(_value(text, types))


def _value(text: str, types: frozenset[str]) -> Any:
    if types == {"string"}:
        return text
    try:
        value = _literal(text.strip())
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return text
    if isinstance(value, float) and "number" not in types and value == math.floor(value):
        value = int(value)
    name = type_name(value)
    fits = name in types or (name == "integer" and "number" in types)
    return value if "string" not in types or (fits and name != "string") else text


def _literal(text: str) -> Any:
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    try:
        return json.loads(text, strict=False)
    except ValueError:
        if not text.startswith(("[", "{")) or len(text) > _MAX_PYTHON_CHARACTERS:
            raise
    with warnings.catch_warnings(action="ignore"):  # of escapes that Python does not know
        return ast.literal_eval(text)  # templates print lists as Python does, so models do too


def _branches(schema: Any, root: Schema) -> Iterator[Schema]:
    pending = [schema]
    for _ in range(_MAX_BRANCHES):
        if not pending:
            return
        current = resolve(pending.pop(), root)
        options = current.get("anyOf") or current.get("oneOf") or current.get("allOf")
        if isinstance(options, list):
            inherited = {"type": current["type"]} if "type" in current else {}
            pending += (inherited | resolve(option, root) for option in options[:_MAX_BRANCHES])
        else:
            yield current
