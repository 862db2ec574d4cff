"""The playground, in headless Chromium."""

import json
import math
import os
import re
import socket
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.clients.conftest import KEY
from tests.lora.support import save_adapter
from tests.reliability.test_recovery import with_faults
from tests.support.server import Server, wait_until

LOOPBACK_ONLY = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP proxy.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
]

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser(program):
    chromium = program("chromium", "chromium-browser")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=LOOPBACK_ONLY)


@pytest.fixture
def page(browser):
    with browser.new_context(
        permissions=["clipboard-read", "clipboard-write"], has_touch=True, ignore_https_errors=True
    ) as context:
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


def copy_curl(page):
    page.get_by_role("button", name="Copy as curl").press("Enter")
    expect(page.get_by_role("status")).to_contain_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def chat_page(page, guarded):
    page.goto(guarded.url)
    enter_key(page)
    page.get_by_label("Max tokens").fill("10")
    page.get_by_label("Seed").fill("3")
    return page


def enter_key(page):
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    expect(page.locator("#model")).to_have_text("<i>tiny</i>")


def sent_body(page, text):
    """Of the last request that it took to answer `text`."""
    requests = []
    page.on("request", lambda request: requests.append(request))
    send(page, text)
    expect(page.locator(".user").last).to_have_text(text)
    finished_text(page)
    return [r for r in requests if r.url.endswith("completions")][-1].post_data_json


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

    send(page, "7, 8, 9,")
    expect(page.locator(".text").nth(1)).to_contain_text("7, 8, 9, 10")
    page.reload()
    assert finished_text(page).startswith("7, 8, 9, 10")
    expect(page.locator(".figures").last).to_contain_text("cut off")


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
    expect(page.get_by_label("Prompt")).to_be_focused()
    send(page, "Too early")
    expect(page.get_by_label("Prompt")).to_have_value("Too early")
    expect(page.get_by_label("Prompt")).to_be_focused()
    refusal = subprocess.run(copy_curl(page), shell=True, env={}, capture_output=True, text=True)
    assert "TAILRACE_API_KEY: set it to your API key" in refusal.stderr
    page.get_by_role("button", name="Enter the key").tap()
    page.keyboard.type(KEY)
    page.keyboard.press("Tab")
    expect(page.locator("#model")).to_have_text("<i>tiny</i>")
    page.get_by_label("Seed").fill(str(seed := 2**53 + 1))
    page.get_by_label("Max tokens").fill("30")
    assert page.locator("#settings").bounding_box()["height"] > 500
    page.get_by_role("button", name="Settings").tap()
    assert page.get_by_role("log").bounding_box()["height"] > 350

    messages, chat = [], guarded.openai.with_options(api_key=KEY).chat.completions
    for turn, text in enumerate(("<b>One</b>", "It's $HOME"), 1):
        send(page, text)
        expect(page.locator(".assistant")).to_have_count(turn)
        shown = finished_text(page)
        messages.append({"role": "user", "content": text})
        reply = chat.create(model="", messages=messages, seed=seed, max_tokens=30)
        assert shown == reply.choices[0].message.content
        messages.append({"role": "assistant", "content": shown})
    assert page.locator(".user").all_text_contents() == ["<b>One</b>", "It's $HOME"]
    assert page.locator(".token.p0").count()  # a random model is sure of nothing
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    command = copy_curl(page)
    expect(page.get_by_role("status")).to_contain_text("needs your API key in TAILRACE_API_KEY")
    assert KEY not in command
    environment = {"PATH": os.environ["PATH"], "TAILRACE_API_KEY": KEY}
    output = subprocess.check_output(command, shell=True, env=environment)
    events = re.findall(rb"(?m)^data: ({.*)", output)  # a slow stream has comments too
    deltas = [json.loads(event)["choices"][0]["delta"] for event in events]
    assert "".join(delta.get("content", "") for delta in deltas) == shown

    page.reload()
    expect(page.locator(".assistant")).to_have_count(2)
    stores = page.evaluate("JSON.stringify([sessionStorage, localStorage, document.cookie])")
    assert "$HOME" in stores
    assert KEY not in stores


