"""OpenAI's Responses API, through its own client and against a scripted model."""

import asyncio
import json
import random

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tailrace.api.openai.responses.raw_input import RawInput
from tailrace.api.openai.responses.store import MemoryStore, Stored
from tests.agents.conftest import MAX_LEN
from tests.agents.support import (
    ANSWER,
    MODEL,
    OTHER_KEY,
    QUESTION,
    RESULT,
    SCHEMA,
    THOUGHT,
    call,
)

PATH = "/v1/responses"
TIDE = {"type": "function", "name": "tide", "parameters": SCHEMA, "strict": False}
PATCH = {"type": "custom", "name": "patch", "description": "Edits files."}
MANY = [{"name": f"f{number}"} for number in range(300)]
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(params=["whole", "streamed"])
def respond(request, server):
    """Every reply and event must fit the client's types, which it does not check itself."""

    def whole(**body):
        raw = server.openai.responses.with_raw_response.create(model=MODEL, **body)
        return Response.model_validate_json(raw.text)

    def streamed(**body):
        stream = server.openai.responses.create(model=MODEL, stream=True, **body)
        events = [EVENT.validate_python(event.to_dict()) for event in stream]
        assert [event.sequence_number for event in events] == list(range(len(events)))
        response = events[-1].response
        assert events[-1].type == f"response.{response.status}"
        assert [e.item for e in events if e.type == "response.output_item.done"] == response.output
        for item in response.output:
            pieces = [e.delta for e in events if e.type.endswith(".delta") and e.item_id == item.id]
            if item.type != "tool_search_call":
                assert "".join(pieces) == text_of(item)
        return response

    return whole if request.param == "whole" else streamed


def text_of(item):
    if item.type in ("message", "reasoning"):
        return item.content[0].text
    return item.arguments if item.type == "function_call" else item.input


def user(content):
    return {"role": "user", "content": content}


def result(called, output=RESULT):
    return {"type": f"{called.type}_output", "call_id": called.call_id, "output": output}


def dumped(response):
    return [item.to_dict() for item in response.output]


@pytest.mark.parametrize("history", ["repeated", "previous_response_id", "item_reference"])
def test_a_tool_loop(server, respond, history):
    body = {"tools": [TIDE, {"type": "web_search"}], "instructions": f"Be brief ({history})."}
    first = respond(input=QUESTION, **body)
    thought, called = first.output
    assert (first.status, text_of(thought), called.name) == ("completed", THOUGHT, "tide")
    assert json.loads(called.arguments) == {"port": "Tromsø"}
    assert first.usage.output_tokens_details.reasoning_tokens == len(THOUGHT)
    references = [{"type": "item_reference", "id": thought.id}, {"id": called.id}]
    more = {
        "repeated": {"input": [user(QUESTION), *dumped(first), result(called)]},
        "previous_response_id": {"input": [result(called)], "previous_response_id": first.id},
        "item_reference": {"input": [user(QUESTION), *references, result(called)]},
    }
    second = respond(**more[history], **body)
    assert second.output_text == ANSWER
    before, after = server.prompts
    assert "web_search" not in before
    assert after == (
        f"{before}<think>{THOUGHT}</think>{call('tide', port='Tromsø')}<|im_end|>\n"
        f"<|im_start|>tool {called.call_id}\n{RESULT}<|im_end|>\n<|im_start|>assistant\n"
    )
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens
    counted = server.openai.responses.input_tokens.count(model=MODEL, **more[history], **body)
    assert counted.input_tokens == second.usage.input_tokens


