"""Images in the playground, in headless Chromium."""

from playwright.sync_api import expect

from tests.clients import test_playground
from tests.clients.test_playground import finished_text, send
from tests.images.support import drawn, encoded, part, user

browser, page = test_playground.browser, test_playground.page

BLOB = "new Blob([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], { type })"


def paste(page, image):
    copy = f"([data, type]) => navigator.clipboard.write([new ClipboardItem({{ [type]: {BLOB} }})])"
    page.evaluate(copy, [encoded(image), "image/png"])
    page.get_by_label("Prompt").press("Control+V")


def drop(page, file, kind="image/png"):
    make = f"""([data, type]) => {{
        const transfer = new DataTransfer();
        transfer.items.add(new File([{BLOB}], "dropped", {{ type }}));
        return transfer;
    }}"""
    transfer = page.evaluate_handle(make, [encoded(file), kind])
    page.dispatch_event("#transcript", "drop", {"dataTransfer": transfer})


def test_pasted_and_dropped_images_are_seen_and_kept(page, tiny_vlm):
    page.goto(tiny_vlm.url)
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill("8")
    waiting = page.locator("#images img")
    drop(page, drawn("blue"))
    expect(waiting).to_have_count(1)
    paste(page, drawn("red"))
    expect(waiting).to_have_count(2)
    page.get_by_role("button", name="Remove image 1").click()
    send(page, "What is this?")
    asked = [user(part(drawn("red")), "What is this?")]
    wanted = tiny_vlm.chat(asked, temperature=0, max_tokens=8)["message"]["content"]
    assert finished_text(page) == wanted
    expect(waiting).to_have_count(0)

    page.reload()
    expect(page.locator(".user img")).to_have_js_property("naturalWidth", 96)
    with page.expect_request("**/chat/completions") as sent:
        send(page, "Sure?")
    assert sent.value.post_data_json["messages"][0]["content"][0]["type"] == "image_url"
    finished_text(page)

    drop(page, b"%PDF", "application/pdf")
    expect(page.get_by_role("alert")).to_contain_text("dropped is not a PNG")
    drop(page, b"no image")
    expect(waiting).to_have_count(1)
    send(page, "And this?")
    expect(page.get_by_role("alert")).to_contain_text("Could not process image 2")
    expect(waiting).to_have_count(1)  # back beside the prompt, to be removed
