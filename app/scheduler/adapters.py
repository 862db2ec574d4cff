"""Which adapters are on the device. There is room for only a few, each under an adapter_index."""

from collections.abc import Iterable

from ..protocol import NO_ADAPTER
from .sequence import Sequence


class AdapterPool:
    """An adapter that no running sequence holds stays on the device until its room is needed."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._indices: dict[int, int] = {}  # by adapter, the least recently used first
        self._holders: dict[int, int] = {}  # of the busy ones
        self._draining = NO_ADAPTER

    def has_room(self, adapter: int) -> bool:
        return adapter == NO_ADAPTER or adapter in self._holders or len(self._holders) < self._size

    def may_pass(self, waiting: Iterable[Sequence]) -> Sequence | None:
        """The first that can start while the queue's head waits for room.

        One busy adapter takes no such newcomers, so the head's wait ends with its sequences.
        """
        if self._draining == NO_ADAPTER:
            self._draining = min(self._holders, key=self._holders.__getitem__)
        draining = self._draining
        for seq in waiting:
            if seq.adapter == NO_ADAPTER or draining != seq.adapter in self._holders:
                return seq
        return None

    def hold(self, adapter: int) -> int:
        """Returns its adapter_index."""
        indices, holders = self._indices, self._holders
        if adapter not in indices:
            if len(indices) < self._size:
                indices[adapter] = len(indices)
            else:
                indices[adapter] = indices.pop(next(a for a in indices if a not in holders))
        holders[adapter] = holders.get(adapter, 0) + 1
        return indices[adapter]

    def release(self, adapter: int) -> None:
        self._holders[adapter] -= 1
        if not self._holders[adapter]:
            del self._holders[adapter]
            self._indices[adapter], self._draining = self._indices.pop(adapter), NO_ADAPTER