def test_a_reload_keeps_the_conversation_the_settings_and_the_draft(chat_page):
    page = chat_page
    page.get_by_label("System message").fill("Be brief.")
    first = sent_body(page, "One")
    answer, shown = finished_text(page), page.get_by_role("log").inner_html()
    page.get_by_label("Colour tokens").uncheck()
    page.get_by_label("Prompt").fill("A draft")
    page.reload()
    expect(page.get_by_label("Prompt")).to_have_value("A draft")
    expect(page.get_by_label("Colour tokens")).not_to_be_checked()
    assert page.get_by_role("log").inner_html() == shown

    enter_key(page)
    later = [{"role": "assistant", "content": answer}, {"role": "user", "content": "Two"}]
    assert sent_body(page, "Two") == first | {"messages": first["messages"] + later}
    page.get_by_role("button", name="Clear").click()
    page.get_by_label("Completion").check()
    page.reload()
    expect(page.get_by_label("Completion")).to_be_checked()
    page.get_by_label("Chat").check()
    expect(page.get_by_role("log")).to_be_empty()


@pytest.mark.parametrize("ending", ["escape", "failure", "reload"])
def test_a_message_with_no_answer_returns_beside_what_was_typed_since(chat_page, ending):
    page, held = chat_page, []
    page.route("**/chat/completions", lambda route: held.append(route))
    send(page, "Sent")
    page.keyboard.type("Typed")
    wait_until(lambda: page.title() and held)
    if ending == "escape":
        page.keyboard.press("Escape")
    elif ending == "reload":
        page.reload()
    else:
        held[0].continue_(post_data='{"messages": 1}')
        expect(page.get_by_role("alert")).to_contain_text("messages")
    expect(page.get_by_label("Prompt")).to_have_value("Sent\n\nTyped")
    expect(page.get_by_role("log")).to_be_empty()


def test_a_full_context_leaves_out_the_oldest_turns(chat_page):
    page, texts = chat_page, [letter * 400 for letter in "abc"]  # the context holds 1,024
    *_, last = (sent_body(page, text) for text in texts)
    assert [m["content"] for m in last["messages"] if m["role"] == "user"] == texts[1:]
    expect(page.locator(".figures").last).to_contain_text("first 2 messages were left out")
    assert page.locator(".user").all_text_contents() == texts

    last = sent_body(page, "d" * 1020)
    assert (len(last["messages"]), last["max_tokens"]) == (1, 3)
    send(page, "e" * 1100)
    expect(page.get_by_role("alert")).to_contain_text("1101 tokens")
    expect(page.get_by_label("Prompt")).to_have_value("e" * 1100)


def test_probabilities_by_touch_and_keyboard(page, tiny_server):
    page.goto(tiny_server.url)
    expect(page.get_by_label("Chat")).to_be_disabled()  # this model has no template
    expect(page.get_by_label("Completion")).to_be_checked()
    # Forcing a letter that the model would not choose gives small probabilities.
    body = {"prompt": "Hi", "max_tokens": 3, "logprobs": 0, "logit_bias": {ord("q"): 100}}

    def force(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | body))

    page.route("**/completions", force)
    send(page, "Hi")
    assert finished_text(page) == "Hiqqq"
    wanted = [100 * math.exp(v) for v in tiny_server.choice(**body)["logprobs"]["token_logprobs"]]
    assert min(wanted) < 1

    def figure():
        expect(tip := page.locator("#probability")).to_be_in_viewport(ratio=1)
        return float(re.fullmatch(r'"q" (.+)%', tip.text_content())[1])

    page.locator(".token").last.tap()
    assert figure() == pytest.approx(wanted[2], rel=0.05)
    page.get_by_label("Prompt").press("Shift+Tab")
    for key, at in [("ArrowRight", 1), ("End", 2), ("ArrowLeft", 1), ("Home", 0)]:
        page.keyboard.press(key)
        assert figure() == pytest.approx(wanted[at], rel=0.05)


