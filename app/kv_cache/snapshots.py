"""Copies of recurrent states, kept in idle blocks. A state cannot rewind, so a hit needs one."""

from .pool import BlockPool

# A snapshot is as large as a thousand tokens of keys, so a prompt gets only a few, about this far
# before its end. The first is early enough for a template that drops the opening of a thought. The
# others serve a prompt that ends otherwise, such as another question after the same system prompt.
_BEFORE_PROMPT_END = 24, 256, 2048, 16384
OUTPUT_BLOCKS = 4  # between snapshots of the output, each of which replaces the last


def prompt_snapshots(length: int, cached: int, parting: int, block_size: int) -> list[int]:
    """After how many tokens to take each, the last first. Other prompts part at `parting`."""
    nearest, *farther = ((length - back) // block_size * block_size for back in _BEFORE_PROMPT_END)
    if nearest <= 0:
        nearest = (length - 1) // block_size * block_size
    worthwhile = (at for at in farther if at - cached >= 2 * (length - at))
    wanted = {nearest, min(parting, nearest), *worthwhile}
    return sorted((at for at in wanted if at > cached), reverse=True)


class Snapshots:
    """Finds a snapshot by the hash of its tokens. It is lost once any of its blocks is evicted."""

    def __init__(self, pool: BlockPool, blocks: int) -> None:
        self._pool = pool
        self._suffixes = [b"state" + index.to_bytes(4) for index in range(blocks)]

    def find(self, content: bytes) -> list[int]:
        """Its blocks, or none."""
        blocks = []
        for suffix in self._suffixes:
            if (block := self._pool.find(content + suffix)) is None:
                return []
            blocks.append(block)
        return blocks

    def publish(self, content: bytes, blocks: list[int]) -> None:
        """And release the blocks."""
        for block, suffix in zip(blocks, self._suffixes, strict=True):
            self._pool.publish(block, content + suffix)
        self._pool.release(blocks)

    def use(self, content: bytes) -> list[int]:
        """Like `find`, and the blocks become the last to be evicted."""
        self._pool.hold(blocks := self.find(content))
        self._pool.release(blocks)
        return blocks

    def discard(self, content: bytes) -> None:
        for suffix in self._suffixes:
            self._pool.discard(content + suffix)
