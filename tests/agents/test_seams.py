"""Rules that hold on every API alike."""

import pytest

from tests.agents.support import KEY, MODEL, OTHER_KEY, SCHEMA, call

HI = [{"role": "user", "content": "Hi"}]
CHAT, RESPONSES, MESSAGES, TGI = (
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/generate",
)
CALLS = [{"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f"}}]}]


def body(path, text="Hi", /, **fields):
    messages = [{"role": "user", "content": text}]
    own = {RESPONSES: {"input": text}, TGI: {"inputs": text}}
    return own.get(path, {"messages": messages, "max_tokens": 8}) | fields


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        (CHAT, {"max_output_tokens": 3}, "max_output_tokens"),
        (CHAT, {"system": "Be brief."}, "system"),
        (CHAT, {"tools": [{"function": {"name": "f", "input_schema": SCHEMA}}]}, "input_schema"),
        (RESPONSES, {"n": 2}, "n"),
        (RESPONSES, {"guided_regex": "a"}, "guided_regex"),
        (RESPONSES, {"input": HI + CALLS}, "tool_calls"),
        (
            RESPONSES,
            {"text": {"format": {"type": "json_object", "json_schema": SCHEMA}}},
            "json_schema",
        ),
        (MESSAGES, {"chat_template": "{{ 1 }}"}, "chat_template"),
        (MESSAGES, {"parallel_tool_calls": False}, "parallel_tool_calls"),
        (MESSAGES, {"tools": [{"name": "f", "parameters": SCHEMA}]}, "parameters"),
        (MESSAGES, {"messages": HI + CALLS}, "tool_calls"),
        (TGI, {"parameters": {"num_beams": 4}}, "num_beams"),
        (TGI, {"max_new_tokens": 3}, "max_new_tokens"),
    ],
)
def test_another_apis_field_is_not_passed_over(server, path, fields, name):
    status = 422 if path == TGI else 400
    assert f"{name} is not supported" in str(server.refusal(path, status, **body(path, **fields)))


def test_a_field_that_asks_for_the_usual_is_taken(server):
    usual = {"n": 1, "num_beams": 1, "min_p": 0.0, "presence_penalty": 0}
    assert server.http.post(TGI, json=body(TGI, parameters=usual)).status_code == 200
    assert server.http.post(RESPONSES, json=body(RESPONSES, n=1)).status_code == 200


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_chats_sampling_fields_work_on_each(server, path):
    server.says("QJZ")
    reply = server.http.post(path, json=body(path, stop_token_ids=[server_id(server, "Z")])).text
    assert '"QJ"' in reply


def server_id(server, text):
    asked = {"prompt": text, "add_special_tokens": False}
    return server.http.post("/tokenize", json=asked).json()["tokens"][0]


def test_no_key_reuses_anothers_prefix_on_any_api(server):
    def cached(path, key, text):
        headers = {"Authorization": f"Bearer {key}"}
        usage = server.http.post(path, json=body(path, text), headers=headers).json()["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        return details["cached_tokens"] if details else usage["cache_read_input_tokens"]

    server.says("Yes")
    for path, other in (CHAT, RESPONSES), (RESPONSES, MESSAGES), (MESSAGES, CHAT):
        text = f"{path} " * 20
        assert cached(path, KEY, text) < 32 < cached(other, KEY, text)
        assert cached(other, OTHER_KEY, text) < 32


def test_either_header_carries_the_key(server):
    assert [model.id for model in server.anthropic.models.list()] == [MODEL]
    stale = {"x-api-key": "stale"}
    assert server.http.post(MESSAGES, json=body(MESSAGES), headers=stale).status_code == 200
    neither = stale | {"Authorization": "Bearer stale"}
    assert server.http.post(MESSAGES, json=body(MESSAGES), headers=neither).status_code == 401


@pytest.mark.parametrize("names", [["tide"], ["tide", "wind"]])
@pytest.mark.parametrize("max_tokens", [1, 3, 30])
def test_a_forced_call_that_is_cut_off_early_is_not_text(server, names, max_tokens):
    server.says(call("tide", port="Oslo"))
    tools = [{"function": {"name": name, "parameters": SCHEMA}} for name in names]
    asked = body(CHAT, tools=tools, tool_choice="required", max_tokens=max_tokens)
    [choice] = server.http.post(CHAT, json=asked).json()["choices"]
    message = choice["message"]
    assert (choice["finish_reason"], message["content"] or None) == ("length", None)
    if len(names) == 1:
        assert message["tool_calls"][0]["function"] == {"name": "tide", "arguments": ""}
    again = asked | {"messages": [*HI, message, *HI]}
    assert server.http.post(CHAT, json=again).status_code == 200
