"""Keeps finished responses in memory, so that a request can name one instead of repeating it."""

import secrets
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass
from typing import Protocol

MAX_BYTES = 128 * 2**20
_ENTRY_BYTES, _ITEM_BYTES = 1024, 48  # what Python adds
_SECRET_DIGITS = 32

Owner = int | None  # the index of an API key


@dataclass(frozen=True)
class Stored:
    """As JSON. Each holds its whole conversation, so none needs another to stay."""

    input: list[bytes]
    output: list[bytes]
    response: bytes

    @property
    def size(self) -> int:
        items = sum(len(item) + _ITEM_BYTES for item in self.input + self.output)
        return _ENTRY_BYTES + items + len(self.response)


class Store(Protocol):
    async def get(self, owner: Owner, response_id: str) -> Stored | None: ...

    async def put(self, owner: Owner, response_id: str, stored: Stored) -> None: ...

    async def delete(self, owner: Owner, response_id: str) -> bool: ...


class MemoryStore:
    """When it is full, the key that holds the most loses what it has not used for longest."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._kept = defaultdict[Owner, OrderedDict[str, Stored]](OrderedDict)
        self._sizes = Counter[Owner]()

    async def get(self, owner: Owner, response_id: str) -> Stored | None:
        if stored := self._kept[owner].get(response_id):
            self._kept[owner].move_to_end(response_id)
        return stored

    async def put(self, owner: Owner, response_id: str, stored: Stored) -> None:
        self._kept[owner][response_id] = stored
        self._sizes[owner] += stored.size
        while self._sizes.total() > self._max_bytes:
            [(largest, _)] = self._sizes.most_common(1)
            await self.delete(largest, next(iter(self._kept[largest])))

    async def delete(self, owner: Owner, response_id: str) -> bool:
        if stored := self._kept[owner].pop(response_id, None):
            self._sizes[owner] -= stored.size
        return stored is not None


def new_response_id(routing_key: str) -> str:
    """Under Ray, the key sends the next turn to the replica that has the prefix."""
    return f"resp_{secrets.token_hex(_SECRET_DIGITS // 2)}{routing_key}"


def routing_key_in(response_id: str) -> str:
    return response_id.removeprefix("resp_")[_SECRET_DIGITS:]


def item_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def response_of(item_id: str) -> str:
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


def index_of(item_id: str) -> int | None:
    digits = item_id.rpartition("_")[2]
    return int(digits) if digits.isdecimal() and len(digits) < 10 else None
