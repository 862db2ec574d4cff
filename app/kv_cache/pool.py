"""Reference-counted blocks, and the index that finds a block by its contents."""

from collections import OrderedDict


class BlockPool:
    """A block that nobody holds keeps its contents, and stays findable, until it is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders = [0] * size
        self._blank = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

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

    def hold(self, block: int) -> None:
        self._idle.pop(block, None)
        self.holders[block] += 1

    def release(self, block: int) -> None:
        self.holders[block] -= 1
        if self.holders[block]:
            return
        if block in self._hash_by_block:
            self._idle[block] = None
        else:
            self._blank.append(block)

    def publish(self, block: int, content_hash: bytes) -> None:
        """Make a full block findable, unless a twin already is."""
        if self._block_by_hash.setdefault(content_hash, block) == block:
            self._hash_by_block[block] = content_hash

    def __contains__(self, content_hash: bytes) -> bool:
        return content_hash in self._block_by_hash

    def __getitem__(self, content_hash: bytes) -> int:
        return self._block_by_hash[content_hash]
