"""What real models write, though their templates would not."""

import json

import pytest

from tailrace.chat.conversation import Tool
from tailrace.chat.events import Call
from tests.chat.templates import new_parser, read, template

PROPERTIES = {
    "port": {"type": "string"},
    "days": {"type": "integer"},
    "exact": {"type": "boolean"},
    "list": {"type": "array"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "either": {"type": ["string", "integer"]},
    "place": {"$ref": "#/$defs/place"},
}
TOOLS = [Tool("tide", None, {"properties": PROPERTIES, "$defs": {"place": {"type": "object"}}})]
OSLO = ("tide", {"port": "Oslo"})
HERMES = '<tool_call>\n{"name": "tide", "arguments": {"port": "Oslo"}}\n</tool_call>'


def parsed(source, text, cut=False, **options):
    whole, in_pieces = (read(new_parser(source, TOOLS, **options), p, cut) for p in ([text], text))
    assert whole == in_pieces
    return [(kind, json.loads(text) if kind == "tide" else text) for kind, text in whole]


def xml(*parameters, end="</function>\n</tool_call>"):
    return "<tool_call>\n<function=tide>\n" + "".join(parameters) + end


def tag(name, value, close="</parameter>\n"):
    return f"<parameter={name}>\n{value}\n{close}"


CODE = "  a = '</parameter>'\n</function> <parameter=x>\n"


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (xml(tag("port", "12"), tag("days", "12")), {"port": "12", "days": 12}),
        (xml(tag("port", "null"), tag("note", "null")), {"port": "null", "note": None}),
        (xml(tag("note", "null and void")), {"note": "null and void"}),
        (xml(tag("either", "7"), tag("note", "7")), {"either": 7, "note": "7"}),
        (xml(tag("either", "true")), {"either": "true"}),
        (xml(tag("exact", "True"), tag("days", "3.0")), {"exact": True, "days": 3}),
        (xml(tag("list", "[None, {'a': 'b'}]")), {"list": [None, {"a": "b"}]}),
        (xml(tag("place", '{"a": ["</parameter>"]')), {"place": {"a": ["</parameter>"]}}),
        (xml(tag("days", "2026-01-15")), {"days": "2026-01-15"}),
        (xml(tag("days", "NaN"), tag("other", "[1]")), {"days": "NaN", "other": [1]}),
        (xml(tag("days", ""), tag("port", "")), {"port": ""}),
        (xml(tag("port", CODE)), {"port": CODE}),
        (xml(tag("port", "Oslo", close=""), tag("days", 1, close="")), {"port": "Oslo", "days": 1}),
        (xml("<parameter=\nx\n</parameter>\n", tag("days", 1)), {"days": 1}),
        (xml(tag("days", 1), tag("days", 2)), {"days": 1}),
        (xml("<parameter=port>Oslo</parameter>"), {"port": "Oslo"}),
        (xml(tag("port", "Oslo"), end=""), {"port": "Oslo"}),
        (xml(tag("port", "Oslo"), end="</tool_call>"), {"port": "Oslo"}),
        (xml(tag("port", "Oslo")).removeprefix("<tool_call>\n"), {"port": "Oslo"}),
        (xml(), {}),
    ],
    ids=range(20),
)
def test_xml_parameters(text, arguments):
    assert parsed(template("Qwen XML"), text) == [("tide", arguments)]


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("Gemma 4", "{port='a, b}',days:<|\"|>3<|\"|>}", {"port": "a, b}", "days": 3}),
        (
            "Gemma 4",
            '{port:Oslo,place:{<|"|>a<|"|>:[1,2]}',
            {"port": "Oslo", "place": {"a": [1, 2]}},
        ),
        ("Gemma 4", '{port:<|"|>C:\\new "x"<|"|>}', {"port": 'C:\\new "x"'}),
        (
            "Python",
            "(port='it's', days=\"3\", list=(1, True,),)",
            {"port": "it's", "days": 3, "list": [1, True]},
        ),
        (
            "Python",
            '(port="""a\n"b" \\x41\\d\\u00e9""", note=None)',
            {"port": 'a\n"b" A\\dé', "note": None},
        ),
        ("Python", "(port='', note='\\'')", {"port": "", "note": "'"}),
    ],
    ids=range(6),
)
def test_literals(name, text, arguments):
    frame = "[tide{}]" if name == "Python" else "<|tool_call>call:tide{}<tool_call|>"
    assert parsed(template(name), frame.format(text)) == [("tide", arguments)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Python", "[tide](https://example.com) is a link"),
        ("Python", "[ebb(port='Oslo')]"),
        ("Qwen XML", "Write <tool_call> and <function=tide> to call."),
        ("Qwen XML", xml(tag("port", "Oslo")).replace("tide", "ebb")),
        ("Command R", "Action: none"),
    ],
)
def test_a_mention_is_no_call(name, text):
    assert parsed(template(name), text) == [("text", text)]


def test_a_call_in_a_thought_counts_only_if_the_model_ends_there():
    source = template("Hermes")
    drafted = parsed(source, f"<think>So {HERMES}?</think>{HERMES}")
    assert drafted == [("thought", f"So {HERMES}?"), OSLO]
    assert parsed(source, f"So\n{HERMES}", in_thought=True) == [("thought", "So"), OSLO]
    assert parsed(source, f"<think>So {HERMES}", cut=True) == [("thought", f"So {HERMES}")]


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("[THINK]", "[/THINK]"),
        ("<|channel>thought\n", "<channel|>"),
        ("<seed:think>", "</seed:think>"),
    ],
)
def test_thoughts_are_found_from_the_template(start, end):
    source = template("Hermes", thought=start + "{{ m.thinking }}" + end)
    assert parsed(source, f"{start}Hm.{end}\n\nTwo.") == [("thought", "Hm."), ("text", "Two.")]
    assert parsed(source, f"{end}Two.") == [("text", "Two.")]


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.tide <|constrain|>json",
        " to=functions.tide<|channel|>commentary json",
        "<|channel|>analysis to=functions.tide code",
        "<|channel|>commentary to=tide<|channel|>commentary",
    ],
)
def test_harmony(header):
    source, turn = template("Harmony"), "<|end|><|start|>assistant"
    thought = f"<|channel|>analysis<|message|>Hm.{turn}"
    text = (
        f'{thought}<|channel|>commentary<|message|>Wait.{turn}{header}<|message|>{{"port": "Oslo"'
    )
    assert parsed(source, text) == [("thought", "Hm."), ("text", "Wait."), OSLO]
    final = f"{thought}<|channel|>final <|constrain|>json<|message|>{{}}"
    assert parsed(source, final) == [("thought", "Hm."), ("text", "{}")]
    assert parsed(source, f"{thought}<|channel|>fin", cut=True) == [("thought", "Hm.")]


def test_the_models_id_is_kept_unless_it_is_taken():
    text = '[TOOL_CALLS]tide[CALL_ID]a1B2c3D4e[ARGS]{"port": "Oslo"}'

    def ids(**options):
        events = new_parser(template("Mistral"), TOOLS, **options).feed(text * 2, True)
        return [event.id for event in events if isinstance(event, Call)]

    assert ids()[0] == "a1B2c3D4e" != ids()[1]
    assert "a1B2c3D4e" not in ids(used_ids={"a1B2c3D4e"})
