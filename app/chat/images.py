"""Makes a conversation's images ready for the model, or leaves them out if it reads only text."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import SupportsBytes

from msgspec import structs

from ..errors import RequestError
from ..generation.prompts import too_long
from ..generation.service import Service
from ..media import files, heap, limits, urls
from ..media.limits import MAX_PIXELS, MAX_REQUEST_PIXELS, MAX_RESIZED_PIXELS, BadImage, ByteBudget
from ..media.spool import Spool
from ..vision.processor import ImageProcessor, PreparedImage
from .content import Image, join_parts, split_parts
from .conversation import Conversation, Message

_AT_ONCE = 4
_decoders = ThreadPoolExecutor(_AT_ONCE, "images")  # the default pool is left to text
_NOTE = "[The image is left out: this model reads only text.]"


class _DecodedPixels:
    """All threads together hold no more of them than one image may have."""

    def __init__(self) -> None:
        self._free, self._changed = MAX_PIXELS, threading.Condition()
        self._first = threading.Lock()  # or small images would pass a large one for ever

    @contextmanager
    def held(self, count: int) -> Iterator[None]:
        with self._first, self._changed:
            self._changed.wait_for(lambda: self._free >= count)
            self._free -= count
        try:
            yield
        finally:
            with self._changed:
                self._free += count
                self._changed.notify()


_decoded = _DecodedPixels()


def without_images(service: Service, conversation: Conversation) -> Conversation:
    """Claude Code knows the refusal's first words, and tries again without the image."""
    for image in conversation.images:
        if not image.may_be_left_out:
            raise RequestError(
                f"Could not process image: {service.name} reads only text, since "
                f"{service.info.image_refusal}; send the message without it.",
                image.param,
                "unsupported_parameter",
            )

    def noted(message: Message) -> Message:
        parts = split_parts(message.content, {image.mark: image for image in message.images})
        content, _ = join_parts(part if isinstance(part, str) else _NOTE for part in parts)
        return replace(message, content=content, images=())

    messages = [noted(message) if message.images else message for message in conversation.messages]
    return replace(conversation, messages=messages)


async def prepare_images(
    service: Service, processor: ImageProcessor, images: list[Image], only_count: bool
) -> dict[Image, PreparedImage]:
    """Sets each one's `placeholders`. To count tokens, no pixels need be kept."""
    if len(images) > (most := service.settings.max_images):
        raise RequestError(
            f"The request has {len(images)} images, and --limit-mm-per-prompt allows {most}.",
            images[0].param,
        )
    loop, max_len = asyncio.get_running_loop(), service.info.max_model_len
    budget, pixels, resized, tokens = ByteBudget(), 0, 0, 0
    prepared: dict[Image, PreparedImage] = {}
    loads: dict[Image, int] = {}
    file_spool, tile_spool = Spool(limits.FILES_IN_MEMORY), Spool(limits.RESIZED_IN_MEMORY)

    def measure(image: Image, file: bytes) -> int:
        header = files.read_header(file)
        image.file = image.file or file_spool.keep(file)
        loads[image] = _load(header, processor.largest_tile(max_len)[0])
        return header.counted

    async def read(image: Image) -> None:
        nonlocal pixels
        if image.file is not None:
            file = await asyncio.to_thread(bytes, image.file)
        elif urls.is_data_url(image.url):
            file = await asyncio.to_thread(urls.read_data_url, image.url, budget)
        else:
            file = await urls.fetch(image.url, service.settings.media_domains, budget)
        size = await asyncio.to_thread(measure, image, file)
        if (pixels := pixels + size) > MAX_REQUEST_PIXELS:
            raise BadImage(f"a request's images may have {MAX_REQUEST_PIXELS:,} pixels in all")

    async def decode(image: Image) -> None:
        nonlocal resized, tokens
        if only_count and image.placeholders:
            return
        file, spool = image.file or b"", None if only_count else tile_spool
        ready = await loop.run_in_executor(
            _decoders, _prepare, processor, file, loads[image], spool
        )
        image.placeholders = ready.text
        if not only_count:
            prepared[image], image.file = ready, None
            if (tokens := tokens + ready.token_count) > max_len:
                raise too_long(f"the images alone have {tokens} or more", max_len, image.param)
            resized += sum(tile.width * tile.height for tile in ready.tiles)
            if resized > MAX_RESIZED_PIXELS:
                limit = f"{MAX_RESIZED_PIXELS:,} pixels in all"
                raise BadImage(f"resized for this model, a request's images may have {limit}")

    # Every header is checked before any file is decoded.
    await _for_each(images, read)
    await _for_each(images, decode)
    return prepared


def _load(header: files.Header, tile_width: int) -> int:
    """In pixels of 8 bytes. Resizing holds three copies of 4, and may first stretch every row."""
    resizing = (3 * header.width + tile_width) * header.height // 2
    return min(max(header.counted, resizing), MAX_PIXELS)


def _prepare(
    processor: ImageProcessor, file: SupportsBytes, load: int, spool: Spool | None
) -> PreparedImage:
    """Without a spool, the tiles are dropped."""
    try:
        with _decoded.held(load):
            if load > MAX_PIXELS // 2:
                heap.trim()
            ready = processor.prepare(files.decode(bytes(file)))
            kept = (structs.replace(t, pixels=spool.keep(t.pixels)) for t in ready.tiles if spool)
            return replace(ready, tiles=list(kept))
    except RequestError as error:
        raise BadImage(str(error)[0].lower() + str(error)[1:].rstrip(".")) from None


async def _for_each(images: list[Image], work: Callable[[Image], Awaitable[None]]) -> None:
    """A few at a time, so that requests take turns. The first failure ends the rest."""
    remaining = enumerate(images, 1)

    async def take_turns() -> None:
        for number, image in remaining:
            with _named(number, image):
                await work(image)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in images[:_AT_ONCE]:
                group.create_task(take_turns())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


@contextmanager
def _named(number: int, image: Image) -> Iterator[None]:
    try:
        yield
    except BadImage as cause:
        raise RequestError(
            f"Could not process image {number}: {cause}.", image.param, "invalid_image"
        ) from None
