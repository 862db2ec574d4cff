"""Gives sequences their blocks, and shares the blocks of equal prefixes."""

from array import array
from dataclasses import dataclass, field
from hashlib import sha256

from .pool import BlockPool


@dataclass(slots=True)
class BlockTable:
    """One sequence's blocks, in the order of its tokens."""

    salt: bytes = b""  # sequences share blocks only under the same salt
    blocks: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)  # each covers all tokens up to its block
    published: int = 0


class CacheManager:
    def __init__(self, num_blocks: int, block_size: int, reuse_prefixes: bool = True) -> None:
        self.pool = BlockPool(num_blocks)
        self.block_size = block_size
        self.reuse_prefixes = reuse_prefixes

    @property
    def usage(self) -> float:
        return 1 - self.pool.free / self.pool.size

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def admit(self, table: BlockTable, tokens: list[int], reusable: int) -> int | None:
        """Find blocks for all of `tokens`, sharing at most the first `reusable` of them.

        Returns how many tokens are cached already, or None if there is no room.
        """
        hits: list[int] = []
        for index in range(reusable // self.block_size if self.reuse_prefixes else 0):
            block = self.pool.find(self._hash(table, tokens, index))
            if block is None:
                break
            hits.append(block)
        held_by_others = sum(self.pool.holders[block] > 0 for block in hits)
        if self.blocks_for(len(tokens)) - held_by_others > self.pool.free:
            return None
        for block in hits:
            self.pool.hold(block)
        table.blocks, table.published = hits, len(hits)
        self.grow(table, len(tokens))
        return table.published * self.block_size

    def grow(self, table: BlockTable, tokens: int) -> bool:
        """Extend the table to hold `tokens` tokens; false if there is no room."""
        missing = self.blocks_for(tokens) - len(table.blocks)
        if missing > self.pool.free:
            return False
        table.blocks.extend(self.pool.allocate() for _ in range(missing))
        return True

    def publish(self, table: BlockTable, tokens: list[int], computed: int) -> None:
        """Offer the full blocks whose tokens are both computed and confirmed."""
        full = min(computed, len(tokens)) // self.block_size
        while self.reuse_prefixes and table.published < full:
            index = table.published
            self.pool.publish(table.blocks[index], self._hash(table, tokens, index))
            table.published += 1

    def next_change(self, table: BlockTable) -> int:
        """Below this many tokens, the table needs neither `grow` nor `publish`."""
        held = len(table.blocks)
        return (min(held, table.published + 1) if self.reuse_prefixes else held) * self.block_size

    def release(self, table: BlockTable) -> None:
        # The tail goes first, so that it is evicted before the prefix it depends on.
        for block in reversed(table.blocks):
            self.pool.release(block)
        table.blocks, table.published = [], 0

    def forget(self) -> None:
        """Drop every cached prefix. All tables must have been released."""
        self.pool = BlockPool(self.pool.size)

    def _hash(self, table: BlockTable, tokens: list[int], index: int) -> bytes:
        hashes, size = table.hashes, self.block_size
        while len(hashes) <= index:
            parent = hashes[-1] if hashes else sha256(b"salt:" + table.salt).digest()
            start = len(hashes) * size
            content = array("i", tokens[start : start + size]).tobytes()
            hashes.append(sha256(b"block:" + parent + content).digest())
        return hashes[index]
