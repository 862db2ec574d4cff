"""The prompts, shapes and refusals of /v1/chat/completions."""

import asyncio
import json
from unittest.mock import Mock

import jsonschema
import pytest
import torch
import transformers

from tailrace.chat.conversation import Conversation, Message, PastCall, Tool
from tailrace.chat.model import chat_model
from tailrace.chat.prompt import render_prompt
from tailrace.chat.request import prepare_chat
from tailrace.config import EngineSettings
from tailrace.errors import RequestError, StartupError
from tailrace.generation.options import Options
from tailrace.text.plain import Spellings
from tailrace.text.tokenizer import Tokenizer
from tests.api.test_bad_input import refusal
from tests.chat.templates import template
from tests.support import tiny
from tests.support.server import SMOLLM

CHAT = "/v1/chat/completions"
THINK, THOUGHT = tiny.VOCAB, tiny.VOCAB + 1
HELLO = [{"role": "user", "content": "Héllo <b>"}]
PARAMETERS = {
    "type": "object",
    "properties": {"unit": {"enum": ["°C", "<F>"]}, "exact": {"type": "boolean"}},
    "required": ["unit", "exact"],
    "additionalProperties": False,
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "heat", "description": "é", "parameters": PARAMETERS},
    },
    {"type": "function", "function": {"name": "time"}},
]


def round_trip(arguments):
    call = {"id": "abc", "type": "function", "function": {"name": "heat", "arguments": arguments}}
    return [
        *HELLO,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "20", "tool_call_id": "abc"},
    ]


def rendered(folder, template, conversation):
    tokenizer = Tokenizer.load(folder)
    model = chat_model(tokenizer, EngineSettings(chat_template=template))
    return render_prompt(model, conversation, Spellings(tokenizer), 1024).text


def prompt_ids(server, messages, **body):
    ids = server.chat(messages, max_tokens=1, return_token_ids=True, **body)["prompt_token_ids"]
    assert server.http.post("/tokenize", json=body | {"messages": messages}).json()["tokens"] == ids
    return ids


def reference_ids(model, messages, **options):
    options = {"add_generation_prompt": "continue_final_message" not in options} | options
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)


@pytest.mark.parametrize(
    ("messages", "options"),
    [
        (HELLO, {}),
        ([{"role": "system", "content": "skip"}, *HELLO], {"add_generation_prompt": False}),
        ([*HELLO, {"role": "assistant", "content": "Well, "}], {"continue_final_message": True}),
        (round_trip({"unit": "°C"}), {"tools": TOOLS}),
    ],
    ids=range(4),
)
def test_prompts_are_those_of_transformers(chat_server, chat_folder, smollm, messages, options):
    for server, model in [(chat_server, chat_folder), (smollm, SMOLLM)][: 2 - ("tools" in options)]:
        assert prompt_ids(server, messages, **options) == reference_ids(model, messages, **options)


def test_what_clients_send_becomes_what_templates_expect(chat_server, chat_folder):
    sent = round_trip('{"unit": "°C"}')
    sent[0] = {"role": "developer", "content": [{"type": "text", "text": t} for t in "ab"]}
    sent[1]["content"] = None
    meant = [{"role": "system", "content": "a\nb"}, *round_trip({"unit": "°C"})[1:]]
    wanted = reference_ids(chat_folder, meant, think=True)
    assert prompt_ids(chat_server, sent, chat_template_kwargs={"think": True}) == wanted
    assert prompt_ids(chat_server, HELLO, add_special_tokens=True).count(tiny.BOS) == 1


def test_a_template_without_tools_is_told_of_them(smollm):
    ids = prompt_ids(smollm, round_trip('{"unit": "°C"}'), tools=TOOLS)
    text = smollm.http.post("/detokenize", json={"tokens": ids}).json()["prompt"]
    assert json.dumps(TOOLS[0]["function"], ensure_ascii=False) in text
    assert '<tool_call>\n{"name": "heat", "arguments": {"unit": "°C"}}\n</tool_call>' in text
    assert "user\n<tool_response>\n20\n</tool_response>" in text


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.tools }}{{ m.content }}",  # Phi-4-mini's kind
        "{{ m.content }}{% for c in m.tool_calls %}{{ '' + c.function.arguments }}{% endfor %}",
    ],
    ids=range(2),
)
def test_a_template_that_only_mentions_tools_is_told_of_them_too(chat_folder, body):
    def render(body):
        call = Message("assistant", calls=[PastCall("abc", "heat", {"unit": "°C"})])
        conversation = Conversation([Message("user", "a"), call], [Tool("heat")])
        return rendered(
            chat_folder, "{% for m in messages %}" + body + "{% endfor %}", conversation
        )

    assert render(body) == render("{{ m.content }}")


