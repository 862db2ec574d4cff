"""Rewrites a JSON schema so that llguidance's grammar for it allows only values that fit.

This runs in the sandbox.
"""

import json
import math
import re
from typing import Any, TypeGuard

from llguidance import LLMatcher

from . import ambiguity, one_of
from .subschemas import Document, Schema, children, required

# The parser holds an item for each property that may come next, at each step of each sequence.
_MAX_OPTIONAL_IN_OBJECT, _MAX_OPTIONAL = 1000, 5000
_EXACT_INTEGERS = 2**53  # llguidance keeps numbers as doubles
_LARGEST_BOUND = float(2**63 - 1024)  # and their whole parts in 64 bits
_BEYOND_ANY_OUTPUT = 2**24

# llguidance's formats allow the year 0, and leap days and seconds at any time.
_YEAR = r"(?:[1-9]...|0[1-9]..|00[1-9].|000[1-9])"
_FOURTH = r"(?:0[48]|[2468][048]|[13579][26])"
_DATE = rf"^(?:{_YEAR}-(?:0[^2]|1|02-(?:[01]|2[0-8]))|(?:..{_FOURTH}|{_FOURTH}00)-02-29)"
_SECONDS = r"[^:]*:..:[0-5]"
_FORMATS = {"date": _DATE, "time": "^" + _SECONDS, "date-time": _DATE + _SECONDS}
_CONTROL_ESCAPE = re.compile(r"\\u00(?:[01]|7f)")  # what JSON can spell in no other way
_ASK_NOTHING = {"uniqueItems": False, "propertyNames": {"type": "string"}}


def expression(text: str, lenient: bool) -> str:
    schema = json.loads(text)
    document, sent = Document(schema), Document(json.loads(text))
    pairs = zip(document.walk(), sent.walk(), strict=True)
    unions = [(part, around, as_sent) for (part, around), (as_sent, _) in pairs if "oneOf" in part]
    for part, _, _ in unions:
        one_of.narrow(part, document)
    for part, around, as_sent in unions:
        if not lenient and not one_of.is_exclusive(part, around, document, as_sent, sent):
            raise ValueError("a value could fit several branches of a oneOf; use anyOf")
    parts = {id(part): part for part, _ in document.walk()}.values()
    for part in parts:
        for keyword, problem in _correct(part):
            if not lenient:
                raise ValueError(f"{keyword} {problem}")
            del part[keyword]
        if lenient:
            _drop_unsupported(part, document)
    optional = [max(len(children(part, "properties")) - len(required(part)), 0) for part in parts]
    if max(optional) > _MAX_OPTIONAL_IN_OBJECT or sum(optional) > _MAX_OPTIONAL:
        raise ValueError(
            f"it may have {_MAX_OPTIONAL_IN_OBJECT:,} optional properties in an object, "
            f"and {_MAX_OPTIONAL:,} in all"
        )
    if lenient:
        return _write(_what_compiles(schema), lenient=True)
    if any(map(_mixes_named_and_other_properties, parts)) and not _CONTROL_ESCAPE.search(text):
        # Or else "\u0061" would count as another property, and overwrite "a" when it is parsed.
        return _write(schema, json_allowed_escapes='"\\bfnrt')
    return _write(schema)


def _mixes_named_and_other_properties(schema: Schema) -> bool:
    named = any(schema.get(key) for key in ("properties", "patternProperties", "required"))
    return named and schema.get("additionalProperties") is not False


def _write(schema: Schema, **options: object) -> str:
    # With more freedom than one space, a model that is denied its next word pads for ever.
    style = {"whitespace_pattern": " ", "coerce_one_of": True, **options}
    return "%json " + json.dumps(schema | {"x-guidance": style})


