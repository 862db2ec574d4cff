"""Thoughts and tool calls are read alike, however the text is cut up."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailrace.chat.conversation import Tool
from tailrace.chat.events import Call, CallArguments, CallStart, Text, Thought
from tailrace.chat.formats.known import COMMON, THINK
from tailrace.chat.formats.parser import Expected, ReplyParser

TOOLS = ("weather", "time")
OSLO = '{"city": "Os}lo \\" {", "days": [1, {"a": 2}]}'
WEATHER, TIME = ("weather", OSLO), ("time", "{}")
CALL = f'{{"name": "weather", "arguments": {OSLO}}}'
TIME_CALL = '{"name":"time","arguments":{}}'

CALLS = {
    "hermes": (f"<tool_call>\n{CALL}\n</tool_call>", "", [WEATHER]),
    "hermes, two after text": (
        f"Wait.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{TIME_CALL}</tool_call>\n",
        "Wait.",
        [WEATHER, TIME],
    ),
    "hermes, name last": (
        f'<tool_call>{{"arguments": {OSLO}, "name": "weather"}}</tool_call>',
        "",
        [WEATHER],
    ),
    "hermes, no arguments": ('<tool_call>{"name": "time"}</tool_call>', "", [TIME]),
    "hermes, null arguments": ('<tool_call>{"name": "time", "arguments": null}', "", [TIME]),
    "hermes, blank arguments": ('<tool_call>{"name": "time", "arguments": ""}', "", [TIME]),
    "hermes, a brace short": (f"<tool_call>{CALL[:-1]}\n</tool_call>", "", [WEATHER]),
    "hermes, cut short": ("<tool_call>" + CALL[:38], "", [("weather", '{"cit')]),
    "granite": (
        f'<tool_call>[{{"arguments": {OSLO}, "name": "weather"}}, {TIME_CALL}]',
        "",
        [WEATHER, TIME],
    ),
    "llama, in Python": ("[time()]", "", [TIME]),
    "llama": (f'{{"name": "weather", "parameters": {OSLO}}}', "", [WEATHER]),
    "llama, tagged": (f"<|python_tag|>{CALL}; {TIME_CALL}", "", [WEATHER, TIME]),
    "llama, typed": ('{"type": "function", "name": "time", "parameters": {}}', "", [TIME]),
    "mistral": (f'[TOOL_CALLS] [{CALL[:-1]}, "id": "a"}}, {TIME_CALL}]', "", [WEATHER, TIME]),
    "mistral, newer": (
        f"So[TOOL_CALLS]weather[ARGS]{OSLO}[TOOL_CALLS]time{{}}",
        "So",
        [WEATHER, TIME],
    ),
}
NOT_CALLS = [
    "  Plain < text [1] \n",
    '{"name": "Ada", "age": 36}',
    '{"name": "time", "population": 3}',
    '{"name": "time"}',
    '{"name": "unknown", "arguments": {}}',
    f"For example {CALL}",
    "<tool_call>{nonsense}</tool_call> and more",
    "[TOOL_CALLS] none",
    "It ends in <tool_",
    '{"name": "wea',
    "<thin",
    "Not first: <think>a</think>",
]


def new_parser(tools=(), thinking=False):
    return ReplyParser(Expected([THINK], COMMON, {name: Tool(name) for name in tools}, thinking))


def read(pieces, **options):
    parser, last = new_parser(**options), len(pieces) - 1
    events = [event for at, piece in enumerate(pieces) for event in parser.feed(piece, at == last)]

    def text(kind, **fields):
        return "".join(
            event.text
            for event in events
            if isinstance(event, kind) and all(getattr(event, k) == v for k, v in fields.items())
        )

    calls = [(event.name, event.arguments) for event in events if isinstance(event, Call)]
    starts = [event for event in events if isinstance(event, CallStart)]
    assert calls == [(start.name, text(CallArguments, index=start.index)) for start in starts]
    return text(Thought), text(Text), calls


@pytest.mark.parametrize(("text", "content", "calls"), CALLS.values(), ids=CALLS)
def test_calls(text, content, calls):
    assert read([text], tools=TOOLS) == read(text, tools=TOOLS) == ("", content, calls)
    assert read(text) == ("", text, [])


@pytest.mark.parametrize("text", NOT_CALLS)
def test_what_is_no_call_stays_as_it_was(text):
    assert read([text], tools=TOOLS) == read(text, tools=TOOLS) == ("", text, [])


def test_arguments_stream_before_the_call_ends():
    parser = new_parser(TOOLS)
    start, first = parser.feed('<tool_call>{"name": "weather", "arguments": {"ci', last=False)
    (second,) = parser.feed('ty": 1', last=False)
    assert (start.name, first.text, second.text) == ("weather", '{"ci', 'ty": 1')


def test_thoughts():
    assert read("<think>\nHm, 2.\n</think>\n\nTwo.") == ("Hm, 2.", "Two.", [])
    assert read("Hm.</think>Two.", thinking=True) == ("Hm.", "Two.", [])
    assert read("<think>Hm, cut") == ("Hm, cut", "", [])
    assert read(f"<think>{CALL}</think>{TIME_CALL}", tools=TOOLS) == (CALL, "", [TIME])


FRAGMENTS = [
    *(text for text, _, _ in CALLS.values()),
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>"),
    *(CALL, CALL[:33], '{"name": ', "time", "[ARGS]", *'{}[]"\\,; \n<a'),
]


@settings(max_examples=300, derandomize=True)
@given(st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=8), st.booleans())
def test_cuts_change_nothing(fragments, thinking):
    text, options = "".join(fragments), {"tools": TOOLS, "thinking": thinking}
    assert read([text], **options) == read(fragments, **options) == read([*text, ""], **options)


json_values = st.recursive(
    st.none() | st.integers() | st.text() | st.sampled_from(FRAGMENTS),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)


@given(st.dictionaries(st.text(), json_values, max_size=3))
def test_any_arguments_survive(arguments):
    text = f"<tool_call>{json.dumps({'name': 'time', 'arguments': arguments})}</tool_call>"
    assert read(text, tools=TOOLS) == ("", "", [("time", json.dumps(arguments))])
