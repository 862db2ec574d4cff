import asyncio
import base64
import contextlib
from urllib.parse import quote

import pytest
from yarl import URL

from tailrace.config import EngineSettings
from tailrace.errors import StartupError
from tailrace.media import urls
from tailrace.media.limits import MAX_REQUEST_BYTES, BadImage, ByteBudget
from tests.images.support import drawn, saved

FILE = saved(drawn())


def fetch(url, domains=("127.0.0.1",), budget=None):
    return asyncio.run(urls.fetch(url, domains, budget or ByteBudget()))


def test_data_urls_as_programs_write_them():
    usual = base64.b64encode(FILE).decode()
    spellings = usual, usual.rstrip("="), quote(usual, ""), base64.encodebytes(FILE).decode()
    for payload in (*spellings, base64.urlsafe_b64encode(FILE).decode()):
        assert urls.read_data_url(f"data:image/jpeg;base64,{payload}", ByteBudget()) == FILE
    assert urls.read_data_url(f"data:image/png,{quote(FILE)}", ByteBudget()) == FILE


def test_redirects_are_followed_among_listed_hosts(listed, unlisted):
    assert fetch(f"{listed.url}/to//picture/red") == FILE
    both = "127.0.0.1", "127.0.0.2"
    assert fetch(f"{listed.url}/to/{unlisted.url}/picture/red", both) == FILE


def test_an_unlisted_host_is_never_asked(listed, unlisted):
    unlisted.asked.clear()
    direct = f"{unlisted.url}/picture/red"
    for url in (direct, f"{listed.url}/to/{direct}", direct.replace("//", "//127.0.0.1@")):
        with pytest.raises(BadImage, match=r"'127\.0\.0\.2', which --allowed-media-domains"):
            fetch(url)
    with pytest.raises(BadImage, match="--allowed-media-domains"):
        fetch(direct, [])
    assert not unlisted.asked


@pytest.mark.parametrize(
    ("host", "allowed"),
    [
        ("A.test", True),
        ("x.y.b.test", True),
        ("b.test", False),
        ("xb.test", False),
        ("x.a.test", False),
        ("a.test.c.test", False),
    ],
)
def test_a_name_must_match_in_whole_labels(host, allowed):
    with contextlib.nullcontext() if allowed else pytest.raises(BadImage, match="does not list"):
        urls._allowed(URL(f"https://{host}:444/a.png"), ["a.test", "*.b.test"], "it is on")


def test_a_local_file_is_never_read(listed, tmp_path):
    (path := tmp_path / "a.png").write_bytes(FILE)
    for url in (str(path), path.as_uri(), f"{listed.url}/to/file://127.0.0.1{path}"):
        with pytest.raises(BadImage, match="local files are never read"):
            fetch(url)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("missing", "answered 404"),
        ("circle", "redirects more than 5"),
        ("announced", "over 20 MiB"),
        ("endless", "over 20 MiB"),
    ],
)
def test_a_host_that_gives_no_image(listed, path, cause):
    with pytest.raises(BadImage, match=cause):
        fetch(f"{listed.url}/{path}")


def test_limits_on_time_and_on_a_whole_request(listed, monkeypatch):
    budget = ByteBudget()
    budget.spend(MAX_REQUEST_BYTES - 1, 0)
    with pytest.raises(BadImage, match="64 MiB in all"):
        fetch(f"{listed.url}/picture/red", budget=budget)
    monkeypatch.setattr(urls, "FETCH_SECONDS", 0.1)
    with pytest.raises(BadImage, match="did not arrive"):
        fetch(f"{listed.url}/silent")


@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({}, 100),
        ({"limit_mm_per_prompt": {"image": 2, "video": 0}}, 2),
        ({"limit_mm_per_prompt": "image=3,audio=0"}, 3),
        ({"limit_mm_per_prompt": '{"image": {"count": 4, "width": 512}}'}, 4),
        ({"limit_mm_per_prompt": "image=3", "language_model_only": True}, 0),
    ],
)
def test_the_limit_on_images(options, most):
    assert EngineSettings.from_options(options).max_images == most


@pytest.mark.parametrize(
    "options",
    [
        {"limit_mm_per_prompt": {"video": 1}},
        {"limit_mm_per_prompt": {"images": 1}},
        {"limit_mm_per_prompt": {"image": -1}},
        {"allowed_media_domains": ["https://a.test"]},
        {"allowed_media_domains": ["*"]},
    ],
)
def test_wrong_settings_are_refused_by_name(options):
    with pytest.raises(StartupError, match=next(iter(options)).replace("_", "-")):
        EngineSettings.from_options(options)
