"""Images in Python, in batch files, across a crash and within the limits on memory."""

import json
import tempfile
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tailrace import LLM
from tailrace.chat import image_queue, images
from tailrace.errors import EngineError, RequestError
from tailrace.media import limits
from tests.images.support import part, user
from tests.support.offline import Offline
from tests.support.server import read_events, run_cli, wait_until
from tests.vision.support import picture

TILE_BYTES = 64 * 64 * 3
MESSAGES = [user(part(picture(0)), "Describe it.")]
GREEDY = {"temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def llm(tiny_vlm_folder):
    before = set(psutil.Process().children(recursive=True))
    with LLM(tiny_vlm_folder, device="cpu", limit_mm_per_prompt={"image": 3}) as llm:
        started = set(psutil.Process().children(recursive=True)) - before
        (llm.worker,) = (each for each in started if each.name() == "tailrace-worker")
        yield llm


def test_requests_wait_undecoded_while_others_hold_too_much(llm, monkeypatch):
    conversations = [[user(part(picture(seed, (64, 64))))] for seed in range(40)]
    expected = llm.chat(conversations, seed=1, max_tokens=4)
    decoded, looks, prepare, held_bytes = [], [], images._prepare, image_queue._held_bytes
    monkeypatch.setattr(limits, "MAX_HELD_BYTES", 3 * TILE_BYTES)
    monkeypatch.setattr(images, "_prepare", lambda *given: decoded.append(0) or prepare(*given))
    monkeypatch.setattr(image_queue, "_held_bytes", lambda s: looks.append(0) or held_bytes(s))
    llm.worker.suspend()
    with ThreadPoolExecutor(1) as thread:
        answers = thread.submit(llm.chat, conversations, seed=1, max_tokens=4)
        try:
            wait_until(lambda: len(looks) > 60)
            assert len(decoded) <= 3 + limits.PREPARED_AT_ONCE
        finally:
            llm.worker.resume()
        assert answers.result() == expected


def test_one_requests_resized_pixels_are_limited(llm, monkeypatch):
    monkeypatch.setattr(images, "MAX_RESIZED_PIXELS", 2 * 64 * 64)
    image = part(picture(0, (64, 64)))
    assert llm.chat([user(image, image)], max_tokens=1).token_ids
    with pytest.raises(RequestError, match="resized for this model"):
        llm.chat([user(image, image, image)])


def test_pixels_on_disk_give_the_same_answer_and_leave_no_file(llm, monkeypatch):
    messages = [user(*(part(picture(seed)) for seed in range(3)))]
    expected = llm.chat(messages, logprobs=1, cache_salt="memory", **GREEDY)
    opened, make = [], tempfile.TemporaryFile
    monkeypatch.setattr(
        tempfile, "TemporaryFile", lambda **o: opened.append(make(**o)) or opened[-1]
    )
    monkeypatch.setattr(limits, "FILES_IN_MEMORY", 0)
    monkeypatch.setattr(limits, "RESIZED_IN_MEMORY", TILE_BYTES)
    assert llm.chat(messages, logprobs=1, cache_salt="disk", **GREEDY) == expected
    assert len(opened) == 2
    wait_until(lambda: all(file.closed for file in opened), 10)


def test_a_full_disk_fails_only_the_request(llm, monkeypatch):
    monkeypatch.setattr(limits, "RESIZED_IN_MEMORY", 0)
    with monkeypatch.context() as full:
        full.setattr(tempfile, "TemporaryFile", lambda **o: open("/dev/full", "wb", **o))  # noqa: SIM115
        with pytest.raises(EngineError, match=r"temporary folder \(No space left"):
            llm.chat(MESSAGES)
    assert llm.chat(MESSAGES, **GREEDY).token_ids


def test_a_stream_outlives_its_worker(tiny_vlm):
    body = {"messages": MESSAGES, "logprobs": True, "ignore_eos": True}
    body |= {"temperature": 0, "max_tokens": 600}
    expected = tiny_vlm.chat(**body)["logprobs"]["content"]
    (worker,), seen = tiny_vlm.workers, []
    with tiny_vlm.http.stream(
        "POST", "/v1/chat/completions", json=body | {"stream": True}
    ) as reply:
        for event in read_events(reply):
            if event != "[DONE]" and (logprobs := event["choices"][0].get("logprobs")):
                if not seen:
                    worker.kill()
                seen += logprobs["content"]
    assert seen == expected
    assert "; 1 sequences will go on" in tiny_vlm.log


def test_python_and_batch_files(llm, tiny_vlm, tiny_vlm_folder):
    said = tiny_vlm.chat(MESSAGES, **GREEDY)["message"]["content"]
    assert llm.chat(MESSAGES, **GREEDY).text == said
    assert llm.chat([user(part(picture(1)), "Describe it.")], **GREEDY).text != said
    with pytest.raises(RequestError, match="allows 3"):
        llm.chat(MESSAGES * 4)

    lines = {"messages": MESSAGES} | GREEDY, {"messages": [user(part(b"no image"))]}
    given = "\n".join(map(json.dumps, lines))
    done = run_cli("generate", tiny_vlm_folder, "--device", "cpu", "--input", "-", input=given)
    good, bad = map(json.loads, done.stdout.split("\n")[:-1])
    assert good["choices"][0]["message"]["content"] == said
    assert "Could not process image 1" in bad["error"]["message"]


def test_images_can_be_turned_off(tiny_vlm_folder):
    refusal = Offline(tiny_vlm_folder, limit_mm_per_prompt='{"image": 0}').ready.image_refusal
    assert "--limit-mm-per-prompt" in refusal
    with LLM(tiny_vlm_folder, device="cpu", language_model_only=True) as llm:
        assert llm.chat([user("Hi")], max_tokens=1).token_ids
        with pytest.raises(RequestError, match=r"reads only text.*--language-model-only"):
            llm.chat(MESSAGES)
