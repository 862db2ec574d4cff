"""Programs written for TGI: huggingface_hub's client, and the routes' exact shapes."""

import json

import jsonschema
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import BadRequestError, ValidationError

from tests.support import tiny
from tests.support.server import read_events

PROMPT = "The capital of France is"


@pytest.fixture
def client(smollm):
    return InferenceClient(smollm.url)


def generate(server, inputs="x", **parameters):
    response = server.http.post("/generate", json={"inputs": inputs, "parameters": parameters})
    assert response.status_code == 200, response.text
    return response.json()


def stream(server, inputs="x", **parameters):
    body = {"inputs": inputs, "parameters": parameters}
    with server.http.stream("POST", "/generate_stream", json=body) as response:
        return list(read_events(response))


def test_details_agree_with_completions(client, smollm):
    wanted = smollm.choice(prompt=PROMPT, temperature=0, max_tokens=4, echo=True, logprobs=0)
    output = client.text_generation(
        PROMPT, max_new_tokens=4, details=True, decoder_input_details=True, top_n_tokens=2
    )
    details = output.details
    assert PROMPT + output.generated_text == wanted["text"]
    assert (details.finish_reason, details.generated_tokens, details.seed) == ("length", 4, None)
    tokens = details.prefill + details.tokens
    assert [token.text for token in tokens] == wanted["logprobs"]["tokens"]
    assert [token.logprob for token in tokens] == wanted["logprobs"]["token_logprobs"]
    assert [top[0]["id"] for top in details.top_tokens] == [token.id for token in details.tokens]


def test_streaming_keeps_the_stop_sequence_as_tgi_does(client):
    options = {"stop": ["is."], "return_full_text": True}
    *_, last = events = list(client.text_generation(PROMPT, stream=True, details=True, **options))
    assert [event.token.text for event in events] == [" Paris", "."]
    assert last.generated_text == client.text_generation(PROMPT, **options) == PROMPT + " Paris."
    assert (last.details.finish_reason, last.details.input_length) == ("stop_sequence", 5)


def test_grammars(client):
    schema = {"properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
    schema |= {"type": "object", "additionalProperties": False}
    for kind, value in [("json", schema), ("json_schema", {"name": "a", "schema": schema})]:
        text = client.text_generation(PROMPT, grammar={"type": kind, "value": value})
        jsonschema.validate(json.loads(text), schema)
    grammar = {"type": "regex", "value": " (Rome|Paris)"}
    assert client.text_generation(PROMPT, grammar=grammar) == " Paris"


def test_the_client_raises_its_typed_error(client):
    with pytest.raises(ValidationError, match="context length"):
        client.text_generation(PROMPT, max_new_tokens=10**6)


@pytest.mark.parametrize("seed", range(4))
def test_a_stream_has_an_event_for_each_token(tiny_server, seed):
    parameters = {"do_sample": True, "seed": seed, "stop": ["AB", "a"], "top_n_tokens": 1}
    whole = generate(tiny_server, details=True, **parameters)
    events = stream(tiny_server, details=True, **parameters)
    tokens = [event["token"] for event in events]
    assert tokens == whole["details"]["tokens"]
    assert [event["top_tokens"] for event in events] == whole["details"]["top_tokens"]
    assert [event["index"] for event in events] == list(range(1, len(events) + 1))
    text = "".join(token["text"] for token in tokens if not token["special"])
    assert [event["generated_text"] for event in events] == [None] * (len(events) - 1) + [text]
    assert text == whole["generated_text"]


def test_sampling_is_off_until_asked_for(tiny_server):
    def text(**parameters):
        return generate(tiny_server, max_new_tokens=20, **parameters)["generated_text"]

    assert text(seed=1) == text(seed=2) != text(seed=1, top_k=50)
    sampled = generate(tiny_server, max_new_tokens=20, do_sample=True, details=True)
    assert text(do_sample=True, seed=sampled["details"]["seed"]) == sampled["generated_text"]


def test_best_of_lists_the_others(tiny_server):
    details = generate(tiny_server, best_of=4, do_sample=True, details=True, max_new_tokens=5)
    sequences = [details["details"], *details["details"]["best_of_sequences"]]
    means = [sum(t["logprob"] for t in s["tokens"]) / len(s["tokens"]) for s in sequences]
    assert (len(means), means) == (4, sorted(means, reverse=True))


def test_truncate_keeps_the_end(tiny_server):
    reply = generate(tiny_server, "abcd", truncate=2, decoder_input_details=True, max_new_tokens=1)
    assert [token["text"] for token in reply["details"]["prefill"]] == ["c", "d"]


def test_tokenize_and_info(tiny_server):
    assert tiny_server.http.post("/tokenize", json={"inputs": "ab"}).json() == [
        {"id": tiny.BOS, "text": "", "start": 0, "stop": 0},
        {"id": 97, "text": "a", "start": 0, "stop": 1},
        {"id": 98, "text": "b", "start": 1, "stop": 2},
    ]
    info = tiny_server.http.get("/info").json()
    assert (info["model_id"], info["max_total_tokens"]) == ("tiny", 1024)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/", {"inputs": None}, "inputs"),
        ("/tokenize", {"inputs": 5}, "inputs"),
        ("/generate", {"parameters": {"max_new_tokens": 0}}, "max_new_tokens"),
        ("/generate", {"parameters": {"best_of": 2}}, "sampling"),
        ("/generate", {"parameters": {"watermark": True}}, "watermark"),
        ("/generate", {"parameters": {"grammar": {"type": "json", "value": "["}}}, "JSON object"),
        ("/generate", {"parameters": {"grammar": {"type": "regex", "value": {}}}}, "pattern"),
        ("/generate_stream", {"parameters": {"decoder_input_details": True}}, "streamed"),
    ],
    ids=range(8),
)
def test_errors_have_tgis_shape(tiny_server, path, body, cause):
    response = tiny_server.http.post(path, json={"inputs": "x"} | body)
    assert (response.status_code, response.json()["error_type"]) == (422, "validation")
    assert cause in response.json()["error"]


def test_the_schema_of_a_chat_is_enforced_or_refused(client, smollm):
    chat = {"messages": [{"role": "user", "content": "Hi"}], "model": smollm.name}
    schema = {"const": {"a": 1}}
    named = {"type": "json_schema", "json_schema": {"name": "one", "schema": schema}}
    with pytest.raises(BadRequestError, match="structured_outputs"):
        client.chat_completion(**chat, response_format=named)
    reply = client.chat_completion(**chat, extra_body={"structured_outputs": {"json": schema}})
    assert json.loads(reply.choices[0].message.content) == {"a": 1}
