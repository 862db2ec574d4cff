"""Constraints hold even for a random model, which would never meet one by chance."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from tests.api.test_bad_input import refusal
from tests.support import tiny

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 3},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"oneOf": [{"enum": ["cat", "🐟"]}, {"type": "null"}]}},
}


def texts(server, **body):
    choices = server.complete(prompt="x", n=12, seed=0, max_tokens=300, **body)["choices"]
    assert {choice["finish_reason"] for choice in choices} == {"stop"}
    return [choice["text"] for choice in choices]


def regex(pattern):
    return {"structured_outputs": {"regex": pattern}}


@pytest.mark.parametrize(
    "body",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"response_format": {"type": "json_object", "json_schema": {"schema": SCHEMA}}},
        {"structured_outputs": {"json": SCHEMA}},
        {"structured_outputs": {"json": json.dumps(SCHEMA)}},
    ],
    ids=range(6),
)
def test_json_schema(tiny_server, body):
    for text in texts(tiny_server, **body):
        jsonschema.validate(json.loads(text), SCHEMA)


def test_json_object(tiny_server):
    hurry = {ord('"'): 5, ord("}"): 4, ord("]"): 4}
    for text in texts(tiny_server, response_format={"type": "json_object"}, logit_bias=hurry):
        assert isinstance(json.loads(text), dict)


@pytest.mark.parametrize("pattern", [r"\d{3}/[a-c]{2,5}\n\"", r"^ (日本|é)+\.$", "a?"])
def test_regex(tiny_server, pattern):
    found = texts(tiny_server, **regex(pattern))
    assert all(re.fullmatch(pattern, text) for text in found)
    assert len(set(found)) > 1


def test_choice(tiny_server):
    choice = ["a", "a.b", 'q"\\\n\x7f', " 🐟"]
    assert set(texts(tiny_server, structured_outputs={"choice": choice})) <= set(choice)
    for one in choice:
        assert set(texts(tiny_server, structured_outputs={"choice": [one]})) == {one}


def test_the_grammar_outranks_what_would_leave_no_token(tiny_server):
    def ending(pattern, **body):
        choice = tiny_server.choice(prompt="x", max_tokens=6, **regex(pattern), **body)
        return choice["text"], choice["finish_reason"]

    eager = {"logit_bias": {tiny.EOS: 100}}
    assert ending("a+", **eager) == ("a", "stop")
    assert ending("a+", **eager, min_tokens=3) == ("aaa", "stop")
    assert ending("a+", **eager, ignore_eos=True) == ("aaaaaa", "length")
    assert ending("aa", min_tokens=5) == ending("aa", ignore_eos=True) == ("aa", "stop")
    assert ending("aa", logit_bias={97: -100, 98: 100}) == ("aa", "stop")
    assert ending("a{6}") == ("aaaaaa", "stop")
    assert ending("a{7}") == ("aaaaaa", "length")
    assert ending("abc", stop_token_ids=[98], min_tokens=4) == ("a", "stop")
    assert ending("a+", stop_token_ids=[tiny.BOS], logit_bias={tiny.BOS: 100}) == ("a", "stop")


@pytest.mark.parametrize("eos", [0, tiny.EOS])
def test_every_eos_ends_a_text_but_only_a_complete_one(chat_server, eos):
    body = {"logit_bias": {eos: 100}, "return_token_ids": True, **regex(r"[\x00a]{3,}")}
    assert chat_server.choice(prompt="x", **body)["token_ids"] == [97, 97, 97, eos]


def test_neighbours_change_nothing_either_way(tiny_server):
    shared = {"prompt": "x", "max_tokens": 120, "ignore_eos": True, "logprobs": 1}
    kinds = [{}, regex("[a-z ]+"), {"structured_outputs": {"json": SCHEMA}}]
    bodies = [shared | kind | {"seed": seed} for seed in range(3) for kind in kinds]
    with ThreadPoolExecutor(len(bodies)) as pool:
        together = list(pool.map(lambda body: tiny_server.choice(**body), bodies))
    assert together == [tiny_server.choice(**body) for body in bodies]


def optional_properties(count):
    inner = {"type": "object", "properties": {f"p{i}": {"type": "string"} for i in range(count)}}
    return {"type": "object", "properties": {"a": inner}, "required": ["a"]}


def test_a_wide_nested_object_is_served_to_its_end(tiny_server):
    schema, hurry = optional_properties(501), {ord('"'): 5, ord("}"): 4, ord("]"): 4}
    for text in texts(tiny_server, structured_outputs={"json": schema}, logit_bias=hurry):
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    "response_format",
    [
        {"type": "text", "schema": SCHEMA},
        {"type": "json_schema", "schema": SCHEMA, "json_schema": {"schema": SCHEMA}},
        {"type": "json_schema", "json_schema": {"schema": {}, "required": ["a"]}},
    ],
    ids=range(3),
)
def test_a_schema_is_never_dropped(tiny_server, response_format):
    body = {"prompt": "x", "response_format": response_format}
    assert (
        refusal(tiny_server.http.post("/v1/completions", json=body))["param"] == "response_format"
    )


def chain_of_references(length):
    links = {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "(?<=a)b"}, "look-around"),
        ({"json": {"type": "colour"}}, "colour"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json": {"$ref": "other.json"}}, "other.json"),
        ({"json": {"$ref": "#"}}, "continue"),
        ({"json": {"const": float("nan")}}, "cannot be enforced"),
        ({"json": "{"}, "JSON object"),
        ({"json": chain_of_references(9000)}, "too complex"),
        ({"json": {"description": "a" * 2**21}}, "over 1 MiB"),
        ({"json": {"oneOf": [{"type": "string"}, {"maxLength": 3}]}}, "oneOf"),
        ({"json": {"enum": [9007199254740993]}}, "enum"),
        ({"json": optional_properties(1001)}, "1,000 optional properties"),
        ({"regex": r"\w" * 389_000}, "too complex"),
        ({"choice": []}, "at least 1"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
    ],
    ids=range(17),
)
def test_a_bad_constraint_is_explained(tiny_server, constraint, cause):
    body = json.dumps({"prompt": "x", "stream": True, "structured_outputs": constraint})
    error = refusal(tiny_server.http.post("/v1/completions", content=body))
    assert error["param"] == "structured_outputs"
    assert cause in error["message"]


def test_large_grammars_that_are_sound_are_served(tiny_server):
    words = [f"word {number}" for number in range(3000)]
    assert set(texts(tiny_server, structured_outputs={"choice": words})) <= set(words)
    assert tiny_server.choice(prompt="x", **regex("((a{999}){999}){999}"))["text"] == "a" * 16
