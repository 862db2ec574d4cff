"""--api-key and --cors-origin."""

import openai
import pytest

from tailrace.config import ServerSettings
from tailrace.errors import StartupError
from tests.clients.conftest import FRIEND, KEY

BEARER = {"Authorization": f"Bearer {KEY}"}


def test_every_route_is_closed_but_those_listed(guarded):
    paths = guarded.http.get("/openapi.json", headers=BEARER).json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    routes += [("get", "/openapi.json"), ("get", "/new"), ("get", "/playground/__init__.py")]
    answered = {
        path for method, path in routes if guarded.http.request(method, path).status_code != 401
    }
    assert answered == {"/health", "/live", "/metrics"}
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
    for wrong in ({"cors_origin": ["example.com"]}, {"api_key": ""}):
        with pytest.raises(StartupError):
            ServerSettings(**wrong)
