"""Anthropic's Messages API, through its own client and against a scripted model."""

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tests.agents.conftest import MAX_LEN
from tests.agents.support import ANSWER, KEY, MODEL, QUESTION, RESULT, SCHEMA, THOUGHT, call

PATH = "/v1/messages"
TIDE = {"name": "tide", "input_schema": SCHEMA}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


def user(content):
    return {"role": "user", "content": content}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def assistant(message):
    return {"role": "assistant", "content": [block.to_dict() for block in message.content]}


def result(called, content=RESULT, **more):
    return {"type": "tool_result", "tool_use_id": called.id, "content": content, **more}


HI = {"messages": [user("Hi")], "max_tokens": 500}


@pytest.fixture(params=["whole", "streamed"])
def send(request, server):
    def whole(**body):
        raw = server.anthropic.messages.with_raw_response.create(model=MODEL, **HI | body)
        return Message.model_validate(raw.json())

    def streamed(**body):
        with server.anthropic.messages.stream(model=MODEL, **HI | body) as stream:
            return stream.get_final_message()

    return whole if request.param == "whole" else streamed


def prompt_of(server, **body):
    response = server.http.post(PATH, json=HI | body)
    assert response.status_code == 200, response.text
    return server.prompts[-1]


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_tool_loop_as_claude_code_sends_it(server, send, display):
    def fields(number):
        header = text(f"x-anthropic-billing-header: cc_version=2; cch={number};")
        return {
            "system": [header, text("Be brief.", cache_control={"type": "ephemeral"})],
            "tools": [TIDE, SEARCH],
            "thinking": {"type": "adaptive", "display": display},
            "output_config": {"effort": "high"},
            "extra_headers": {"anthropic-beta": "anything-2099", "anthropic-version": "2099"},
        }

    first = send(messages=[user(QUESTION)], **fields(1))
    thought, called = first.content
    assert thought.thinking == (THOUGHT if display == "summarized" else "")
    assert (first.stop_reason, called.name, called.input) == (
        "tool_use",
        "tide",
        {"port": "Tromsø"},
    )
    messages = [user(QUESTION), assistant(first), user([result(called, [text(RESULT)])])]
    second = send(messages=messages, **fields(2))
    assert (second.stop_reason, [block.text for block in second.content]) == ("end_turn", [ANSWER])
    before, after = server.prompts
    assert "billing" not in before
    assert "web_search" not in before
    assert after == (
        f"{before}<think>{THOUGHT}</think>{call('tide', port='Tromsø')}<|im_end|>\n"
        f"<|im_start|>tool {called.id}\n{RESULT}<|im_end|>\n<|im_start|>assistant\n"
    )
    old, new = first.usage, second.usage
    assert new.cache_read_input_tokens >= old.input_tokens + old.cache_read_input_tokens
    counted = server.anthropic.messages.count_tokens(model=MODEL, messages=messages, **fields(3))
    assert counted.input_tokens == new.input_tokens + new.cache_read_input_tokens


def test_the_order_of_events(server):
    server.says(f"<think>Hm</think>Wait.{call('tide', port='A')}{call('tide', port='B')}")
    events = [EVENT.validate_python(event) for event in server.events(PATH, **HI, tools=[TIDE])]
    steps = [
        (getattr(event, "index", None), getattr(getattr(event, "delta", None), "type", event.type))
        for event in events
    ]

    def block(index, *deltas):
        return [(index, kind) for kind in ("content_block_start", *deltas, "content_block_stop")]

    assert list(dict.fromkeys(steps)) == [
        (None, "message_start"),
        *block(0, "thinking_delta", "signature_delta"),
        *block(1, "text_delta"),
        *block(2, "input_json_delta"),
        *block(3, "input_json_delta"),
        (None, "message_delta"),
        (None, "message_stop"),
    ]


def test_why_it_stopped(server, send):
    server.says("one, two")
    stopped = send(stop_sequences=[", "])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", ", ")
    assert stopped.content[0].text == "one"
    server.says(call("tide", day=3, port="A long name"))
    cut = send(tools=[TIDE], max_tokens=55)
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {"day": 3})
    server.says("x" * 200)
    full = send(messages=[user("y" * (MAX_LEN - 100))], max_tokens=8000)
    assert (full.stop_reason, full.usage.output_tokens) == ("max_tokens", 81)


