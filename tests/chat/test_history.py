"""Histories come from other servers and clients, and templates are particular."""

import pytest

from tailrace.chat.conversation import Conversation, Message, PastCall, Thinking, Tool
from tailrace.chat.prompt import render_prompt
from tailrace.text.plain import Spellings
from tests.chat.templates import load, template

USER = Message("user", "u")
CALLS = [PastCall("toolu_01", "tide", "{}"), PastCall("call_2", "wind", '"{\\"a\\": 1}"')]
RESULTS = [Message("tool", "W", call_id="call_2"), Message("tool", "T", call_id="toolu_01")]
EACH = "{% for m in messages %}BODY{% endfor %}"
PLAIN = "({{ m.role }}:{{ m.content }})"


def rendered(source, *messages, **fields):
    tokenizer, model = load(source)
    conversation = Conversation(messages or [USER], **fields)
    return render_prompt(model, conversation, Spellings(tokenizer), 1024).text


def each(body):
    return EACH.replace("BODY", body)


def refusing(condition):
    return f"{{{{ raise_exception('no') if {condition} }}}}"


def test_developer_is_a_role_only_where_the_template_has_it():
    messages = Message("developer", "d"), USER
    prose = "Ask the 'developer'." + each(
        f"{{% if m.role in ['system', 'user'] %}}{PLAIN}{{% endif %}}"
    )
    assert rendered(prose, *messages).endswith("(system:d)(user:u)")
    assert rendered(each(PLAIN), *messages) == "(system:d)(user:u)"
    knows = each("{{ '!' if m.role == 'developer' }}" + PLAIN)
    assert rendered(knows, *messages) == "!(developer:d)(user:u)"


@pytest.mark.parametrize(
    ("rule", "wanted"),
    [
        ("", "(system:a)(system:b)(user:u)(system:c)(assistant:x)(system:d)(user:u)"),
        (
            refusing("m.role == 'system' and not loop.first"),
            "(system:a\n\nb)(user:u\n\nc)(assistant:x)(user:d\n\nu)",
        ),
        (
            "{% if m.role == 'system' %}{% continue %}{% endif %}",
            "(user:a\n\nb\n\nu\n\nc)(assistant:x)(user:d\n\nu)",
        ),
    ],
    ids=["anywhere", "only first", "nowhere"],
)
def test_no_system_message_is_lost(rule, wanted):
    a, b, c, d = (Message("system", text) for text in "abcd")
    assert rendered(each(rule + PLAIN), a, b, USER, c, Message("assistant", "x"), d, USER) == wanted


def test_turns_are_joined_for_a_template_that_must_alternate():
    source = each(refusing("(m.role == 'user') != loop.index is odd") + PLAIN)
    assert rendered(source, USER, USER) == "(user:u\n\nu)"


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.thinking }}{{ m.content }}",
        "{{ m.reasoning_content }}{{ m.content }}",
        "{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{{ part.thinking }}{{ part.text }}{% endfor %}{% endif %}",
    ],
    ids=range(3),
)
def test_a_past_thought_is_kept(body):
    assert rendered(each(body), USER, Message("assistant", "x", thought="hm")) == "uhmx"


def test_a_thought_and_text_beside_a_call_where_only_one_may_be():
    rule = each(refusing("m.tool_calls and m.thinking and m.content"))
    source = template("Harmony", thought="{{ m.thinking }}", extra=rule)
    answer = Message("assistant", "x", thought="hm", calls=CALLS[:1])
    assert "((assistant))hm\n\nx<|channel|>" in rendered(source, USER, answer)


def test_a_tool_may_have_only_a_name():
    listed = "{{ t.function.description + t.function.name }}{{ t.function.parameters.properties }}"
    source = "{% for t in tools or [] %}" + listed + "{% endfor %}" + each(PLAIN)
    assert rendered(source, tools=[Tool("tide")]) == "tide{}(user:u)"


def test_ids_become_the_models_kind():
    messages = USER, Message("assistant", calls=CALLS), *RESULTS
    rule = each("{% for c in m.tool_calls %}" + refusing("c.id | length != 9") + "{% endfor %}")
    text = rendered(template("Mistral with ids", extra=rule), *messages)
    first, second = (part[:9] for part in text.split("[CALL_ID]")[1:])
    assert (first + second).isalnum()
    assert f'[ARGS]{{"a": 1}}((tool))W{second}((tool))T{first}' in text
    assert "Wfunctions.wind:1((tool))Tfunctions.tide:0" in rendered(template("Kimi"), *messages)


def test_parallel_calls_become_turns_where_a_template_takes_one():
    text = rendered(template("GigaChat 3.1"), USER, Message("assistant", calls=CALLS), *RESULTS)
    assert text.index("tide") < text.index("))T") < text.index("wind") < text.index("))W")


def test_a_template_that_only_asks_for_calls_gets_them_in_its_syntax():
    source = "{{ tools | tojson }} Reply with <|tool_call|> and a list." + each(PLAIN)
    text = rendered(source, USER, Message("assistant", calls=CALLS[:1]), tools=[Tool("tide")])
    assert '(assistant:<|tool_call|>[{"name": "tide", "arguments": {}}])' in text


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        ("{{ reasoning_effort | default('medium') }}", "low low medium high high"),
        ("{{ 'high' if reasoning_effort == 'high' else 'max' }}", "high high high high max"),
        (
            refusing("reasoning_effort | default('none') not in ['none', 'high']")
            + "{{ reasoning_effort }}",
            "none high high high high",
        ),
        ("{{ enable_thinking }}", "False True True True True"),
        ("{{ 'on' if thinking else 'off' }}", "off on on on on"),
    ],
    ids=range(5),
)
def test_effort_becomes_what_the_template_takes(source, wanted):
    efforts = "none", "minimal", "medium", "high", "max"
    assert [rendered(source, thinking=Thinking(effort=e)) for e in efforts] == wanted.split()


def test_a_template_that_keeps_only_the_last_system_message_gets_one():
    systems = "messages | selectattr('role', 'eq', 'system') | list"
    source = "{{ (" + systems + ")[-1:] | join(attribute='content') }}"
    source += each("{{ m.content if m.role != 'system' }}")
    assert rendered(source, Message("system", "a"), Message("developer", "b"), USER) == "a\n\nbu"


def test_a_template_may_take_text_only_in_parts():
    assert rendered(each("{% for part in m.content %}{{ part.text }}{% endfor %}")) == "u"


def test_a_template_that_cuts_the_text_is_given_text():
    assert rendered(each("{{ m.content[:4] }}"), Message("user", "abcdef")) == "abcd"


@pytest.mark.parametrize(
    "offer",
    ["{{ tools | map(attribute='function') | tojson }}", "{{ tool.name }}"],
    ids=["a generator", "a mistake"],
)
def test_tools_reach_the_model_where_transformers_would_fail(offer):
    source = "{% if tools %}" + offer + "{% endif %}{{ messages[0].content }}"
    tokenizer, model = load(source)
    conversation = Conversation([Message("user", "Hi")], [Tool("tide", "High water")])
    text = render_prompt(model, conversation, Spellings(tokenizer), 1024).text
    assert text.count('{"name": "tide", "description": "High water"}') == 1