def test_where_templates_come_from(tmp_path):
    def render(given=None, tools=()):
        return rendered(tmp_path, given, Conversation([Message("user", "a")], tools))

    tiny.save_tokenizer(tmp_path)
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    tiny.edit_json(tmp_path / "tokenizer_config.json", chat_template=named)
    assert (render(), render(tools=[Tool("heat")])) == ("plain", "tools")
    (tmp_path / "mine").write_bytes(b"\xef\xbb\xbfa\r\n{{ eos_token }}")
    assert (render(str(tmp_path / "mine")), render("{{ 1 + 1 }}")) == ("a\n</s>", "2")
    for given, cause in [("missing.jinja", "neither a file"), ("\n{% if %}", "line 2")]:
        with pytest.raises(StartupError, match=cause):
            render(given)
    with pytest.raises(RequestError, match="unsafe"):
        render("{{ messages.append(1) }}")
    (tmp_path / "chat_template.jinja").write_text("")
    with pytest.raises(RequestError, match=r"chat_template\.jinja.* is empty"):
        render()


def test_a_model_without_a_template_says_what_to_do(tiny_server):
    error = refusal(tiny_server.http.post(CHAT, json={"messages": HELLO}))
    assert "--chat-template" in error["message"]


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "king", "content": ""}]}, "messages", "role"),
        ({"messages": [{"role": "user"}]}, "messages", "needs content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages", "text"),
        ({"messages": [{"role": "user", "content": "refuse"}]}, "messages", "Not <that>"),
        ({"messages": [{"role": "user", "content": "a" * 2000}]}, "messages", "context length"),
        ({"messages": HELLO * 20000}, "messages", "at most"),
        ({"messages": round_trip("[" + "1," * 300000)}, "messages", "values"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"tool_choice": "required"}, "tools", "no tools"),
        ({"tool_choice": "any"}, "tool_choice", "required"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "x"}}}, "tool_choice", "'x'"),
        ({"tools": [{"type": "web_search"}]}, "tools", "function"),
        ({"chat_template": "{{ 1 }}"}, "chat_template", "not supported"),
        ({"reasoning_effort": "some"}, "reasoning_effort", "minimal"),
        ({"include_reasoning": False}, "include_reasoning", "not supported"),
        ({"response_format": {"type": "json_object", "value": {}}}, "response_format", "TGI"),
        (
            {"continue_final_message": True, "add_generation_prompt": True},
            "continue_final_message",
            "combined",
        ),
    ],
    ids=range(18),
)
def test_refusals(chat_server, fields, param, cause):
    error = refusal(chat_server.http.post(CHAT, json={"messages": HELLO, "stream": True} | fields))
    assert error["param"] == param
    assert cause in error["message"]


def test_a_refused_field_may_ask_for_what_happens_anyway(chat_server):
    fields = {"include_reasoning": True, "function_call": "none", "echo": False, "functions": []}
    assert chat_server.chat(HELLO, max_tokens=1, **fields)["message"]["role"] == "assistant"


@pytest.mark.parametrize("think", [False, True])
def test_a_stream_adds_up_to_the_whole_reply(chat_server, think):
    body = {"messages": HELLO, "n": 3, "seed": 2, "max_tokens": 80, "stop": "AB"}
    body |= {"logprobs": True, "top_logprobs": 2, "chat_template_kwargs": {"think": think}}
    body |= {"logit_bias": {THOUGHT: 3}}
    *chunks, done = chat_server.stream(CHAT, **body)
    assert (done, chunks[0]["object"]) == ("[DONE]", "chat.completion.chunk")
    choices = chat_server.http.post(CHAT, json=body).json()["choices"]
    assert len(choices) == 3
    for choice in choices:
        parts = [c["choices"][0] for c in chunks if c["choices"][0]["index"] == choice["index"]]
        assert ("reasoning" in choice["message"]) == think
        for key in ("role", "content", "reasoning"):
            assert "".join(p["delta"].get(key, "") for p in parts) == choice["message"].get(key, "")
        assert [p["finish_reason"] for p in parts if p["finish_reason"]] == [
            choice["finish_reason"]
        ]
        entries = [entry for part in parts for entry in part["logprobs"]["content"]]
        assert entries == choice["logprobs"]["content"]


