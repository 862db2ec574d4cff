"""Each syntax is found from its template, read however it is cut, and forced by its grammar."""

import asyncio
import json
import random
import re
import sys
from dataclasses import replace

import jsonschema
import pytest

from tailrace.chat.conversation import Conversation, Message, PastCall, Tool
from tailrace.chat.events import CallArguments
from tailrace.chat.formats.format import Demands
from tailrace.chat.formats.known import CALLS
from tailrace.chat.formats.scanner import LOOKAHEAD
from tailrace.chat.prompt import render_prompt
from tailrace.errors import RequestError
from tailrace.generation.grammar import GrammarCompiler
from tailrace.generation.guide import Endings, Guide
from tailrace.generation.options import Options
from tailrace.text.plain import Spellings
from tests.chat.templates import SYNTAXES, load, new_parser, read, template

GAUGE = {
    "type": "object",
    "properties": {"depth": {"type": "number"}, "name": {"enum": ["north", "south"]}},
    "required": ["name"],
}
SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "exact": {"type": "boolean"},
        "gauges": {"type": "array", "items": {"$ref": "#/$defs/gauge"}, "maxItems": 2},
        "note": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
        "port": {"type": "string"},
    },
    "required": ["code", "days", "port"],
    "additionalProperties": False,
    "$defs": {"gauge": GAUGE | {"additionalProperties": False}},
}
TOOLS = [Tool("tide", parameters=SCHEMA), Tool("tide.now")]
ARGUMENTS = {
    "code": "42",
    "days": 3,
    "exact": True,
    "gauges": [{"depth": 1.5, "name": "north"}],
    "note": None,
    "port": ' Å "b", \\n {c]\n<d> ',
}
every_syntax = pytest.mark.parametrize("name", SYNTAXES)


def written(name, *calls):
    """The template is the oracle."""
    tokenizer, model = load(template(name))
    past = [PastCall(f"abcdefgh{index}", *call) for index, call in enumerate(calls)]
    conversation = Conversation([Message("assistant", calls=past)], TOOLS, ending="closed")
    text = render_prompt(model, conversation, Spellings(tokenizer), 2**20).text
    return text.partition("((assistant))")[2]


def calls_for(name):
    return [("tide", ARGUMENTS), ("tide.now", {})][: 1 if SYNTAXES[name][2] is None else 2]


def parsed(name, pieces, **options):
    parts = read(new_parser(template(name), TOOLS), pieces, **options)
    return [(kind, json.loads(text) if "tide" in kind else text) for kind, text in parts]


def test_every_known_syntax_has_a_template():
    assert {syntax.name for syntax in CALLS} | {"Harmony"} == set(SYNTAXES)


@every_syntax
def test_a_template_round_trips(name):
    assert load(template(name))[1].format.calls.name == name
    assert parsed(name, written(name, *calls_for(name))) == calls_for(name)
    if name not in ("Llama 3", "Python"):  # which have no marker, and so call only at the start
        text = "One moment.\n" if name != "Harmony" else "One moment."
        assert parsed(name, [text + written(name, ("tide", ARGUMENTS))]) == [
            ("text", "One moment."),
            ("tide", ARGUMENTS),
        ]


@every_syntax
def test_a_string_streams_and_a_cut_call_says_so(name):
    text = written(name, ("tide", {"port": "Oslo by the fjord"})).partition(" the")[0]
    events = new_parser(template(name), TOOLS).feed(text, False)
    assert [e.text for e in events if isinstance(e, CallArguments)] == ['{"port": "Oslo by']
    assert parsed(name, [text], cut=True) == [("cut", '{"port": "Oslo by')]


@every_syntax
def test_cuts_change_nothing(name):
    draw, text = random.Random(name), written(name, *calls_for(name))
    found = load(template(name))[1].format
    words = re.findall(r"<[^<>]*>|\w+|.", text, re.DOTALL)
    noise = [*words, *found.thought.markers, text, " " * LOOKAHEAD, *"\n\\'\"<"]
    for _ in range(40):
        damaged = list(words)
        for _ in range(draw.randrange(5)):
            at = draw.randrange(len(damaged))
            damaged[at : at + draw.randrange(3)] = draw.choices(noise, k=draw.randrange(3))
        reply = "".join(damaged)[: draw.choice([None, draw.randrange(len(text))])]
        thinking, cut = draw.random() < 0.2, draw.random() < 0.5
        tokens = re.findall(f"(?s).{{1,{draw.randint(2, 30)}}}", reply)
        whole, *others = (
            read(new_parser(template(name), TOOLS, in_thought=thinking), pieces, cut)
            for pieces in ([reply], reply, tokens)
        )
        assert others == [whole, whole], reply


