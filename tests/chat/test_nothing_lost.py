"""Adapting a history to a template must not make the template drop part of it."""

from tailrace.chat.conversation import Message, PastCall
from tests.chat.templates import template
from tests.chat.test_history import USER, rendered

SYSTEM, RESULT = Message("system", "RULES"), Message("tool", "T", call_id="a")
CALLS = [PastCall("a", "tide", {"port": "Oslo"})]


def test_a_system_message_that_is_shown_only_if_a_user_spoke_last():
    source = template(
        "Hermes",
        extra="{{ raise_exception('no') if messages[-2:] | map(attribute='role') | list"
        " == ['tool', 'user'] or 'system' in messages[1:] | map(attribute='role') }}"
        "{% set messages = messages if messages[-1].role == 'user'"
        " else messages | rejectattr('role', 'eq', 'system') | list %}",
    )
    loop = SYSTEM, USER, Message("assistant", calls=CALLS), RESULT
    assert "RULES" not in rendered(source, *loop)  # as in transformers
    assert rendered(source, *loop, USER).count("RULES") == 1
    assert rendered(source, *loop, Message("system", "more")).count("RULES") == 1


def test_text_beside_calls_that_are_shown_only_without_text():
    source = template("Hermes").replace("{% if m.tool_calls +%}", "{% if m.content is none +%}")
    prompt = rendered(source, USER, Message("assistant", "I will look.", calls=CALLS), RESULT)
    assert prompt.index("I will look.") < prompt.index("Oslo")
