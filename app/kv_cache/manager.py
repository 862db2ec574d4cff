"""Gives sequences their blocks in each cache group, and shares the blocks of equal prefixes."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256

from ..protocol import FULL_CACHE, CacheGroup
from .groups import peak_blocks, pool_size
from .pool import BlockPool

NewBlocks = list[tuple[int, int, list[int]]]  # group, first table index, block ids


@dataclass(slots=True)
class GroupTable:
    first: int  # the table index of `blocks[0]`; a window has left those before it
    blocks: list[int]

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)


@dataclass(slots=True)
class BlockTable:
    """One sequence's blocks, in the order of its tokens."""

    salt: bytes = b""  # sequences share blocks only under the same salt
    groups: list[GroupTable] = field(default_factory=list)  # empty unless it is running
    hashes: list[bytes] = field(default_factory=list)  # each covers all tokens up to its block
    length: int = 0  # in blocks; a cross group has a length of its own
    published: int = 0


class CacheManager:
    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        reuse_prefixes: bool = True,
        groups: Sequence[CacheGroup] = FULL_CACHE,
    ) -> None:
        self.pool = BlockPool(pool_size(groups, num_blocks))
        self.block_size, self.groups = block_size, groups
        self.reuse_prefixes = reuse_prefixes
        self._growing = [at for at, group in enumerate(groups) if group.kind != "cross"]
        self._full = [at for at, group in enumerate(groups) if group.kind == "full"]
        self._windowed = [at for at, group in enumerate(groups) if group.kind == "window"]

    @property
    def usage(self) -> float:
        return 1 - self.pool.free / self.pool.size

    def admit(
        self, table: BlockTable, tokens: list[int], reusable: int, chunk: int, source_len: int = 0
    ) -> int | None:
        """Share the cached blocks of at most `reusable` tokens, and allocate the source's.

        Returns how many tokens are cached, or None unless there is room to compute all the rest.
        """
        size, pool = self.block_size, self.pool
        length = self._longest_hit(table, tokens, reusable // size) if self.reuse_prefixes else 0
        hits = []
        for group in range(len(self.groups)):
            first = self._first_needed(group, length * size)
            keys = (_key(table.hashes[index], group) for index in range(first, length))
            hits.append(GroupTable(first, list(map(pool.__getitem__, keys))))
        held_by_others = sum(pool.holders[block] > 0 for hit in hits for block in hit.blocks)
        needed = peak_blocks(self.groups, size, len(tokens), source_len, chunk)
        if needed - held_by_others > pool.free:
            return None
        for hit in hits:
            for block in hit.blocks:
                pool.hold(block)
        if source_len:
            hits[-1].blocks += (pool.allocate() for _ in range(-(-source_len // size)))
        table.groups, table.length, table.published = hits, length, length
        return length * size

    def allocate(self, table: BlockTable, start: int, end: int) -> NewBlocks | None:
        """Get ready to compute the tokens from `start` to `end`. None if there is no room."""
        for group in self._windowed:
            held = table.groups[group]
            if (gone := self._first_needed(group, start) - held.first) > 0:
                for block in held.blocks[:gone]:
                    self.pool.release(block)
                held.first, held.blocks = held.first + gone, held.blocks[gone:]
        if (missing := -(-end // self.block_size) - table.length) <= 0:
            return []
        if missing * len(self._growing) > self.pool.free:
            return None
        added = []
        for group in self._growing:
            blocks = [self.pool.allocate() for _ in range(missing)]
            table.groups[group].blocks += blocks
            added.append((group, table.length, blocks))
        table.length += missing
        return added

    def publish(self, table: BlockTable, tokens: list[int], computed: int) -> None:
        """Offer the full blocks whose tokens are both computed and confirmed."""
        full = min(computed, len(tokens)) // self.block_size
        while self.reuse_prefixes and table.published < full:
            index, content = table.published, self._hash(table, tokens, table.published)
            for group, held in enumerate(table.groups):
                if index >= held.first:
                    self.pool.publish(held.blocks[index - held.first], _key(content, group))
            table.published += 1

    def next_change(self, table: BlockTable) -> int:
        """Below this many tokens, the table needs neither `allocate` nor `publish`."""
        blocks = min(table.length, table.published + 1) if self.reuse_prefixes else table.length
        return blocks * self.block_size

    def release(self, table: BlockTable) -> None:
        # The tail goes first, so that it is evicted before the prefix it depends on.
        for index in reversed(range(max(held.end for held in table.groups))):
            for held in table.groups:
                if 0 <= index - held.first < len(held.blocks):
                    self.pool.release(held.blocks[index - held.first])
        table.groups, table.length, table.published = [], 0, 0

    def forget(self) -> None:
        """Drop every cached prefix. All tables must have been released."""
        self.pool = BlockPool(self.pool.size)

    def _first_needed(self, group: int, position: int) -> int:
        """The first block that a group reads for the token at this position."""
        window = self.groups[group].window
        return max(position - window + 1, 0) // self.block_size if window else 0

    def _longest_hit(self, table: BlockTable, tokens: list[int], length: int) -> int:
        """In blocks, at most `length`. A full group needs all before it, a window just the last."""
        for group in self._full:
            for index in range(length):
                if _key(self._hash(table, tokens, index), group) not in self.pool:
                    length = index
                    break
        for index in reversed(range(length if self._windowed else 0)):
            end = length * self.block_size
            readers = [at for at in self._windowed if index >= self._first_needed(at, end)]
            if not readers:
                break
            content = self._hash(table, tokens, index)
            if any(_key(content, group) not in self.pool for group in readers):
                length = index
        return length

    def _hash(self, table: BlockTable, tokens: list[int], index: int) -> bytes:
        hashes, size = table.hashes, self.block_size
        while len(hashes) <= index:
            parent = hashes[-1] if hashes else sha256(b"salt:" + table.salt).digest()
            start = len(hashes) * size
            content = array("i", tokens[start : start + size]).tobytes()
            hashes.append(sha256(b"block:" + parent + content).digest())
        return hashes[index]


def _key(content_hash: bytes, group: int) -> bytes:
    return content_hash + group.to_bytes()