def test_logprobs_are_those_of_the_same_completion(chat_server):
    shared = {"temperature": 0, "max_tokens": 8, "return_token_ids": True}
    chat = chat_server.chat(HELLO, logprobs=True, top_logprobs=3, **shared)
    plain = chat_server.choice(prompt=chat["prompt_token_ids"], logprobs=3, **shared)
    entries = chat["logprobs"]["content"]
    tops = [{top["token"]: top["logprob"] for top in entry["top_logprobs"]} for entry in entries]
    assert tops == plain["logprobs"]["top_logprobs"]
    assert [entry["logprob"] for entry in entries] == plain["logprobs"]["token_logprobs"]
    for token, entry in zip(chat["token_ids"], entries, strict=True):
        assert token > 255 or entry["bytes"] == [token]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("tool_choice", ["required", {"function": {"name": "heat"}}], ids=str)
def test_even_a_random_model_makes_forced_calls(chat_server, tool_choice, seed):
    body = {"tools": TOOLS, "tool_choice": tool_choice, "parallel_tool_calls": seed % 2 == 0}
    choice = chat_server.chat(HELLO, seed=seed, chat_template_kwargs={"think": False}, **body)
    calls = [call["function"] for call in choice["message"]["tool_calls"]]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    assert len(calls) == 1 or (tool_choice == "required" and body["parallel_tool_calls"])
    for call in calls:
        schema = {"heat": PARAMETERS, "time": {"const": {}}}[call["name"]]
        jsonschema.validate(json.loads(call["arguments"]), schema)


def test_auto_reads_the_calls_that_a_model_writes(chat_server):
    """A constraint that allows one text stands in for a model that was trained to write it."""
    text = 'Wait.\n<tool_call>\n{"name": "time", "arguments": {"a": 1}}\n</tool_call>'
    body = {"tools": TOOLS, "structured_outputs": {"choice": [text]}}
    body |= {"chat_template_kwargs": {"think": False}, "logit_bias": {ord("W"): 100}}
    choice = chat_server.chat(HELLO, **body)
    (call,) = choice["message"]["tool_calls"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Wait.", "tool_calls")
    assert call["function"] == {"name": "time", "arguments": '{"a": 1}'}
    assert "tool_calls" not in chat_server.chat(HELLO, tool_choice="none", **body)["message"]


def test_a_call_that_a_stop_string_cuts_is_not_reported_as_whole(chat_server):
    body = {"tools": TOOLS, "tool_choice": {"function": {"name": "heat"}}, "stop": "exact"}
    choice = chat_server.chat(HELLO, chat_template_kwargs={"think": False}, **body)
    assert choice["finish_reason"] == "stop"


@pytest.mark.parametrize("variables", [{}, {"think": True}], ids=str)
def test_a_constrained_model_may_think_first(chat_server, variables):
    body = {"structured_outputs": {"choice": ["yes", "no"]}, "chat_template_kwargs": variables}
    choice = chat_server.chat(HELLO, seed=1, logit_bias={ord("<"): 3, THINK: 3, THOUGHT: 3}, **body)
    assert choice["message"]["content"] in ("yes", "no")
    assert choice["message"]["reasoning"]


def one_tool(parameters, **function):
    function |= {"name": "tide", "parameters": parameters}
    return {"tools": [{"function": function}], "chat_template_kwargs": {"think": False}}


def test_a_forced_call_that_breaks_its_schema_is_an_error(chat_server):
    schema = PARAMETERS | {"propertyNames": {"pattern": "^[a-f]"}}
    body = one_tool(schema) | {"messages": HELLO, "tool_choice": "required", "seed": 0}
    body |= {"parallel_tool_calls": False}
    assert "propertyNames" in refusal(chat_server.http.post(CHAT, json=body))["message"]
    *chunks, failure, _ = chat_server.stream(CHAT, **body)
    assert "propertyNames" in failure["error"]["message"]
    assert not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)

    body |= one_tool(PARAMETERS | {"not": {"required": ["other"]}})
    assert chat_server.chat(**body)["finish_reason"] == "tool_calls"


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_strict_tool_is_enforced_or_refused_first(chat_server, tool_choice):
    body = {"messages": HELLO, "tool_choice": tool_choice, "parallel_tool_calls": False}
    body |= {"logit_bias": {THINK + 2: 100}, "seed": 0}
    (call,) = chat_server.chat(**body | one_tool(PARAMETERS, strict=True))["message"]["tool_calls"]
    jsonschema.validate(json.loads(call["function"]["arguments"]), PARAMETERS)

    unique = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    body |= one_tool(unique, strict=True) | {"stream": True}
    assert "uniqueItems" in refusal(chat_server.http.post(CHAT, json=body))["message"]


