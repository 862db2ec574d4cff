"""Schemas with mistakes in them, and patterns that would fail partway through the output."""

import pytest

from tailrace.chat.formats.rules import Rules
from tailrace.chat.formats.schema_grammar import SchemaGrammar
from tailrace.text import constraints
from tailrace.text.validation import violation


@pytest.mark.parametrize(
    "mistake",
    [
        {"type": "int"},
        {"type": ["int", "null"]},
        {"required": True},
        {"pattern": "("},
        {"items": [{"type": "string"}]},
        {"anyOf": [{"minimum": "1"}]},
        {"$ref": "#/$defs/missing"},
        {"$ref": "other.json"},
        {"$id": "a b"},
        "integer",
    ],
    ids=str,
)
def test_the_rest_of_a_faulty_schema_holds(mistake):
    properties = {"count": mistake, "port": {"$ref": "#/$defs/port"}}
    schema = {"properties": properties, "additionalProperties": False, "$schema": "unknown"}
    schema["$defs"] = {"port": {"not": {"const": "Oslo"}}}
    assert violation('{"count": 1, "port": "Bergen"}', schema) is None
    assert violation('{"count": 1, "port": "Oslo"}', schema) == "it breaks \"not\" at '/port'"


@pytest.mark.parametrize(
    "pattern", [r"(\w+\s?){1,5000}", r"A: ([a-z]+ ?){1,5000}", r"=\d+|-((\w{1,30}\s?){1,30}){1,30}"]
)
def test_an_ambiguous_pattern_is_refused_first(pattern):
    with pytest.raises(ValueError, match="too many ways"):
        constraints.checked_regex(pattern)
    schema = {"type": "string", "pattern": f"^({pattern})$"}
    with pytest.raises(ValueError, match="pattern can match one text in too many ways"):
        constraints.json_value(schema)
    assert "pattern" not in constraints.json_value(schema, lenient=True).partition("x-guidance")[0]
    with pytest.raises(ValueError, match='"pattern"'):
        SchemaGrammar(Rules({}), schema, strict=True).unquoted(schema, ["</parameter>"])


@pytest.mark.parametrize(
    "pattern",
    [
        r"(\w+\s?){1,200}",
        r"(\w{1,20} ?){1,20}",
        r"(\w+\s){1,5000}",
        r"[\w\s]{1,5000}",
        r"(.{1,80}\n){1,500}",
        r"[\w.+-]{1,64}@([\w-]{1,63}\.){1,8}\p{L}{2,63}",
    ],
)
def test_other_patterns_with_counts_are_served(pattern):
    assert constraints.checked_regex(pattern) == constraints.regex(pattern)
    assert '"pattern"' in constraints.json_value({"type": "string", "pattern": f"^{pattern}$"})
