"""The playground, in headless Chromium."""

import json
import os
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.clients.conftest import KEY
from tests.support.server import wait_until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
LOOPBACK_ONLY = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
]

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=LOOPBACK_ONLY)


@pytest.fixture
def page(browser):
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, faults, urls = context.new_page(), [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: urls.append(request.url))
        yield page
        assert not faults
        assert all(url.startswith(page.url) for url in urls)


def send(page, text):
    page.get_by_label("Prompt").fill(text)
    page.keyboard.press("Enter")


def finished_text(page):
    expect(page.locator(".figures").last).to_contain_text("to first token")
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    return page.locator(".text").last.text_content()


def test_text_appears_piece_by_piece_and_stop_frees_the_request(page, smollm):
    page.goto(smollm.url)
    page.get_by_label("Completion").check()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("8000")
    finished = smollm.metric("request_success_total")
    send(page, "1, 2, 3, 4, 5, 6,")
    tokens = page.locator(".token")
    seen = wait_until(tokens.count)
    wait_until(lambda: tokens.count() > seen + 3)
    assert smollm.metric("num_requests_running") == 1
    page.get_by_role("button", name="Stop").click()
    wait_until(lambda: smollm.metric("num_requests_running") == 0)
    assert smollm.metric("request_success_total") == finished
    assert finished_text(page).startswith("1, 2, 3, 4, 5, 6, 7, 8")
    expect(page.locator(".figures")).to_contain_text("tokens/s")
    expect(page.locator(".figures")).to_contain_text("stopped")


def test_markup_from_the_model_stays_text(page, smollm):
    line = "<script>alert(1)</script><img src=x>\n"
    page.goto(smollm.url)
    page.get_by_label("Completion").check()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("20")
    send(page, line * 4)
    finished_text(page)
    assert line in "".join(page.locator(".token").all_text_contents())
    assert page.locator("#transcript :is(script, img)").count() == 0


def test_a_conversation_on_a_phone_with_a_key(page, guarded):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(guarded.url)
    expect(page.get_by_role("alert")).to_contain_text("needs an API key")
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type(KEY)
    page.keyboard.press("Tab")
    expect(page.locator("#model")).to_have_text("<i>tiny</i>")
    page.get_by_label("Seed").fill("3")
    page.get_by_label("Max tokens").fill("30")

    messages, chat = [], guarded.openai.with_options(api_key=KEY).chat.completions
    for turn, text in enumerate(("<b>One</b>", "It's $HOME"), 1):
        send(page, text)
        expect(page.locator(".assistant")).to_have_count(turn)
        shown = finished_text(page)
        messages.append({"role": "user", "content": text})
        reply = chat.create(model="", messages=messages, seed=3, max_tokens=30)
        assert shown == reply.choices[0].message.content
        messages.append({"role": "assistant", "content": shown})
    assert page.locator(".user").all_text_contents() == ["<b>One</b>", "It's $HOME"]
    assert page.locator(".token.p0").count()  # a random model is sure of nothing
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    page.get_by_role("button", name="Copy as curl").press("Enter")
    expect(page.get_by_role("status")).to_have_text("Copied")
    command = page.evaluate("navigator.clipboard.readText()")
    assert KEY not in command
    environment = {"PATH": os.environ["PATH"], "TAILRACE_API_KEY": KEY}
    events = subprocess.check_output(command, shell=True, env=environment).split(b"\n\n")[:-2]
    deltas = [json.loads(event.removeprefix(b"data: "))["choices"][0]["delta"] for event in events]
    assert "".join(delta.get("content", "") for delta in deltas) == shown


def test_a_refusal_is_shown_and_the_prompt_is_kept(page, tiny_server):
    page.goto(tiny_server.url)
    expect(page.get_by_label("Completion")).to_be_checked()  # this model has no template
    page.get_by_label("Chat").check()
    send(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("--chat-template")
    expect(page.get_by_label("Prompt")).to_have_value("Hello")