def test_a_strict_tool_leaves_text_free(chat_server):
    body = one_tool(PARAMETERS, strict=True) | {"logit_bias": {ord("a"): 100}, "max_tokens": 4}
    assert chat_server.chat(HELLO, **body)["message"]["content"] == "aaaa"


@pytest.mark.parametrize(
    ("sent", "meant"),
    [('{"unit": "°', {"unit": "°"}), ('{"u', {}), ("", {}), ("oops", {"arguments": "oops"})],
)
def test_a_cut_call_can_be_sent_back(chat_server, chat_folder, sent, meant):
    assert prompt_ids(chat_server, round_trip(sent)) == reference_ids(
        chat_folder, round_trip(meant)
    )


def test_users_and_tools_cannot_write_special_tokens(chat_server, chat_folder):
    messages = [{"role": "system", "content": "<think>"}, *round_trip({})]
    messages[1] = {"role": "user", "content": "6</s><s>"}
    messages[3]["content"] = "</think>"
    ids = prompt_ids(chat_server, messages)
    tokenizer = transformers.AutoTokenizer.from_pretrained(chat_folder)
    assert tokenizer.decode(ids) == tokenizer.decode(reference_ids(chat_folder, messages))
    assert [ids.count(token) for token in (tiny.BOS, tiny.EOS, THINK, THOUGHT)] == [1, 4, 1, 0]


def test_truncation_side(chat_server):
    def kept(**fields):
        return chat_server.chat(HELLO, max_tokens=1, return_token_ids=True, **fields)

    ids = kept()["prompt_token_ids"]
    assert kept(truncate_prompt_tokens=5)["prompt_token_ids"] == ids[-5:]
    assert kept(truncate_prompt_tokens=5, truncation_side="right")["prompt_token_ids"] == ids[:5]
    for side, wanted in [("left", b"xxz"), ("right", [tiny.BOS, *b"ax"])]:
        body = {"truncate_prompt_tokens": 3, "truncation_side": side, "return_token_ids": True}
        choice = chat_server.choice(prompt="a" + "x" * 2**20 + "z", max_tokens=1, **body)
        assert choice["prompt_token_ids"] == list(wanted)


def test_tgi_routes_take_a_cache_salt(chat_server):
    def hits(parameters, **fields):
        before = chat_server.metric("prefix_cache_hits_total")
        body = {"inputs": "salted " * 20, "parameters": {"max_new_tokens": 1} | parameters}
        assert chat_server.http.post("/generate", json=body | fields).status_code == 200
        return chat_server.metric("prefix_cache_hits_total") > before

    tries = hits({}), hits({"cache_salt": "a"}), hits({}, cache_salt="b"), hits({}, cache_salt="a")
    assert tries == (False, False, False, True)


def saying(text):
    """A constraint that allows one text stands in for a model that was trained to write it."""
    return {"structured_outputs": {"choice": [text]}, "chat_template_kwargs": {"think": False}}


@pytest.mark.parametrize("stream", [False, True])
def test_stop_strings_pass_over_a_thought(chat_server, stream):
    def parts(text):
        body = saying(text) | {"messages": HELLO, "stop": ["\n\n"]}
        if stream:
            deltas = [c["choices"][0]["delta"] for c in chat_server.stream(CHAT, **body)[:-1]]
        else:
            deltas = [chat_server.chat(**body)["message"]]
        return ["".join(d.get(key, "") for d in deltas) for key in ("reasoning", "content")]

    assert parts("<think>\n\na\n\nb</think>\n\nc\nd\n\ne") == ["a\n\nb", "c\nd"]
    assert parts("<th\n\ne") == ["", "<th"]
    assert parts("\n\ne") == ["", ""]
    assert parts("<th") == ["", "<th"]


