"""Whatever a schema's grammar allows, the jsonschema library accepts."""

import datetime
import json
import random
from decimal import Decimal, localcontext
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from llguidance import LLTokenizer

from tailrace.text.constraints import json_value
from tailrace.text.matchers import new_matcher

BYTES = LLTokenizer("byte")
# Few letters, so that names and values collide, and a liking for whatever closes a value.
WEIGHTS = np.full(256, 0.01)
for characters, weight in (("ab0159-.[{,\\u6", 2), ("234ntf78", 1), ('"]}', 5)):
    WEIGHTS[list(characters.encode())] = weight


def compile_schema(schema, lenient=False):
    source = '%llguidance {"no_forcing": true}\nstart: ' + json_value(schema, lenient)
    return new_matcher(BYTES, source)


def allows(schema, text, lenient=False):
    matcher = compile_schema(schema, lenient)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def sample(start, rng):
    matcher, text = start.deep_copy(), bytearray()
    while len(text) < 200:
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        weights = WEIGHTS * mask[:256]
        weights[255] = 0  # llguidance's own marker
        if matcher.is_accepting() and (not weights.any() or rng.random() < 0.3):
            return text.decode()
        if matcher.is_error() or not weights.any():
            return None
        text += bytes(rng.choices(range(256), cum_weights=weights.cumsum()))
        matcher.consume_token(text[-1])
    return None


def exact(text):
    def number(literal):
        value = Decimal(literal if len(literal.lower().partition("e")[2]) < 3 else "0.5")
        return int(value) if value == value.to_integral_value() else value

    return json.loads(text, parse_float=number)


def random_schema(rng, depth=2):
    def some(make):
        return [make() for _ in range(rng.randint(1, 3))]

    def inner():
        return random_schema(rng, depth - 1) if rng.random() < 0.9 else rng.random() < 0.5

    def number():
        return rng.choice([0, 1, -1, 5, 0.5, -0.5, 1.25, 0.05, 10, 99, 2**53 + 1, -(2**63), 1e30])

    def value():
        return rng.choice([number(), "a", "b", "", None, True, [1], {"a": 1}, 1.0])

    def name():
        return rng.choice(["a", "b", "ab"])

    def kind():
        return rng.choice(["string", "number", "integer", "object", "array", "null", "boolean"])

    def count():
        return rng.randint(0, 3)

    groups = {
        "number": dict.fromkeys(
            ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], number
        )
        | {"multipleOf": lambda: rng.choice([2, 3, 0.5, 0.1, 0.25, 70000])},
        "string": dict.fromkeys(["minLength", "maxLength"], count)
        | {"pattern": lambda: rng.choice(["^a", "b$", "^[ab]+$", r"\d", "a|^b"])},
        "object": dict.fromkeys(["minProperties", "maxProperties"], count)
        | {"required": lambda: sorted(set(some(name)))},
        "array": dict.fromkeys(["minItems", "maxItems"], count),
    }
    anywhere = {"const": value, "enum": lambda: some(value), "type": lambda: [kind()]}
    if depth:
        groups["object"] |= {
            "properties": lambda: {key: inner() for key in some(name)},
            "patternProperties": lambda: {rng.choice(["^a", "b$", "^b"]): inner()},
            "additionalProperties": inner,
        }
        groups["array"] |= {
            "items": inner,
            "additionalItems": inner,
            "prefixItems": lambda: some(inner),
        }
        anywhere |= dict.fromkeys(["allOf", "anyOf", "oneOf"], lambda: some(inner))
        anywhere["$ref"] = lambda: "#/$defs/shared"
    group = rng.choice(list(groups))
    makers = groups[group] | (anywhere if rng.random() < 0.5 else {})
    schema = {key: makers[key]() for key in some(lambda: rng.choice(list(makers)))}
    return {"type": group} | schema if rng.random() < 0.6 else schema


def fuzz(seeds):
    """Returns how many texts were checked, and those that broke their schema."""
    checked, broken = 0, []
    for seed in seeds:
        rng = random.Random(seed)
        shared = json.dumps(random_schema(rng, 1)).replace('"$ref"', '"title"')
        schema = random_schema(rng) | {"$defs": {"shared": json.loads(shared)}}
        try:
            start = compile_schema(schema)
        except ValueError:
            continue
        validator = jsonschema.Draft202012Validator(
            exact(json.dumps(schema).replace("1e+30", "1" + "0" * 30))
        )
        for text in filter(None, (sample(start, rng) for _ in range(8))):
            checked += 1
            with localcontext(prec=400):
                if not validator.is_valid(exact(text)):
                    broken.append((seed, schema, text))
                    break
    return checked, broken


