"""Has requests with images take turns, so that their pixels cannot fill the memory or the disk."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakKeyDictionary

from ..errors import OverloadedError
from ..generation.service import Service
from ..media import limits

_RETRY_SECONDS = 0.05


class _Line:
    def __init__(self) -> None:
        self.turns, self.length = asyncio.Semaphore(limits.PREPARED_AT_ONCE), 0


_lines = WeakKeyDictionary[Service, _Line]()


@asynccontextmanager
async def turn_for_images(service: Service) -> AsyncIterator[None]:
    """Waits while the engine's sequences hold too many. Submit the request right after leaving."""
    line, settings = _lines.setdefault(service, _Line()), service.settings
    if line.length >= settings.max_num_seqs + settings.max_waiting_requests:
        raise OverloadedError(f"{line.length} requests with images are waiting; retry shortly.")
    line.length += 1
    try:
        async with line.turns:
            while _held_bytes(service) > limits.MAX_HELD_BYTES:  # noqa: ASYNC110
                await asyncio.sleep(_RETRY_SECONDS)
            yield
    finally:
        line.length -= 1


def _held_bytes(service: Service) -> int:
    scheduler = service.engine.scheduler
    # A request's choices share one list.
    prompts = {id(seq.images): seq.images for seq in scheduler.running + scheduler.waiting}
    return sum(len(tile.pixels) for tiles in prompts.values() for tile in tiles)
