"""Checks a finished JSON text against a schema."""

import json
from typing import Any

from ..errors import excerpt
from . import sandbox


def violation(text: str, schema: dict[str, Any]) -> str | None:
    """How the text breaks the schema, such as `it breaks "not" at /city`, or None if it fits.

    Blocks, so keep it off the event loop.
    """
    try:
        return sandbox.call(_violation, text, schema)
    except sandbox.TooComplexError:
        return "its schema is too complex to check"


def _violation(text: str, schema: dict[str, Any]) -> str | None:
    import jsonschema_rs  # only the sandbox needs it

    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return "it is not valid JSON"
    try:
        validator = jsonschema_rs.validator_for(schema, offline=True)
    except (ValueError, jsonschema_rs.ReferencingError):
        return None  # a schema that breaks the standard claims nothing more than its grammar
    try:
        validator.validate(value)
    except jsonschema_rs.ValidationError as error:
        place = "".join(f"/{step}" for step in error.instance_path)
        return f'it breaks "{error.kind.name}"' + (f" at {excerpt(place)}" if place else "")
    except ValueError:
        return "it is not valid JSON"  # half of a surrogate pair, or nested too deeply
    return None