def test_the_order_of_events(server):
    server.says(f"<think>Hm</think>Wait.{call('tide', port='Oslo')}{call('patch', input='x')}")
    events = server.events(PATH, input="Hi", tools=[TIDE, PATCH])
    kinds = [event["type"].removeprefix("response.") for event in events]

    def item(text, *, parts=False):
        inner = [f"{text}.delta", f"{text}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if parts else inner
        return ["output_item.added", *inner, "output_item.done"]

    assert [kind for kind, after in zip(kinds, [*kinds[1:], ""], strict=True) if kind != after] == [
        *("created", "in_progress"),
        *item("reasoning_text", parts=True),
        *item("output_text", parts=True),
        *item("function_call_arguments"),
        *item("custom_tool_call_input"),
        "completed",
    ]
    with server.openai.responses.stream(model=MODEL, input="Hi", tools=[TIDE, PATCH]) as stream:
        assert stream.get_final_response().output_text == "Wait."


def test_custom_tools_and_namespaces(server, respond):
    text = '*** Begin\n+print("é\\n") 🌊\n'
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tools = [
        PATCH | {"format": grammar},
        {"type": "namespace", "name": "sea", "description": "Of the sea.", "tools": [TIDE]},
        TIDE,
    ]
    calls = call("patch", input=text) + call("sea__tide", port="A") + call("tide", port="B")
    server.says(calls)
    first = respond(input="Go", tools=tools)
    patch, inner, outer = first.output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", text)
    assert [(c.namespace, c.name) for c in (inner, outer)] == [("sea", "tide"), (None, "tide")]
    respond(input=[user("Go"), *dumped(first), *map(result, first.output)], tools=tools)
    before, after = server.prompts
    assert "start: /.+/" in before
    assert "Of the sea." in before
    assert after.startswith(before + calls)


def test_tools_that_a_search_finds_can_be_called(server, respond):
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
    server.says({"Go": call("tool_search", query="sea"), "now be called": call("tide", port="A")})
    first = respond(input="Go", tools=[search])
    [called] = first.output
    assert (called.type, called.arguments) == ("tool_search_call", {"query": "sea"})
    found = {"type": "tool_search_output", "call_id": called.call_id, "tools": [TIDE]}
    second = respond(input=[found], previous_response_id=first.id, tools=[search])
    assert [item.name for item in second.output] == ["tide"]


def test_raw_input_is_the_same_however_it_is_cut():
    draws = random.Random(0)
    for _ in range(300):
        text = "".join(draws.choices('a"\\\n/ué🌊\x00', k=draws.randrange(12)))
        name = draws.choice(["input", "input", "patch"])
        arguments = json.dumps({name: text}, ensure_ascii=draws.random() < 0.5)
        cuts = [0, *sorted(draws.choices(range(len(arguments)), k=9)), None]
        reader = RawInput()
        pieces = [reader.feed(arguments[cuts[i] : cuts[i + 1]]) for i in range(len(cuts) - 1)]
        assert "".join(pieces) + reader.finish(arguments) == text
        assert name != "input" or "".join(pieces) == text


def test_tool_choice(server):
    tools = [TIDE, PATCH, {"type": "web_search"}]

    def kinds(choice):
        response = server.openai.responses.create(input="Go", tools=tools, tool_choice=choice)
        return [item.type for item in response.output]

    server.says(call("patch", input="x"))
    assert kinds("required") == kinds({"type": "custom", "name": "patch"}) == ["custom_tool_call"]
    only = {"type": "allowed_tools", "mode": "auto", "tools": [TIDE, {"type": "web_search"}]}
    assert kinds("none") == kinds(only) == ["message"]
    for choice in ({"type": "web_search"}, only | {"mode": "required", "tools": tools[2:]}):
        error = server.refusal(PATH, input="Go", tools=tools, tool_choice=choice)
        assert (error["param"], "hosted" in error["message"]) == ("tool_choice", True)


def test_a_forced_call_that_breaks_its_schema_fails_before_it_is_done(server):
    picky = TIDE | {"parameters": SCHEMA | {"not": {"properties": {"port": {"const": "A"}}}}}
    body = {"input": "Go", "tools": [picky], "tool_choice": "required"}
    server.says(call("tide", port="A"))
    assert "not" in server.refusal(PATH, **body)["message"]
    events = server.events(PATH, **body)
    assert [event["type"] for event in events[-2:]] == ["error", "response.failed"]
    assert all(event["type"] != "response.output_item.done" for event in events)
    with pytest.raises(openai.APIError, match="does not fit"):
        list(server.openai.responses.create(**body, stream=True))


def test_a_forced_custom_call_is_checked_against_its_grammar(server, respond):
    rules = 'start: line+\nline: "+" /(.*)/ LF -> added\n%import common.LF'
    tools = [PATCH | {"format": {"type": "grammar", "syntax": "lark", "definition": rules}}]
    server.says({"Good": call("patch", input="+é\n+\n"), "Bad": call("patch", input="+é")})
    assert respond(input="Good", tools=tools, tool_choice="required").output[0].input == "+é\n+\n"
    assert respond(input="Bad", tools=tools).output[0].input == "+é"
    with pytest.raises(openai.APIError, match="does not fit its grammar"):
        respond(input="Bad", tools=tools, tool_choice="required")


def test_loose_items_and_hints_change_nothing(server):
    plain = [
        {"role": "system", "content": "A\nB"},
        user("Hi"),
        {"role": "assistant", "content": "No."},
        user("Why?"),
    ]
    loose = [
        {"role": "system", "content": [{"type": "input_text", "text": "A"}, {"text": "B"}]},
        {
            "type": "message",
            "id": "msg_1",
            "status": None,
            **user([{"type": "text", "text": "Hi"}]),
        },
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "gAAA"},
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
        user("Why?"),
    ]
    hints = {"include": ["reasoning.encrypted_content"], "prompt_cache_key": "k", "store": False}
    hints |= {
        "service_tier": "flex",
        "text": {"verbosity": "low"},
        "reasoning": {"summary": "auto"},
    }
    server.chat(plain)
    server.openai.responses.create(input=loose, **hints)
    server.openai.responses.create(input=plain[1:], instructions="A\nB")
    assert server.prompts == [server.prompts[0]] * 3


def test_effort_none_turns_thinking_off(server):
    server.openai.responses.create(input="Hi", reasoning={"effort": "none"})
    assert server.prompts[0].endswith("<think></think>")


