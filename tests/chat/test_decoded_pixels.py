"""A small file can hold a huge image, so the threads that decode share one limit."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from tailrace.chat.content import Image
from tailrace.chat.images import prepare_images
from tailrace.media import files
from tests.images.support import claiming, data_url

SERVICE = SimpleNamespace(
    settings=SimpleNamespace(max_images=4), info=SimpleNamespace(max_model_len=9)
)


@pytest.mark.parametrize(("size", "together"), [((7000, 7000), 1), ((4000, 3000), 4)])
def test_large_images_take_turns(monkeypatch, size, together):
    inside, counts, all_in = set(), [], threading.Event()

    def prepare(_image):
        inside.add(threading.get_ident())
        counts.append(len(inside))
        if len(inside) == 4:
            all_in.set()
        all_in.wait(0.05 if together == 1 else 10)
        inside.remove(threading.get_ident())
        return SimpleNamespace(text="x")

    monkeypatch.setattr(files, "decode", lambda _: None)
    images = [Image(data_url(claiming(*size))) for _ in range(4)]
    asyncio.run(prepare_images(SERVICE, SimpleNamespace(prepare=prepare), images, True))
    assert (len(counts), max(counts)) == (4, together)
