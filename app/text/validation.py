"""Checks a finished JSON text against a schema."""

import json
from typing import Any

from ..errors import excerpt
from . import sandbox
from .subschemas import Document


def violation(text: str, schema: dict[str, Any]) -> str | None:
    """How the text breaks the schema, such as `it breaks "not" at /city`, or None if it fits.

    Blocks, so keep it off the event loop.
    """
    try:
        return sandbox.call(_violation, text, schema)
    except ValueError:
        return "its schema is too complex to check"


def _violation(text: str, schema: dict[str, Any]) -> str | None:
    import jsonschema_rs  # only the sandbox needs it

    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return "it is not valid JSON"
    validator = _validator(schema)
    try:
        validator.validate(value)
    except jsonschema_rs.ValidationError as error:
        place = "".join(f"/{step}" for step in error.instance_path)
        return f'it breaks "{error.kind.name}"' + (f" at {excerpt(place)}" if place else "")
    except ValueError:
        return "it is not valid JSON"  # half of a surrogate pair, or nested too deeply
    return None


def _validator(schema: dict[str, Any]) -> Any:
    """Real tools' schemas break the standard, as `"type": "int"` does. The valid rest holds."""
    import jsonschema_rs

    while True:
        try:
            return jsonschema_rs.validator_for(schema, offline=True)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            path = getattr(error, "instance_path", [])
        if not (_drop_keyword(schema, path) or _drop_references(schema)):
            raise sandbox.TooComplexError


def _drop_keyword(schema: dict[str, Any], path: list[str | int]) -> bool:
    """Remove the innermost key on the path to a fault. False if there is none."""
    value: Any = schema
    innermost = None
    for step in path:
        if isinstance(value, dict) and (key := str(step)) in value:
            innermost, value = (value, key), value[key]
        elif isinstance(value, list) and str(step).isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            break
    if not innermost:
        return False
    owner, key = innermost
    # A property stays declared, or `additionalProperties` would forbid it.
    if path[-2:-1] == ["properties"] and not isinstance(owner[key], dict | bool):
        owner[key] = True
    else:
        del owner[key]
    return True


def _drop_references(schema: dict[str, Any]) -> bool:
    """Remove ids, and references that lead nowhere in the schema. False if there are none."""
    document = Document(schema)
    faults = [
        (part, key)
        for part in document.objects
        for key in ("$schema", "$id", "$ref", "$dynamicRef")
        if isinstance(part.get(key), str) and (key != "$ref" or document.target(part) is None)
    ]
    for part, key in faults:
        del part[key]
    return bool(faults)
