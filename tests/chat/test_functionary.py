"""A syntax whose first marker is in the prompt."""

import json

import pytest

from tailrace.chat.conversation import Tool
from tailrace.text.constraints import Constraint, one_of
from tests.chat.templates import new_parser, read
from tests.chat.test_syntaxes import Walk

SOURCE = (
    "{{ tools | tojson if tools }}{% for m in messages %}(({{ m.role }}))"
    "{{ '>>>all\n' if m.role == 'assistant' and m.content }}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ '>>>' + c.function.name + '\n' + c.function.arguments }}"
    "{% endfor %}{% endfor %}{{ '((assistant))>>>' if add_generation_prompt }}"
)
SCHEMA = {"properties": {"days": {"type": "integer"}}, "additionalProperties": False}
TOOLS = [Tool("tide", None, SCHEMA, strict=True)]
DAYS = json.dumps({"days": 3})
CALL = f"tide\n{DAYS}"


@pytest.mark.parametrize(
    ("reply", "parts"),
    [
        ("all\nTry >>> 1 + 1", [("text", "Try >>> 1 + 1")]),
        (f"{CALL}>>>{CALL}", [("tide", DAYS)] * 2),
        (f"all\nOne moment.>>>{CALL}", [("text", "One moment."), ("tide", DAYS)]),
    ],
)
def test_replies_are_read(reply, parts):
    assert read(new_parser(SOURCE, TOOLS), reply) == parts


def test_the_recipient_is_no_part_of_a_plain_or_continued_answer():
    assert read(new_parser(SOURCE), "all\nHello") == [("text", "Hello")]
    assert read(new_parser(SOURCE, continues=True), "llo") == [("text", "llo")]


def test_grammars_begin_after_the_marker():
    forced, free = Walk(SOURCE, TOOLS), Walk(SOURCE, TOOLS, forced=False)
    assert forced.accepts(f"{CALL}>>>{CALL}")
    assert not forced.accepts("all\nHello")
    assert all(map(free.accepts, [CALL, "all\nHello", f"all\nHello>>>{CALL}"]))
    assert not free.accepts("all\nHello>>>" + CALL.replace("3", "true"))
    answer = Walk(SOURCE, [], forced=False, answer=Constraint(lambda: one_of(["yes"]), "choice"))
    assert answer.accepts("all\nyes")
    assert not answer.accepts("all\nno")
