"""Bad input gets a clear refusal, and disturbs nobody."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest

from tailrace.api.admin.operations import UpdateWeights, WakeUp
from tailrace.api.openai.chat import ChatRequest
from tests.support import tiny

BAD_FIELDS = [
    ({"prompt": None}, "prompt"),
    ({"prompt": []}, "prompt"),
    ({"prompt": [[]]}, "prompt"),
    ({"prompt": 5}, "prompt"),
    ({"prompt": ["a", 1]}, "prompt"),
    ({"prompt": [True]}, "prompt"),
    ({"prompt": [1.5]}, "prompt"),
    ({"prompt": [-1]}, "prompt"),
    ({"prompt": [tiny.VOCAB]}, "prompt"),
    ({"prompt": [10**30]}, "prompt"),
    ({"prompt": [1] * 1025}, "prompt"),
    ({"prompt": "a" * 10**6}, "prompt"),
    ({"prompt": ["a"] * 33, "n": 32}, "n"),
    ({"max_tokens": -1}, "max_tokens"),
    ({"max_tokens": 1.5}, "max_tokens"),
    ({"max_tokens": 1023}, "max_tokens"),
    ({"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
    ({"temperature": -0.1}, "temperature"),
    ({"temperature": float("nan")}, "temperature"),
    ({"temperature": "hot"}, "temperature"),
    ({"repetition_penalty": float("inf")}, "repetition_penalty"),
    ({"repetition_penalty": 0}, "repetition_penalty"),
    ({"top_p": 1.1}, "top_p"),
    ({"top_k": -2}, "top_k"),
    ({"min_p": 2}, "min_p"),
    ({"typical_p": 0}, "typical_p"),
    ({"presence_penalty": 3}, "presence_penalty"),
    ({"seed": 2**64}, "seed"),
    ({"n": 0}, "n"),
    ({"n": 3, "best_of": 2}, "best_of"),
    ({"best_of": 2, "stream": True}, "best_of"),
    ({"logprobs": 21}, "logprobs"),
    ({"logit_bias": {"cat": 1}}, "logit_bias"),
    ({"logit_bias": {str(tiny.VOCAB): 1}}, "logit_bias"),
    ({"logit_bias": {"1": 101}}, "logit_bias"),
    ({"logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias"),
    ({"stop_token_ids": [1] * 1025}, "stop_token_ids"),
    ({"prompt": [1] * 1000, "n": 1000, "echo": True, "logprobs": 20}, None),
    ({"stop": ["a"] * 65}, "stop"),
    ({"stop": [""]}, "stop"),
    ({"stop_token_ids": [-1]}, "stop_token_ids"),
    ({"stop_token_ids": list(range(tiny.VOCAB)), "min_tokens": 1}, "stop_token_ids"),
    ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
    ({"suffix": "end"}, "suffix"),
    ({"use_beam_search": True}, "use_beam_search"),
    ({"prompt_logprobs": 21}, "prompt_logprobs"),
    ({"return_tokens_as_token_ids": "x"}, "return_tokens_as_token_ids"),
]


def post(server, content):
    return server.http.post("/v1/completions", content=content)


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert 0 < len(error["message"]) < 400
    return error


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("fields", "param"), BAD_FIELDS, ids=[param for _, param in BAD_FIELDS])
def test_a_bad_field_is_named(tiny_server, fields, param, stream):
    response = post(tiny_server, json.dumps({"prompt": "x", "stream": stream} | fields))
    assert refusal(response)["param"] == param


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": ', "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "\\ud800"}', "not valid JSON"),
        (b'{"prompt": "x", "seed": ' + b"9" * 5000 + b"}", "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"prompt": "x", "a": ' + b"[" * 64 + b"]" * 64 + b"}", "nested"),
        (b"[" * 10**6, "nested"),
    ],
    ids=range(8),
)
def test_a_bad_body_is_explained(tiny_server, content, cause):
    assert cause in refusal(post(tiny_server, content))["message"]


@pytest.mark.parametrize(
    ("schema", "body"),
    [
        (WakeUp, {"tags": ["x"] * 9}),
        (UpdateWeights, {"update_info": {"names": ["a"], "dtype_names": [], "shapes": [[-1] * 9]}}),
        (ChatRequest, {"messages": [{"role": "assistant", "tool_calls": [1] * 9}]}),
    ],
)
def test_a_list_of_bad_items_makes_one_error(schema, body):
    """One for each of two million took 2.5 GB."""
    with pytest.raises(pydantic.ValidationError) as raised:
        schema.model_validate(body)
    assert raised.value.error_count() == 1


def test_the_deepest_json_allowed_is_served(tiny_server):
    content = b'{"prompt": "x", "b": [], "a": ' + b"[" * 63 + b"]" * 63 + b"}"
    assert post(tiny_server, content).status_code == 200


def test_a_huge_body_is_refused_with_or_without_its_length(tiny_server):
    megabytes = [b" " * 2**20] * 17
    refusal(post(tiny_server, b"".join(megabytes)), 413)
    refusal(post(tiny_server, iter(megabytes)), 413)


def test_wrong_models_routes_and_methods(tiny_server):
    with pytest.raises(openai.NotFoundError) as raised:
        tiny_server.openai.completions.create(model="other", prompt="x")
    assert raised.value.code == "model_not_found"
    assert "'/completions'" in refusal(tiny_server.http.post("/completions"), 404)["message"]
    assert "takes POST" in refusal(tiny_server.http.get("/v1/completions"), 405)["message"]


def test_bad_requests_leave_a_running_one_alone(tiny_server):
    body = {"prompt": "x", "seed": 1, "max_tokens": 600, "ignore_eos": True, "logprobs": 1}
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(tiny_server.choice, **body)
        for fields, _ in BAD_FIELDS:
            refusal(post(tiny_server, json.dumps({"prompt": "x"} | fields)))
        assert running.result() == tiny_server.choice(**body)
    assert "Traceback" not in tiny_server.log