def test_the_page_follows_a_restart_a_stop_and_a_new_model(page, tiny_folder, tmp_path):
    alert, port = page.get_by_role("alert"), free_port()
    env = with_faults(tmp_path)
    with Server(tiny_folder, "--port", port, "--served-model-name", "first", env=env) as server:
        page.goto(server.url)
        expect(page.locator("#model")).to_have_text("first")
        page.get_by_label("Max tokens").fill("5")
        page.get_by_label("Seed").fill("3")
        [worker] = server.workers
        worker.suspend()
        send(page, "Hi")
        (held := tmp_path / "held").touch()  # or the restart may fall between two polls
        worker.kill()
        expect(alert).to_contain_text("restarting")
        held.unlink()
        assert (
            finished_text(page) == "Hi" + server.choice(prompt="Hi", max_tokens=5, seed=3)["text"]
        )
        expect(alert).to_be_empty()
    send(page, "Anyone?")
    expect(alert).to_contain_text("may have stopped")
    expect(page.get_by_label("Prompt")).to_have_value("Anyone?")

    with Server(
        tiny_folder,
        "--port",
        port,
        "--served-model-name",
        "second",
        "--chat-template",
        "{{ messages }}",
    ):
        expect(page.locator("#model")).to_have_text("second")
        expect(page.get_by_label("Chat")).to_be_enabled()
        expect(alert).not_to_contain_text("may have stopped")
        expect(page.locator(".completion")).to_have_count(1)


NGINX = """
daemon off; master_process off; pid pid; events {}
http {
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
    scgi_temp_path .; uwsgi_temp_path .;
    server {
        listen 127.0.0.1:%(http)d; listen 127.0.0.1:%(https)d ssl;
        ssl_certificate cert; ssl_certificate_key key;
        location /bare/ { proxy_pass %(guarded)s/; }
        location /host/ { proxy_pass %(guarded)s/; proxy_set_header Host $host; }
        location /forwarded/ {
            proxy_pass %(guarded)s/; proxy_set_header X-Forwarded-Host $http_host;
        }
        location /down/ { proxy_pass %(guarded)s/; }
        location /down/health { return 502; }
    }
}
"""


@pytest.fixture(scope="module")
def proxy_ports(program, guarded, tmp_path_factory):
    command = [program("nginx"), "-c", "conf", "-e", "stderr"]
    folder, ports = tmp_path_factory.mktemp("nginx"), {"http": free_port(), "https": free_port()}
    (folder / "conf").write_text(NGINX % (ports | {"guarded": guarded.url}))
    certify = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=proxy.test -keyout key -out cert"
    subprocess.run(certify.split(), cwd=folder, check=True, capture_output=True)
    with subprocess.Popen([*command, "-p", folder]) as nginx:
        wait_until(lambda: nginx.poll() is not None or (folder / "pid").exists())
        yield ports
        nginx.kill()


@pytest.mark.parametrize(
    "url",
    [
        "https://proxy.test:{https}/bare/",
        "http://127.0.0.1:{http}/bare/",
        "http://proxy.test:{http}/host/",
        "http://proxy.test:{http}/forwarded/",
    ],
)
def test_a_chat_behind_a_reverse_proxy(page, guarded, proxy_ports, url):
    page.goto(url.format(**proxy_ports))
    enter_key(page)
    page.get_by_label("Seed").fill("3")
    page.get_by_label("Max tokens").fill("10")
    messages = sent_body(page, "Hi")["messages"]
    chat = guarded.openai.with_options(api_key=KEY).chat.completions
    reply = chat.create(model="", messages=messages, seed=3, max_tokens=10)
    assert finished_text(page) == reply.choices[0].message.content


def test_a_proxy_that_hides_the_origin_gets_the_flag_that_allows_it(page, proxy_ports):
    page.goto("http://proxy.test:{http}/bare/".format(**proxy_ports))
    enter_key(page)
    send(page, "Hi")
    expect(page.get_by_role("alert")).to_contain_text("--cors-origin")


def test_a_proxy_that_cannot_reach_the_server(page, proxy_ports):
    page.goto("https://proxy.test:{https}/down/".format(**proxy_ports))
    expect(page.get_by_role("alert")).to_contain_text("may have stopped")


def test_an_adapter_can_be_picked(page, tiny_model, tiny_folder, tmp_path):
    save_adapter(tiny_model, tmp_path, target_modules="all-linear")
    flags = "--served-model-name", "base", "alias", "--lora-modules", f"<b>={tmp_path}"
    with Server(tiny_folder, *flags) as server:
        page.goto(server.url)
        models = page.get_by_label("Model")
        expect(models.locator("option")).to_have_text(["base", "<b>"])
        models.select_option("<b>")
        page.reload()
        expect(models).to_have_value("<b>")
        for name, sent in ("<b>", "<b>"), ("base", None):
            models.select_option(name)
            with page.expect_response("**/completions") as reply:
                send(page, "Hello")
            finished_text(page)
            assert (reply.value.status, reply.value.request.post_data_json.get("model")) == (
                200,
                sent,
            )