def test_a_call_that_was_cut_short_can_be_sent_back(server, respond):
    server.says(call("tide", port="A long name"))
    first = respond(input="Go", tools=[TIDE], max_output_tokens=48)
    [called] = first.output
    assert (first.status, first.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (called.status, called.arguments) == ("incomplete", '{"port": "A long')
    assert respond(input=[result(called)], previous_response_id=first.id).status == "completed"


def test_the_limit_on_output_is_an_upper_bound(server, respond):
    server.says("x" * 200)
    response = respond(input="y" * (MAX_LEN - 100), max_output_tokens=10**6)
    assert (response.status, response.usage.total_tokens) == ("incomplete", MAX_LEN)


@pytest.mark.parametrize("length", [MAX_LEN - 19, MAX_LEN, 2**18])
def test_overflow_in_the_form_that_makes_codex_compact(server, length):
    error = server.refusal(PATH, input="y" * length, max_output_tokens=5)
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    *_, failed = server.events(PATH, input="y" * length)
    assert failed["type"] == "response.failed"
    assert failed["response"]["error"]["code"] == "context_length_exceeded"


def test_truncation_drops_the_oldest_turns(server):
    turns = [
        {"role": role, "content": f"{role} {number} " + "y" * 500}
        for number in range(8)
        for role in ("user", "assistant")
    ]
    server.openai.responses.create(input=turns[:-1], instructions="Rules", truncation="auto")
    server.openai.responses.create(input=turns[-6:-1], instructions="Rules")
    cut, expected = server.prompts
    assert cut == expected


def test_stored_responses_are_private_to_a_key(server):
    mine, theirs = server.openai.responses, server.openai.with_options(api_key=OTHER_KEY).responses
    first = mine.create(input=RESULT, instructions="Only once")
    assert mine.retrieve(first.id) == first
    for attempt in (
        lambda: theirs.create(input="So", previous_response_id=first.id),
        lambda: theirs.create(input=[{"id": first.output[0].id}]),
        lambda: theirs.retrieve(first.id),
        lambda: theirs.delete(first.id),
        lambda: mine.retrieve(mine.create(input="So", store=False).id),
    ):
        with pytest.raises(openai.NotFoundError, match="was not found"):
            attempt()
    second = mine.create(input="So", previous_response_id=first.id)
    mine.delete(first.id)
    error = server.refusal(PATH, 404, input="So", previous_response_id=first.id, stream=True)
    assert error["code"] == "previous_response_not_found"
    mine.create(input="And", previous_response_id=second.id)
    assert (ANSWER in server.prompts[-1], "Only once" in server.prompts[-1]) == (True, False)


def test_a_full_store_takes_from_the_key_that_holds_most():
    stored = Stored([b"x" * 1000], [], b"")
    store = MemoryStore(4 * stored.size)

    async def fill():
        await store.put(1, "quiet", stored)
        for name in "abcdef":
            await store.put(0, name, stored)
            await store.get(0, "a")
        assert await store.get(1, "quiet")
        assert [name for name in "abcdef" if await store.get(0, name)] == ["a", "e", "f"]

    asyncio.run(fill())


def test_stored_items_count_against_the_limits_on_a_body(server):
    unread = {"type": "web_search_call", "action": "y" * (9 * 2**20)}
    first = server.openai.responses.create(input=[unread, user("Hi")])
    error = server.refusal(PATH, input=[unread, user("So")], previous_response_id=first.id)
    assert "over 16,384 items or 16 MiB" in error["message"]


def test_only_a_new_image_from_the_user_is_refused(server):
    assert "image" in server.refusal(PATH, input=[user([IMAGE])])["message"]
    called = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
    seen = {"type": "function_call_output", "call_id": "c", "output": [IMAGE]}
    server.openai.responses.create(input=[user([IMAGE]), user("Hi"), called, seen, user([IMAGE])])
    assert server.prompts[0].count("image is left out") == 3


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"input": []}, "input is missing"),
        ({"input": 3}, "input"),
        ({"input": [{"type": "x" * 5000}]}, "input.0: must be a message"),
        ({"input": [{"type": "function_call", "call_id": "c"}]}, "name"),
        ({"input": [user([{"type": ["input_text"]}])]}, "must be a part"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "name"),
        ({"tools": [{"type": "functon", "name": "f"}]}, "tools.0: must be a tool"),
        ({"tools": [TIDE], "tool_choice": {"type": "function", "name": "f"}}, "no function 'f'"),
        ({"tools": [{"type": "namespace", "name": n, "tools": MANY} for n in "ab"]}, "512 tools"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "schema"),
        ({"text": {"format": {"schema": SCHEMA}}}, "json_schema"),
        ({"background": True}, "background is not supported"),
        ({"conversation": "conv_1"}, "conversation is not supported"),
    ],
)
def test_bad_input(server, body, words):
    message = server.refusal(PATH, **{"input": "Hi"} | body)["message"]
    assert words in message
    assert len(message) < 300