def test_histories_become_what_chat_would_send(server):
    use = {"type": "tool_use", "id": "toolu_1", "name": "tide", "input": {"port": "A"}}
    failed = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "No.", "is_error": True}
    notes = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Ebb"}}
    foreign = [{"type": "redacted_thinking", "data": "x"}, {"type": "server_tool_use", "id": "s"}]
    thinking = {"type": "thinking", "thinking": "Hm", "signature": "EqQB"}
    messages = [
        user([notes]),
        user("Hi"),
        {"role": "system", "content": "Gone.", "clear_at": "next_user_message"},
        {"role": "assistant", "content": [thinking, *foreign, text("Wait."), use]},
        user([text("Well?"), failed]),
        {"role": "system", "content": [text("Be quick.")]},
    ]
    function = {"name": "tide", "arguments": '{"port": "A"}'}
    calls = [{"id": "toolu_1", "function": function}]
    server.chat(
        [
            {"role": "system", "content": "Rules"},
            user("Notes\nEbb\nHi"),
            {"role": "assistant", "content": "Wait.", "reasoning": "Hm", "tool_calls": calls},
            {"role": "tool", "content": "Error: No.", "tool_call_id": "toolu_1"},
            user("Well?"),
            {"role": "system", "content": "Be quick."},
        ]
    )
    system = "x-anthropic-billing-header: cch=1;\nRules"
    assert prompt_of(server, system=system, messages=messages) == server.prompts[0]
    assert "Hm" in server.prompts[0]
    edits = {"edits": [{"type": "clear_thinking_20251015"}]}
    assert "Hm" not in prompt_of(server, messages=messages, context_management=edits)


def test_how_the_prompt_ends(server):
    begun = [user("Hi"), {"role": "assistant", "content": "Well,"}]
    assert prompt_of(server, messages=begun).endswith("assistant\nWell,")
    assert prompt_of(server, thinking={"type": "disabled"}).endswith("<think></think>")


def test_tool_choice_and_deferred_tools(server):
    def called(**body):
        message = server.anthropic.messages.create(model=MODEL, **HI | body)
        return [block.input["port"] for block in message.content if block.type == "tool_use"]

    server.says(f"{call('tide', port='A')}\n{call('tide', port='B')}")
    assert called(tools=[TIDE], tool_choice={"type": "any"}) == ["A", "B"]
    single = {"type": "auto", "disable_parallel_tool_use": True}
    assert called(tools=[TIDE], tool_choice=single) == ["A"]
    assert called(tools=[TIDE], tool_choice={"type": "none"}) == []
    deferred = [TIDE | {"defer_loading": True}]
    found = {"type": "tool_result", "tool_use_id": "a"}
    found["content"] = [{"type": "tool_reference", "tool_name": "tide"}]
    assert called(tools=deferred) == []
    assert called(tools=deferred, messages=[user([found])]) == ["A", "B"]
    change = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "tide"}}
    changed = [user("Hi"), {"role": "system", "content": [change]}]
    assert called(tools=[TIDE], messages=changed) == []
    change["type"] = "tool_addition"
    assert called(tools=deferred, messages=changed) == ["A", "B"]


def test_a_forced_call_that_breaks_its_schema_is_an_error(server, send):
    picky = TIDE | {"input_schema": SCHEMA | {"not": {"properties": {"port": {"const": "A"}}}}}
    server.says(call("tide", port="A"))
    with pytest.raises(anthropic.APIStatusError, match="does not fit"):
        send(tools=[picky], tool_choice={"type": "tool", "name": "tide"})


@pytest.mark.parametrize("tokens", [MAX_LEN, MAX_LEN + 1, 2**18, 2**21])
def test_overflow_has_the_words_that_claude_code_reads(server, tokens):
    error = server.refusal(PATH, **HI | {"messages": [user("y" * (tokens - 19))], "stream": True})
    _, _, _, _, counted, _, _, limit, _ = error["message"].split()
    assert error["message"] == f"prompt is too long: {counted} tokens > {limit} maximum"
    assert int(counted) == pytest.approx(tokens, rel=0.001 * (tokens > 2**20))
    assert int(limit) == min(MAX_LEN, tokens - 1)


def test_keys_and_errors(server):
    bearer = anthropic.Anthropic(base_url=server.url, auth_token=KEY)
    assert bearer.messages.create(model=MODEL, **HI).type == "message"
    with pytest.raises(anthropic.AuthenticationError, match="x-api-key") as refused:
        server.anthropic.with_options(api_key="no").messages.count_tokens(model=MODEL, messages=[])
    assert refused.value.body["type"] == "error"
    assert refused.value.body["error"]["type"] == "authentication_error"
    assert server.refusal(PATH, 404, model="claude", **HI)["type"] == "not_found_error"
    assert server.refusal(PATH, 413, system="y" * 2**24)["type"] == "request_too_large"


def test_only_a_new_image_from_the_user_is_refused(server):
    error = server.refusal(PATH, **HI | {"messages": [user([IMAGE])]})
    assert error["message"].startswith("Could not process image")  # Claude Code then drops it
    seen = {"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}
    messages = [user([IMAGE]), {"role": "assistant", "content": "So"}, user([seen, IMAGE])]
    assert prompt_of(server, messages=messages).count("image is left out") == 3


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"messages": []}, "messages"),
        ({"messages": [user([])]}, "needs content"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages.0.role"),
        ({"messages": [user([{"type": "x" * 5000}])]}, "must be a block"),
        ({"messages": [user([{"type": "tool_use", "id": "a", "name": "b"}])]}, "of the assistant"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "input_schema"),
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "own tools"),
        ({"mcp_servers": [{"name": "x"}]}, "mcp_servers is not supported"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
    ],
)
def test_bad_input(server, body, words):
    error = server.refusal(PATH, **HI | body)
    assert error["type"] == "invalid_request_error"
    assert words in error["message"]
    assert len(error["message"]) < 300
