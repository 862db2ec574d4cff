"""A small file can hold a huge image, so the threads that decode share one limit."""

import asyncio
import threading
import tracemalloc
from hashlib import sha256
from types import SimpleNamespace

import pytest

from tailrace.chat.content import Image
from tailrace.chat.images import prepare_images
from tailrace.media import files
from tailrace.vision.processor import PreparedImage, make_tile
from tests.images.support import claiming, data_url, drawn

SERVICE = SimpleNamespace(
    settings=SimpleNamespace(max_images=4), info=SimpleNamespace(max_model_len=9)
)


@pytest.mark.parametrize(
    ("size", "together"),
    [((7000, 7000), 1), ((5000, 3000), 1), ((9, 60_000), 1), ((1920, 1080), 4)],
)
def test_large_images_take_turns(monkeypatch, size, together):
    inside, counts, all_in = set(), [], threading.Event()

    def prepare(_image):
        inside.add(threading.get_ident())
        counts.append(len(inside))
        if len(inside) == 4:
            all_in.set()
        all_in.wait(0.05 if together == 1 else 10)
        inside.remove(threading.get_ident())
        return PreparedImage("x", [])

    monkeypatch.setattr(files, "decode", lambda _: None)
    images = [Image(data_url(claiming(*size))) for _ in range(4)]
    processor = SimpleNamespace(prepare=prepare, largest_tile=lambda _: (4096, 4096))
    asyncio.run(prepare_images(SERVICE, processor, images, True))
    assert (len(counts), max(counts)) == (4, together)


def test_a_requests_resized_pixels_do_not_stay_in_memory():
    processor = SimpleNamespace(
        prepare=lambda image: PreparedImage("x", [make_tile(image.resize((2048, 2048), 0), 1, 1)]),
        largest_tile=lambda _: (2048, 2048),
    )
    images = [Image(data_url(drawn(colour))) for colour in ("red", "green", "blue", "black")]
    tracemalloc.start()
    try:
        prepared = asyncio.run(prepare_images(SERVICE, processor, images, False))
        assert tracemalloc.get_traced_memory()[0] < 2**24
    finally:
        tracemalloc.stop()
    for (tile,) in (ready.tiles for ready in prepared.values()):
        assert sha256(bytes(tile.pixels)).digest() == tile.digest
