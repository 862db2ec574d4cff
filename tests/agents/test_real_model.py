"""With a real worker, both APIs are chat in other words: tokens, cache, traces and recovery."""

import json
import os
import secrets

import jsonschema
import pytest

from tests.agents.support import OTHER_KEY, SCHEMA, AgentServer, save_model
from tests.deploy.collector import Collector, attributes
from tests.support.server import read_events, suspended, wait_until

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
SAMPLING = {"seed": 7, "temperature": 0.9, "top_k": 50, "ignore_eos": True}
both = pytest.mark.parametrize("path", [RESPONSES, MESSAGES])


@pytest.fixture(scope="module")
def collector():
    return Collector()


@pytest.fixture(scope="module")
def real(tmp_path_factory, collector):
    folder = save_model(tmp_path_factory.mktemp("agents"))
    with collector.over_http() as endpoint:
        variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_BSP_SCHEDULE_DELAY": "20"}
        flags = "--max-num-seqs", 1, "--max-waiting-requests", 0
        with AgentServer(folder, *flags, env=os.environ | variables) as server:
            yield server
            assert "Traceback" not in server.log


def asking(path, text, tokens):
    if path == RESPONSES:
        return SAMPLING | {"input": text, "max_output_tokens": tokens}
    return SAMPLING | {"messages": [{"role": "user", "content": text}], "max_tokens": tokens}


def streamed_text(events):
    deltas = (event.get("delta", "") for event in events)
    return "".join(d if isinstance(d, str) else d.get("text", "") for d in deltas)


def test_one_conversation_gives_the_same_tokens_through_all_three(real):
    function = {"name": "tide", "description": "Tides.", "parameters": SCHEMA}
    question, port = {"role": "user", "content": "When?"}, {"port": "Oslo"}
    called = {"name": "tide", "arguments": json.dumps(port)}
    chat = real.chat(
        [
            {"role": "system", "content": "Be brief."},
            question,
            {"role": "assistant", "reasoning": "Hm", "content": "Wait."}
            | {"tool_calls": [{"id": "a", "function": called}]},
            {"role": "tool", "tool_call_id": "a", "content": "Six"},
        ],
        tools=[{"type": "function", "function": function}],
        **SAMPLING | {"max_tokens": 30, "logprobs": True, "top_logprobs": 2},
    )
    response = real.openai.responses.create(
        instructions="Be brief.",
        input=[
            question,
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
            {"role": "assistant", "content": "Wait."},
            {"type": "function_call", "call_id": "a", **called},
            {"type": "function_call_output", "call_id": "a", "output": "Six"},
        ],
        tools=[{"type": "function", **function}],
        max_output_tokens=30,
        top_logprobs=2,
        extra_body=SAMPLING,
    )
    said = [
        {"type": "thinking", "thinking": "Hm", "signature": ""},
        {"type": "text", "text": "Wait."},
        {"type": "tool_use", "id": "a", "name": "tide", "input": port},
    ]
    result = {"type": "tool_result", "tool_use_id": "a", "content": "Six"}
    message = real.anthropic.messages.create(
        model=real.name,
        system="Be brief.",
        messages=[
            question,
            {"role": "assistant", "content": said},
            {"role": "user", "content": [result]},
        ],
        tools=[{"name": "tide", "description": "Tides.", "input_schema": SCHEMA}],
        max_tokens=30,
        extra_body=SAMPLING,
    )
    assert len(chat["message"]["content"]) > 10
    assert chat["message"]["content"] == response.output_text == message.content[0].text
    assert response.output[0].content[0].to_dict()["logprobs"] == chat["logprobs"]["content"]


@both
def test_a_format_is_enforced(real, path):
    schema = {"properties": {"tide": {"enum": ["ebb", "flood"]}}, "required": ["tide"]}
    schema |= {"type": "object", "additionalProperties": False}
    format = {"format": {"type": "json_schema", "schema": schema}}
    body = asking(path, "Hi", 60) | {"text" if path == RESPONSES else "output_config": format}
    body |= {"ignore_eos": False, "chat_template_kwargs": {"enable_thinking": False}}
    jsonschema.validate(json.loads(streamed_text(real.events(path, **body))), schema)


@both
def test_a_budget_ends_the_thought(real, path):
    budget = {"thinking": {"type": "enabled", "budget_tokens": 5}}
    body = asking(path, "Hi", 20) | ({"thinking_token_budget": 5} if path == RESPONSES else budget)
    body["chat_template_kwargs"] = {"opens_thought": True}
    reply = real.http.post(path, json=body).json()
    thought, answer = reply.get("output") or reply["content"]
    assert 0 < len(thought.get("thinking") or thought["content"][0]["text"]) <= 5
    assert answer["type"] in ("message", "text")


def test_a_custom_tool_is_held_to_its_regex(real):
    format = {"type": "grammar", "syntax": "regex", "definition": "ebb|flood"}
    response = real.openai.responses.create(
        input="Hi",
        tools=[{"type": "custom", "name": "say", "format": format}],
        tool_choice={"type": "custom", "name": "say"},
        reasoning={"effort": "none"},
    )
    assert response.output[0].input in ("ebb", "flood")


@both
def test_keys_share_no_cache_and_requests_are_counted_and_traced(real, collector, path):
    body, trace_id = asking(path, path * 10, 3), secrets.token_hex(16)

    def cached(**headers):
        usage = real.http.post(path, json=body, headers=headers).json()["usage"]
        return usage.get("cache_read_input_tokens") or usage.get("input_tokens_details", {}).get(
            "cached_tokens", 0
        )

    before = real.metric("generation_tokens_total")
    assert cached() == cached(Authorization=f"Bearer {OTHER_KEY}") == 0
    assert (hit := cached(traceparent=f"00-{trace_id}-{'1' * 16}-01")) > 100
    assert real.metric("generation_tokens_total") == before + 9
    wait_until(lambda: len(collector.trace(trace_id)) == 5)
    [span] = (span for span in collector.trace(trace_id) if span.name == f"chat {real.name}")
    assert attributes(span)["gen_ai.usage.cache_read.input_tokens"] == hit


@both
def test_a_stream_outlives_its_worker_and_a_full_queue_is_refused(real, path):
    body = asking(path, "Hi", 60)
    expected = streamed_text(real.events(path, **body))
    [worker], restarts = real.workers, real.metric("worker_restarts_total")
    with suspended(worker), real.http.stream("POST", path, json=body | {"stream": True}) as reply:
        real.advance([worker], tokens=10)
        assert real.refusal(path, 429, **asking(path, "So", 1))["type"] == "rate_limit_error"
        worker.kill()
        assert streamed_text(read_events(reply)) == expected
    assert real.metric("worker_restarts_total") == restarts + 1
