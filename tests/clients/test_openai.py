"""OpenAI's own client, with nothing changed but the URL."""

import json
from typing import Literal

import openai
import pydantic
import pytest

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Oslo", "Lima"]
    is_capital: bool


WEATHER = openai.pydantic_function_tool(Place, name="weather", description="Today's weather.")


@pytest.fixture
def greedy(smollm):
    return {"model": smollm.name, "temperature": 0, "max_completion_tokens": 64}


def test_chat_whole_and_streamed(smollm, greedy):
    chat = smollm.openai.chat.completions
    whole = chat.create(messages=QUESTION, logprobs=True, top_logprobs=2, **greedy)
    (choice,) = whole.choices
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert "Paris" in choice.message.content
    assert len(choice.logprobs.content) == whole.usage.completion_tokens

    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = chat.create(messages=QUESTION, **options, **greedy)
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content
    )
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_parse(smollm, greedy):
    reply = smollm.openai.chat.completions.parse(messages=QUESTION, response_format=Place, **greedy)
    assert reply.choices[0].message.parsed.city == "Paris"


@pytest.mark.parametrize(
    "tool_choice",
    ["required", {"type": "function", "function": {"name": "weather"}}],
    ids=["required", "named"],
)
def test_a_tool_round_trip(smollm, greedy, tool_choice):
    chat = smollm.openai.chat.completions
    messages = [{"role": "user", "content": "How warm is it in Oslo?"}]
    body = greedy | {"tools": [WEATHER], "tool_choice": tool_choice, "parallel_tool_calls": False}
    with chat.stream(messages=messages, **body) as stream:
        deltas = [
            e.arguments_delta for e in stream if e.type == "tool_calls.function.arguments.delta"
        ]
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert call.function.parsed_arguments == Place(**json.loads("".join(deltas)))
    assert len(deltas) > 1

    message = chat.create(messages=messages, **body).choices[0].message
    assert message.tool_calls[0].function.arguments == call.function.arguments
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "23 degrees"}
    answer = chat.create(
        messages=[*messages, message, result], **greedy | {"max_completion_tokens": 24}
    )
    assert "23" in answer.choices[0].message.content


def test_typed_errors(smollm, greedy):
    chat = smollm.openai.chat.completions
    with pytest.raises(openai.NotFoundError):
        chat.create(model="other", messages=QUESTION)
    with pytest.raises(openai.BadRequestError) as raised:
        chat.create(model=smollm.name, messages=QUESTION, max_tokens=10**6, stream=True)
    assert raised.value.code == "context_length_exceeded"
    with pytest.raises(openai.LengthFinishReasonError):
        chat.parse(model=smollm.name, messages=QUESTION, response_format=Place, max_tokens=2)
