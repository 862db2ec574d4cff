"""Keys, origins and hosts."""

import openai
import pytest

from tailrace.api.http.access import Access
from tailrace.config import ServerSettings, keys_from_environment
from tailrace.errors import ForbiddenError, StartupError
from tests.clients.conftest import FRIEND, KEY, OTHER_KEY

BEARER = {"Authorization": f"Bearer {KEY}"}


def test_every_route_is_closed_but_those_listed(guarded):
    paths = guarded.http.get("/openapi.json", headers=BEARER).json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    routes += [("get", "/openapi.json"), ("get", "/new"), ("get", "/playground/__init__.py")]
    answered = {
        path for method, path in routes if guarded.http.request(method, path).status_code != 401
    }
    assert answered == {"/health", "/live", "/ping", "/metrics"}
    assert guarded.http.get("/").status_code == 200


@pytest.mark.parametrize(
    ("header", "status"),
    [
        (f"bearer {KEY}", 200),
        (f"Bearer {KEY}x", 401),
        (f"Bearer {KEY[:-1]}", 401),
        (f"Basic {KEY}", 401),
        (KEY, 401),
        (b"Bearer \xff", 401),
    ],
    ids=range(6),
)
def test_only_the_key_opens(guarded, header, status):
    assert guarded.http.get("/info", headers={"Authorization": header}).status_code == status
    assert KEY not in guarded.log


def test_the_openai_client_is_refused_admitted_and_asked_to_wait(guarded):
    with pytest.raises(openai.AuthenticationError) as raised:
        guarded.openai.models.list()
    assert raised.value.code == "invalid_api_key"
    create = guarded.openai.with_options(api_key=KEY).completions.create
    body = {"model": "", "prompt": "x", "extra_body": {"ignore_eos": True}}
    with create(**body, n=64, max_tokens=1000, stream=True):
        with pytest.raises(openai.RateLimitError):
            create(**body)
        response = guarded.http.post("/generate", json={"inputs": "x"}, headers=BEARER)
        assert (response.status_code, response.json()["error_type"]) == (429, "overloaded")


def test_cors(guarded, tiny_server):
    def allowed(response):
        return response.status_code, response.headers.get("access-control-allow-origin")

    asks = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    friend, post = {"Origin": FRIEND}, guarded.http.post
    assert allowed(guarded.http.options("/v1/completions", headers=friend | asks)) == (200, FRIEND)
    assert allowed(post("/v1/completions", headers=friend)) == (401, FRIEND)
    assert allowed(post("/v1/completions", headers=friend | BEARER)) == (400, FRIEND)
    assert allowed(guarded.http.get("/live", headers={"Origin": "https://a.example"})) == (
        200,
        None,
    )
    assert allowed(tiny_server.http.get("/live", headers=friend)) == (200, None)


def test_spellings_of_origins():
    both = ["http://a", "http://[::1]"]
    for given in (both, ["http://a/,http://[::1]"], ['["http://a",', '"http://[::1]"]']):
        assert ServerSettings(cors_origin=given).origins == both
    for wrong in (
        {"cors_origin": ["example.com"]},
        {"api_key": [""]},
        {"allowed_hosts": ["http://a"]},
    ):
        with pytest.raises(StartupError):
            ServerSettings(**wrong)


def test_keys_share_no_cached_prefix(guarded):
    def cached(key, salt=""):
        body = {"prompt": "A private opening. " * 4, "max_tokens": 1, "cache_salt": salt}
        headers = {"Authorization": f"Bearer {key}"}
        usage = guarded.http.post("/v1/completions", json=body, headers=headers).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(KEY), cached(KEY)] == [0, 64]
    assert [cached(OTHER_KEY), cached(OTHER_KEY, "0:"), cached(OTHER_KEY)] == [0, 0, 64]
    assert OTHER_KEY not in guarded.log


