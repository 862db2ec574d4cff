"""Reference-counted blocks, and the index that finds a block by its contents."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    """A block that nobody holds keeps its contents, and stays findable, until it is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders = [0] * size
        self._blank = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}
        self.find = self._block_by_hash.get

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def allocate(self) -> int:
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._block_by_hash[self._hash_by_block.pop(block)]
        self.holders[block] = 1
        return block

    def hold(self, blocks: Iterable[int]) -> None:
        holders = self.holders
        for block in blocks:
            if not holders[block]:
                del self._idle[block]
            holders[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        """They are evicted in this order."""
        holders = self.holders
        for block in blocks:
            holders[block] -= 1
            if holders[block]:
                continue
            if block in self._hash_by_block:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def publish(self, block: int, content_hash: bytes) -> None:
        """Make a full block findable, unless a twin already is."""
        if self._block_by_hash.setdefault(content_hash, block) == block:
            self._hash_by_block[block] = content_hash

    def discard(self, content_hash: bytes) -> None:
        """Forget an idle block's contents, so that it is used before anything is evicted."""
        if (block := self._block_by_hash.pop(content_hash, None)) is not None:
            del self._hash_by_block[block], self._idle[block]
            self._blank.append(block)
