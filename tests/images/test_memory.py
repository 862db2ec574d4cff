"""The pixels that requests hold are limited, also across requests."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tailrace import LLM
from tailrace.chat import image_queue, images
from tailrace.errors import RequestError
from tailrace.media import limits
from tests.images.support import part, user
from tests.support.server import wait_until
from tests.vision.support import TEMPLATE, picture, save_checkpoint

TILE_BYTES = 64 * 64 * 3


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = save_checkpoint("qwen3_vl", tmp_path_factory.mktemp("qwen3_vl")).folder
    before = set(psutil.Process().children())
    with LLM(folder, device="cpu", chat_template=TEMPLATE) as llm:
        (llm.worker,) = set(psutil.Process().children()) - before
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