@every_syntax
def test_work_is_linear_in_the_length(name):
    """Twice the text takes twice the calls, and none of them looks at more than a window."""
    call = written(name, ("tide", {"port": "@", "gauges": ["#"]}))

    def work(text):
        parser, calls, widest = new_parser(template(name), TOOLS), [], 0
        sys.setprofile(lambda *_: calls.append(0))
        try:
            for at in range(0, len(text), 4):
                parser.feed(text[at : at + 4], False)
                widest = max(widest, len(parser._scanner.text))
        finally:
            sys.setprofile(None)
        assert widest < LOOKAHEAD + 8
        return len(calls)

    for grown in (
        lambda n: call.replace("@", "a <b" * 40 * n),
        lambda n: call.replace("#", " " * 160 * n),
        lambda n: call * 2 * n,
        lambda n: call.partition("tide")[0].ljust(40) * 4 * n,
        lambda n: call.replace("tide", "ebb").replace("@", "{" * 160 * n),
    ):
        short, long = work(grown(4)), work(grown(12))
        assert long < 4.5 * short


class Walk:
    """Follows a format's grammar, as a sequence does."""

    def __init__(self, source, tools, forced=True, parallel=True, answer=None):
        self.tokenizer, model = load(source)
        self.eos = self.tokenizer.role_id("eos_token")
        tools = {tool.name: tool for tool in tools}
        demands = Demands(answer, tools, forced, parallel, False, model.format.thinks)
        compiler = GrammarCompiler(self.tokenizer, frozenset([self.eos]))
        self._grammar = asyncio.run(compiler.compile(model.format.constraint(demands), False))

    def follow(self, choose):
        guide, tokens = Guide(self._grammar, Endings.of(Options(), frozenset([self.eos]))), []
        while len(tokens) < 2000:
            bits = int.from_bytes(guide.mask(len(tokens)), "little")
            token = choose([t for t in range(self.tokenizer.size) if bits >> t & 1], len(tokens))
            if token in (None, self.eos):
                return tokens if token else None
            tokens.append(token)
            if guide.completes(token):
                return tokens

    def accepts(self, text):
        ids = [*self.tokenizer.encode(text), self.eos]
        return self.follow(lambda allowed, at: ids[at] if ids[at] in allowed else None) == ids[:-1]

    def random_text(self, draw):
        """Likelier than a real model to close whatever is open."""

        def choose(allowed, _):
            closing = [t for t in allowed if t > 255 or chr(t) in '"}])']
            return draw.choice(closing if closing and draw.random() < 0.5 else allowed)

        tokens = self.follow(choose)
        return tokens and self.tokenizer.decode(tokens)


@every_syntax
def test_forced_calls_are_in_the_models_own_syntax(name):
    strict = [replace(tool, strict=True) for tool in TOOLS]
    walk, plain = Walk(template(name), strict), ARGUMENTS | {"port": "Oslo"}
    text = written(name, ("tide", plain), *calls_for(name)[1:])
    text = text.replace("'", '"')  # as Python allows too
    assert walk.accepts(text)
    assert not walk.accepts(text.replace("42", "4x"))
    assert not walk.accepts("Hello")

    free = Walk(template(name), strict, forced=False)
    assert free.accepts(text)
    assert not free.accepts(text.replace("42", "4x"))
    if "<tool_call>" not in text and name != "Harmony":
        assert free.accepts(written("Hermes", ("tide", plain)))
        assert not free.accepts(written("Hermes", ("tide", plain | {"days": 10})))
    assert free.accepts("<|channel|>final<|message|>" * (name == "Harmony") + "Hello {")

    draw = random.Random(name)
    short = SCHEMA | {"properties": SCHEMA["properties"] | {"port": {"enum": ["a b", "3"]}}}
    walk = Walk(template(name), [Tool("tide", None, short, True)], parallel=False)
    for _ in range(3):
        tool, arguments = parsed(name, [walk.random_text(draw)])[-1]
        assert tool == "tide"
        jsonschema.validate(arguments, short)


@pytest.mark.parametrize("name", ["Qwen XML", "Gemma 4", "Python"])
def test_what_a_syntax_cannot_enforce_is_refused_only_if_strict(name):
    schema = SCHEMA | {"minProperties": 4}
    with pytest.raises(RequestError, match="minProperties"):
        Walk(template(name), [Tool("tide", None, schema, strict=True)])
    text = written(name, ("tide", {"code": "42", "days": 1, "port": "a"})).replace("'", '"')
    assert Walk(template(name), [Tool("tide", None, schema)]).accepts(text)


@pytest.mark.parametrize("name", ["Qwen XML", "DeepSeek V3.2", "Gemma 4", "Python"])
def test_formats_and_recursion_are_enforced(name):
    tree = {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1}
    properties = {"day": {"type": "string", "format": "date"}, "tree": {"$ref": "#/$defs/tree"}}
    schema = {"properties": properties, "required": list(properties), "$defs": {"tree": tree}}
    tools = [Tool("tide", None, schema, strict=True)]
    text = Walk(template(name), tools, parallel=False).random_text(random.Random(0))
    ((_, arguments),) = read(new_parser(template(name), tools), [text])
    jsonschema.validate(json.loads(arguments), schema, format_checker=jsonschema.FormatChecker())
