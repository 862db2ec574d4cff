"""The parts of the Ray Serve application that need no cluster."""

import json

import pytest

from tailrace.api.application import dialect_for
from tailrace.api.openai.responses.store import new_response_id
from tailrace.errors import StartupError
from tailrace.ray_serve import build
from tailrace.ray_serve.affinity import Affinity

AFFINITY = Affinity(16, ("base", "alias"))


def key(path="/v1/completions", key_index=None, **body):
    return AFFINITY.key(json.dumps(body).encode(), dialect_for(path), key_index)


def test_requests_that_start_alike_share_a_key():
    opening = "Sixteen letters."
    alike = key(prompt=opening + "a"), key("/generate", inputs=opening), key(prompt=[opening, "c"])
    others = "", key(prompt="Other"), key(prompt=opening, cache_salt="x")
    assert set(alike) == {key(prompt=opening)}
    assert key(prompt=opening) not in (*others, key(prompt=opening, key_index=1))
    assert key(prompt=[1, 2, 3, 4, 5]) == key(prompt=[[1, 2, 3, 4, 6]]) != key(prompt=[1, 2, 3, 5])
    first = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    later = [*first, {"role": "assistant", "content": "Hello"}, {"role": "user", "content": "So"}]
    assert key(messages=first) == key(messages=later) != ""


def test_adapters_and_salts_have_keys_of_their_own():
    def tgi(**parameters):
        return key("/generate", inputs="Hi", parameters=parameters)

    base, sql, other = (key(prompt="Hi", model=name) for name in (None, "sql", "other"))
    assert len({base, sql, other}) == 3
    assert key(prompt="Hi", model="base") == key(prompt="Hi", model="alias") == tgi() == base
    assert tgi(adapter_id="sql") == sql
    assert tgi(cache_salt="x") == key(prompt="Hi", cache_salt="x") != base


def test_every_turn_of_an_agent_has_one_key():
    hello = {"role": "user", "content": "Hi"}
    chat = key(messages=[{"role": "system", "content": "Rules"}, hello])
    for number in range(2):
        header = {"type": "text", "text": f"x-anthropic-billing-header: cch={number};"}
        system = [header, {"type": "text", "text": "Rules"}]
        assert key("/v1/messages", system=system, messages=[hello] * (number + 1)) == chat
    for given in ("Hi", [hello, {"type": "function_call"}]):
        assert key("/v1/responses", instructions="Rules", input=given) == chat
    assert key("/v1/responses", input="So", previous_response_id=new_response_id(chat)) == chat


@pytest.mark.parametrize(
    "body",
    [b"", b"[", b"[1]", b'{"prompt": 1}', b'{"prompt": [{}]}', b'{"messages": [1, {"role": []}]}'],
)
def test_a_bad_body_has_no_key(body):
    assert AFFINITY.key(body, dialect_for("/v1/completions"), None) == ""


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({}, "Name a model"),
        ({"model": "m"}, "set device to cuda or cpu"),
        ({"model": "m", "api_key": "k"}, "TAILRACE_API_KEY"),
        ({"model": "m", "enable_admin": True}, "only one replica"),
        ({"model": "m", "port": 1}, "http_options"),
        ({"model": "m", "max_seqs": 1}, "no option max_seqs"),
        ({"model": "m", "routing_prefix": -1}, "at least 0"),
    ],
)
def test_mistakes_in_a_serve_config(args, words):
    with pytest.raises(StartupError, match=words):
        build(args)