def test_random_schemas():
    checked, broken = fuzz(range(300))
    assert checked > 1000
    assert not broken


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    friend: "Pet | None" = None


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


Pet = Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
EITHER = {"oneOf": [{"required": ["id"]}, {"required": ["name"]}]}
TAGGED = {"oneOf": [{"properties": {"v": {"const": v}}, "required": ["v"]} for v in (1, 2)]}
RANGES = {"type": "integer", "oneOf": [{"maximum": 3}, {"minimum": 7}]}
PREFIXES = {"type": "string", "oneOf": [{"pattern": "^a"}, {"pattern": "^b"}]}
INT64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (EITHER, '{"name":1}', '{"id":1,"name":1}'),
        (EITHER, '{"id":1}', "1"),
        (TAGGED, '{"v":2}', "null"),
        (RANGES, "7", "5"),
        (PREFIXES, '"ba"', '"c"'),
        (pydantic.TypeAdapter(Pet).json_schema(), '{"kind":"cat","friend":{"kind":"dog"}}', "{}"),
        (INT64, str(2**62 + 1), str(2**63)),
        ({"type": "integer", "maximum": 2**53 + 3}, str(2**53 + 1), str(2**53 + 4)),
        ({"type": "integer", "exclusiveMinimum": 2**53}, str(2**53 + 9), str(2**53)),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, "0.001", "0"),
        ({"properties": {"a": {"type": "null"}}}, '{"a":null,"b":1}', r'{"a":null,"\u0061":1}'),
        ({"prefixItems": [{"type": "null"}], "additionalItems": False}, "[null]", "[1]"),
        ({"format": "date-time"}, '"2024-02-29T23:59:59Z"', '"2024-02-29T12:00:60Z"'),
        ({"type": "array", "maxItems": 2**31 - 1, "uniqueItems": False}, "[1,1]", "1"),
    ],
)
def test_enforced(schema, good, bad):
    assert allows(schema, good)
    assert not allows(schema, bad)


def test_dates_are_those_of_the_calendar():
    start = compile_schema({"type": "string", "format": "date"})
    for year in (0, 1, 4, 1900, 1996, 2000, 2023, 2024):
        for month, day in ((1, 31), (2, 9), (2, 28), (2, 29), (2, 30), (11, 30), (12, 29)):
            text = f"{year:04}-{month:02}-{day:02}"
            if start.deep_copy().consume_tokens(list(f'"{text}"'.encode())):
                datetime.date.fromisoformat(text)
            else:
                with pytest.raises(ValueError, match="range"):
                    datetime.date.fromisoformat(text)


@pytest.mark.parametrize(
    ("keyword", "part"),
    [
        ("oneOf", {"oneOf": [{"type": "integer"}, {"type": "number"}]}),
        ("oneOf", {"oneOf": [{"required": ["a"]}, {"required": ["a", "b"]}]}),
        ("enum", {"enum": [2**53 + 1]}),
        ("const", {"const": {"id": [-(2**64)]}}),
        ("minimum", {"minimum": 1e30}),
        ("minProperties", {"minProperties": 2}),
        ("not", {"not": {"type": "null"}}),
        ("propertyNames", {"propertyNames": {"maxLength": 1}}),
        ("look-around", {"pattern": "^(?!x)"}),
        ("patternProperty", {"patternProperties": {"a": {}, "b": {}}}),
        ("other.json", {"$ref": "other.json"}),
        ("colour", {"type": "colour"}),
        ("required", {"required": True}),
        ("object or boolean", {"items": "string"}),
    ],
)
def test_refused_by_name_unless_lenient(keyword, part):
    schema = {"type": "object", "properties": {"odd": part, "count": {"type": "integer"}}}
    with pytest.raises(ValueError, match=keyword):
        compile_schema(schema)
    assert allows(schema, '{"count":1}', lenient=True)
    assert not allows(schema, '{"count":"one"}', lenient=True)