def test_keys_in_variables(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "a,b")
    assert keys_from_environment() == ["a,b"]
    monkeypatch.setenv("TAILRACE_API_KEY", '["one", "two"]')
    assert keys_from_environment() == ["one", "two"]
    assert "one" not in repr(ServerSettings(api_key=["one"])).replace("None", "")
    for wrong in ("secret words", " ", "[]", '["secret"', '["secret", ""]'):
        monkeypatch.setenv("TAILRACE_API_KEY", wrong)
        with pytest.raises(StartupError, match="TAILRACE_API_KEY") as raised:
            keys_from_environment()
        assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("header", "flag"),
    [
        ({"Origin": "https://a.example"}, "--cors-origin"),
        ({"Host": "a.example"}, "--allowed-hosts"),
    ],
)
def test_another_sites_page_starts_nothing(tiny_server, header, flag):
    http, headers = tiny_server.http, header | {"Content-Type": "text/plain"}
    for path in ("/v1/completions", "/generate"):
        response = http.post(path, content='{"prompt": "x", "inputs": "x"}', headers=headers)
        assert response.status_code == 403
        assert flag in response.text
    assert http.get("/v1/models", headers=headers).status_code == 403
    for path in ("/health", "/live", "/metrics"):
        assert http.get(path, headers=headers).status_code == 200
    assert http.get("/v1/models", headers={"Origin": tiny_server.url}).status_code == 200


def passes(headers, loopback=True, **settings):
    raw = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
    try:
        Access(ServerSettings(**settings), loopback).check(
            {"method": "GET", "path": "/v1/models" if "origin" in headers else "/", "headers": raw}
        )
    except ForbiddenError:
        return False
    return True


def test_hosts():
    for host in ("LOCALHOST:80", "a.localhost", "10.0.0.1:8", "[::1]:8", "host.docker.internal"):
        assert passes({"host": host})
        assert passes({"host": host}, loopback=False, allowed_hosts=["b.example"])
    for host in ("a.example", "localhost.a.example", "127.0.0.1.a.example:80", "b.example.a"):
        assert not passes({"host": host})
        assert not passes({"host": host}, loopback=False, allowed_hosts=["b.example"])
        assert not passes({"host": host}, api_key=["k"], allowed_hosts=["*.b.example"])
        assert passes({"host": host}, loopback=False)
        assert passes({"host": host}, api_key=["k"])
        assert passes({"host": host}, allowed_hosts=["*"])
    for host in ("b.example:8000", "b.example.", "x.c.example"):
        assert passes({"host": host}, allowed_hosts=["B.example,*.c.example"])


@pytest.mark.parametrize(
    ("origin", "headers", "own"),
    [
        ("http://localhost:8000", {"host": "localhost:8000"}, True),
        ("http://localhost:3000", {"host": "localhost:8000"}, False),
        ("http://localhost", {"host": "localhost:8000"}, False),
        ("http://localhost:3000", {"host": "localhost", "sec_fetch_site": "same-site"}, False),
        ("null", {"host": "localhost:8000"}, False),
        ("https://ours.example", {"host": "ours.example:443"}, True),
        ("https://ours.example:8443", {"host": "ours.example"}, True),
        ("https://ours.example", {"host": "127.0.0.1:8000", "sec_fetch_site": "same-origin"}, True),
        ("http://ours.example", {"host": "127.0.0.1:8", "x_forwarded_host": "ours.example"}, True),
        ("http://a.example", {"host": "127.0.0.1:8", "x_forwarded_host": "a.example"}, False),
        ("http://a.example", {"host": "127.0.0.1:8", "x_forwarded_host": "ours.example"}, False),
    ],
)
def test_a_pages_own_origin_with_and_without_a_proxy(origin, headers, own):
    assert passes(headers | {"origin": origin}, allowed_hosts=["ours.example"]) == own
    assert passes(headers | {"origin": origin}, allowed_hosts=["ours.example"], cors_origin=["*"])