def _correct(schema: Schema) -> list[tuple[str, str]]:
    """Put right what llguidance would get wrong. Returns the keywords where that cannot be done."""
    schema.pop("discriminator", None)  # beside it, a union could not refer to itself
    for keyword, value in _ASK_NOTHING.items():
        if schema.get(keyword) == value:
            del schema[keyword]
    for keyword in ("maxItems", "maxLength", "maxProperties"):
        if _is_number(schema.get(keyword)) and schema[keyword] >= _BEYOND_ANY_OUTPUT:
            del schema[keyword]
    if "prefixItems" in schema and not isinstance(schema.get("items"), list):
        schema.pop("additionalItems", None)  # it means nothing here, but would hide prefixItems
    if pattern := _FORMATS.get(str(schema.get("format"))):
        schema["allOf"] = [*children(schema, "allOf"), {"pattern": pattern}]

    problems = _correct_bound(schema, "minimum", "maximum", 1)
    problems += _correct_bound(schema, "maximum", "minimum", -1)
    if _has_ambiguous_pattern(schema):
        problems.append(("pattern", ambiguity.ADVICE))
    for keyword in ("const", "enum"):
        if _has_inexact_number(schema.get(keyword)):
            problems.append((keyword, "has a number beyond 2^53; make it a string"))
    if _is_number(least := schema.get("minProperties")) and least > len(set(required(schema))) + 1:
        problems.append(("minProperties", "could be met by repeating a name; use required"))
    return problems


def _correct_bound(schema: Schema, name: str, opposite: str, inward: int) -> list[tuple[str, str]]:
    exclusive = "exclusive" + name.title()
    if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and name in schema:
        schema[exclusive] = schema.pop(name)  # draft 4's way to say it
    problems = []
    for keyword in (name, exclusive):
        bound: Any = schema.get(keyword)
        if not _is_number(bound) or abs(bound) < _EXACT_INTEGERS:
            continue
        if bound * inward >= 10**18:
            problems.append((keyword, "leaves only numbers of over 18 digits"))
            continue
        nearest = float(min(max(bound, -_LARGEST_BOUND), _LARGEST_BOUND))
        if nearest != bound or keyword == exclusive or schema.get("type") != "integer":
            nearest = math.nextafter(nearest, inward * math.inf)
        schema[keyword] = nearest
    # In a range such as (0, 0.5], llguidance allows the whole number that is left out.
    bound = schema.get(exclusive)
    others = [schema.get(key) for key in (opposite, "exclusive" + opposite.title())]
    if _is_number(bound) and abs(bound) < _EXACT_INTEGERS and bound % 1 == 0:
        for other in filter(_is_number, others):
            if 0 < (gap := (other - bound) * inward) < 1:
                digits = 6 - math.floor(math.log10(gap))
                schema[exclusive] = round(bound + inward * 10.0**-digits, digits)
    return problems


def _has_ambiguous_pattern(schema: Schema) -> bool:
    if not isinstance(pattern := schema.get("pattern"), str) or not ambiguity.has_counts(pattern):
        return False
    return ambiguity.is_too_ambiguous(_write({"type": "string", "pattern": pattern}))


def _is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float)


def _has_inexact_number(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_inexact_number, value.values() if isinstance(value, dict) else value))
    return _is_number(value) and abs(value) > _EXACT_INTEGERS


def _compiles(schema: Schema) -> bool:
    return not LLMatcher.validate_grammar_with_warnings("start: " + _write(schema, lenient=True))[0]


def _drop_unsupported(schema: Schema, document: Document) -> None:
    """Such as a pattern with look-around. The finished value is checked against it instead."""
    for keyword in ("type", "required", "pattern", "multipleOf", "enum"):
        if keyword in schema and not _compiles({keyword: schema[keyword]}):
            del schema[keyword]
    patterns = schema.get("patternProperties")
    if isinstance(patterns, dict) and not _compiles(
        {"patternProperties": dict.fromkeys(patterns, True)}
    ):
        del schema["patternProperties"]
        schema.pop("additionalProperties", None)
    if "$ref" in schema and document.target(schema) is None:
        del schema["$ref"]


def _what_compiles(schema: Schema) -> Schema:
    """Free the properties that cannot be enforced, or failing that, all of them."""
    if _compiles(schema):
        return schema
    properties = schema.get("properties")
    if isinstance(properties, dict):
        shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        kept: Schema = {
            name: part if _compiles(shared | {"items": part}) else {}
            for name, part in properties.items()
        }
        if _compiles(relaxed := schema | {"properties": kept}):
            return relaxed
    return {key: schema[key] for key in ("type", "required") if key in schema}