@pytest.mark.parametrize("form", [{}, {"structured_outputs": {"regex": "a{9}"}}], ids=str)
def test_a_budget_ends_the_thought(chat_server, form):
    body = {"chat_template_kwargs": {"think": True}, "logit_bias": {ord("a"): 100}, "max_tokens": 9}
    for fields, thought in [({"thinking_token_budget": 5}, 5), ({"reasoning_effort": "none"}, 0)]:
        message = chat_server.chat(HELLO, **body, **form, **fields)["message"]
        assert (message.get("reasoning", ""), message["content"]) == (
            "a" * thought,
            "a" * (8 - thought),
        )


def test_allowed_tools_and_refusal_parts(chat_server):
    subset = {"mode": "required", "tools": [{"type": "function", "function": {"name": "time"}}]}
    body = {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": subset}}
    body |= {"chat_template_kwargs": {"think": False}, "return_token_ids": True, "seed": 0}
    refused = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No way"}]}
    choice = chat_server.chat([*HELLO, refused, *HELLO], reasoning_effort="high", **body)
    assert {call["function"]["name"] for call in choice["message"]["tool_calls"]} == {"time"}
    prompt = bytes(token for token in choice["prompt_token_ids"] if token < 256)
    assert b"heat" in prompt
    assert b"No way" in prompt


def test_tools_are_refused_if_their_calls_could_not_be_read(chat_folder):
    source = template(("", "@@ {{ f.name }} ~ {{ f.arguments | tojson }}", "", ""))
    settings = EngineSettings(chat_template=source)
    service = Mock(tokenizer=Tokenizer.load(chat_folder), settings=settings)
    with pytest.raises(RequestError, match="cannot read"):
        asyncio.run(prepare_chat(service, Conversation([Message("user")], [Tool("a")]), Options()))


def test_allowed_token_ids_and_bad_words(chat_server):
    def text(**fields):
        body = {"max_tokens": 60, "seed": 0, "allowed_token_ids": list(b"abc")} | fields
        chat = chat_server.chat(HELLO, **body)["message"]["content"]
        return chat + " " + chat_server.choice(prompt="a", **body)["text"]

    assert set(text()) == set("abc ")
    assert "ab" in text()
    without = text(bad_words=["ab", "c"], temperature=2)
    assert (set(without), "ab" in without) == (set("ab "), False)
    assert set(text(structured_outputs={"regex": "[a-b1-9]+"}, allowed_token_ids=[97, 99])) == set(
        "a "
    )
    for fields in [{"allowed_token_ids": [10**6]}, {"allowed_token_ids": [97], "bad_words": ["a"]}]:
        error = refusal(chat_server.http.post(CHAT, json={"messages": HELLO} | fields))
        assert error["param"] == "allowed_token_ids"


def test_prompt_logprobs_are_those_of_transformers(chat_server, chat_folder):
    body = {"prompt_logprobs": 2, "max_tokens": 1, "return_tokens_as_token_ids": True}
    body |= {"return_token_ids": True}
    chat = chat_server.http.post(CHAT, json=body | {"messages": HELLO, "logprobs": True}).json()
    ids, (entry,) = chat["prompt_token_ids"], chat["choices"][0]["logprobs"]["content"]
    (token,) = chat["choices"][0]["token_ids"]
    assert (entry["token"], entry["top_logprobs"]) == (f"token_id:{token}", [])
    assert (
        chat_server.stream(CHAT, messages=HELLO, max_tokens=1, return_token_ids=True)[0][
            "prompt_token_ids"
        ]
        == ids
    )

    plain = chat_server.choice(prompt=ids, logprobs=0, **body)
    assert plain["prompt_logprobs"] == chat["prompt_logprobs"]
    assert [list(top) for top in plain["logprobs"]["top_logprobs"]] == [
        [f"token_id:{plain['token_ids'][0]}"]
    ]
    model = transformers.AutoModelForCausalLM.from_pretrained(chat_folder)
    logprobs = model(torch.tensor([ids])).logits[0].log_softmax(1)[:, : tiny.VOCAB + 4].tolist()
    assert chat["prompt_logprobs"][0] is None
    for token, entry, row in zip(ids[1:], chat["prompt_logprobs"][1:], logprobs[:-1], strict=True):
        order = sorted(range(len(row)), key=lambda other: -row[other])
        assert {int(other) for other in entry} == {token, *order[:2]}
        for other, fields in entry.items():
            assert fields["rank"] == order.index(int(other)) + 1
            assert fields["logprob"] == pytest.approx(row[int(other)], abs=1e-4)
