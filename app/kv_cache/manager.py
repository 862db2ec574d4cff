"""Gives sequences their blocks in each cache group, and shares the blocks of equal prefixes."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import chain, zip_longest
from operator import attrgetter

from ..protocol import FULL_CACHE, CacheGroup, Image
from .groups import peak_blocks, pool_size
from .pool import BlockPool
from .snapshots import OUTPUT_BLOCKS, Snapshots, prompt_snapshots

NewBlocks = list[tuple[int, int, list[int]]]  # group, first table index, block ids
StateCopy = tuple[list[int], list[int]]  # the blocks to read, and those to write
_start = attrgetter("start")
_SUFFIXES = [b"", *map(int.to_bytes, range(255))]  # tell the groups' blocks of one hash apart


@dataclass(slots=True)
class GroupTable:
    first: int  # the table index of `blocks[0]`; a window has left those before it
    blocks: list[int]

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)


@dataclass(slots=True)
class StateTable:
    """One sequence's recurrent state. Its snapshots are named by how many tokens they hold."""

    blocks: list[int]
    restored_from: list[int]  # on admission, the blocks of the snapshot that it starts with
    planned: list[int]  # the next is last
    output_from: int  # snapshots beyond this replace each other
    saved: list[int]
    unconfirmed: dict[int, list[int]] = field(default_factory=dict)  # held, with their blocks


@dataclass(slots=True)
class BlockTable:
    """One sequence's blocks, in the order of its tokens."""

    salt: bytes = b""  # sequences share blocks only under the same salt
    images: Sequence[Image] = ()  # their placeholders are all alike, so their digests are hashed
    groups: list[GroupTable] = field(default_factory=list)  # empty unless it is running
    hashes: list[bytes] = field(default_factory=list)  # each covers all tokens up to its block
    length: int = 0  # in blocks; a cross group has a length of its own
    published: int = 0
    state: StateTable | None = None
    next_snapshot: int = 0  # if set, a chunk must end here, with no drafts before it


class CacheManager:
    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        reuse_prefixes: bool = True,
        groups: Sequence[CacheGroup] = FULL_CACHE,
        lookahead: int = 0,
    ) -> None:
        """The groups come in this order: full, window, and then cross or state.

        A block's contents also depend on the `lookahead` tokens after it, as a draft head's do.
        """
        self.pool = BlockPool(pool_size(groups, num_blocks))
        self.block_size, self.groups = block_size, groups
        self.reuse_prefixes, self._lookahead = reuse_prefixes, lookahead
        self._full = [at for at, group in enumerate(groups) if group.kind == "full"]
        self._windowed = [at for at, group in enumerate(groups) if group.kind == "window"]
        self._growing = self._full + self._windowed
        self._state_blocks = sum(group.blocks for group in groups)
        self._snapshots = Snapshots(self.pool, self._state_blocks)

    @property
    def usage(self) -> float:
        return 1 - self.pool.free / self.pool.size

    def admit(
        self,
        table: BlockTable,
        tokens: list[int],
        reusable: int,
        chunk: int,
        source_len: int = 0,
        reserved_tokens: int = 0,
    ) -> int | None:
        """Share the cached blocks of at most `reusable` tokens; allocate the source's and a state.

        Returns how many tokens are cached, or None unless there is room to compute all the rest,
        and `reserved_tokens` of other prompts.
        """
        size, pool = self.block_size, self.pool
        length, hits = reusable // size * self.reuse_prefixes, list[GroupTable]()
        for group in self._full:
            hits.append(GroupTable(0, self._find(table, tokens, group, 0, length)))
            length = hits[-1].end
        length = self._longest_window_hit(table, tokens, length)
        parting = length * size
        while self._state_blocks and length and not self._has_snapshot(table, tokens, length):
            length = self._longest_window_hit(table, tokens, length - 1)
        for hit in hits:
            del hit.blocks[length:]
        for group in self._windowed:
            first = self._first_needed(group, length * size)
            hits.append(GroupTable(first, self._find(table, tokens, group, first, length)))
        shared = [block for hit in hits for block in hit.blocks]
        held_by_others = sum(map(bool, map(pool.holders.__getitem__, shared)))
        needed = peak_blocks(self.groups, size, len(tokens), source_len, chunk)
        needed += -(-reserved_tokens // size) * len(self._growing)
        if needed - held_by_others > pool.free:
            return None
        pool.hold(shared)
        if source_len:
            hits.append(GroupTable(0, [pool.allocate() for _ in range(-(-source_len // size))]))
        table.groups, table.length, table.published = hits, length, length
        if self._state_blocks:
            self._admit_state(table, len(tokens), length * size, parting)
        return length * size

    def allocate(self, table: BlockTable, start: int, end: int) -> NewBlocks | None:
        """Get ready to compute the tokens from `start` to `end`. None if there is no room."""
        for group in self._windowed:
            held = table.groups[group]
            if (gone := self._first_needed(group, start) - held.first) > 0:
                self.pool.release(held.blocks[:gone])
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
        full = min(computed, len(tokens) - self._lookahead) // self.block_size
        while self.reuse_prefixes and table.published < full:
            index, content = table.published, self._hash(table, tokens, table.published)
            for group, held in enumerate(table.groups):
                if index >= held.first:
                    self.pool.publish(held.blocks[index - held.first], content + _SUFFIXES[group])
            table.published += 1
            if table.state and table.state.unconfirmed:
                self._publish_snapshot(table, table.state, table.published * self.block_size)

    def plan_snapshot(self, table: BlockTable, after: int) -> None:
        state, interval = table.state, OUTPUT_BLOCKS * self.block_size
        assert state
        in_output = (max(after, state.output_from) // interval + 1) * interval
        table.next_snapshot = state.planned.pop() if state.planned else in_output

    def take_snapshot(self, table: BlockTable, length: int) -> StateCopy | None:
        """Of a state that holds `length` tokens, before it goes on. None if there is no room."""
        state = table.state
        assert state
        if self.pool.free < self._state_blocks:
            return None
        blocks = state.unconfirmed[length] = self._allocate_state()
        if length <= table.published * self.block_size:
            self._publish_snapshot(table, state, length)
        return state.blocks, blocks

    def shares_prefix(
        self, table: BlockTable, tokens: list[int], other: BlockTable, length: int
    ) -> bool:
        """Whether the first `length` tokens are those that the other table has published."""
        index = length // self.block_size - 1
        return self._hash(table, tokens, index) == other.hashes[index]

    def next_change(self, table: BlockTable) -> int:
        """Below this many tokens, the table needs neither `allocate` nor `publish`."""
        blocks = min(table.length, table.published + 1) if self.reuse_prefixes else table.length
        return blocks * self.block_size

    def release(self, table: BlockTable) -> None:
        if state := table.state:
            self.pool.release(chain(state.blocks, *state.unconfirmed.values()))
            for length in state.saved:  # so that they last as long as the blocks that they need
                self._snapshots.use(self._content(table, length))
            table.state, table.next_snapshot = None, 0
        # The tail goes first, so that it is evicted before the prefix it depends on.
        tails = [held.blocks[::-1] for held in table.groups]
        if len(tails) > 1:
            tails = [[b for blocks in zip_longest(*tails) for b in blocks if b is not None]]
        self.pool.release(tails[0])
        table.groups, table.length, table.published = [], 0, 0

    def forget(self) -> None:
        """Drop every cached prefix. All tables must have been released."""
        self.pool = BlockPool(self.pool.size)
        self._snapshots = Snapshots(self.pool, self._state_blocks)

    def _admit_state(self, table: BlockTable, length: int, cached: int, parting: int) -> None:
        restored = self._snapshots.use(self._content(table, cached)) if cached else []
        planned = prompt_snapshots(length, cached, parting, self.block_size)
        blocks = self._allocate_state()
        if evicted := set(blocks).intersection(restored):  # so leave those as they are
            others = (block for block in blocks if block not in evicted)
            blocks = [block if block in evicted else next(others) for block in restored]
        table.state = StateTable(blocks, restored, planned, length, [cached] if cached else [])
        if self.reuse_prefixes:
            self.plan_snapshot(table, cached)

    def _allocate_state(self) -> list[int]:
        return [self.pool.allocate() for _ in range(self._state_blocks)]

    def _publish_snapshot(self, table: BlockTable, state: StateTable, length: int) -> None:
        if blocks := state.unconfirmed.pop(length, None):
            self._snapshots.publish(self._content(table, length), blocks)
            if state.saved and state.saved[-1] > state.output_from:
                self._snapshots.discard(self._content(table, state.saved.pop()))
            state.saved.append(length)

    def _has_snapshot(self, table: BlockTable, tokens: list[int], length: int) -> bool:
        return bool(self._snapshots.find(self._hash(table, tokens, length - 1)))

    def _content(self, table: BlockTable, length: int) -> bytes:
        return table.hashes[length // self.block_size - 1]

    def _first_needed(self, group: int, position: int) -> int:
        """The first block that a group reads for the token at this position."""
        window = self.groups[group].window
        return max(position - window + 1, 0) // self.block_size if window else 0

    def _find(
        self, table: BlockTable, tokens: list[int], group: int, first: int, end: int
    ) -> list[int]:
        """A group's cached blocks from index `first` on, until one is missing."""
        blocks, find, suffix = [], self.pool.find, _SUFFIXES[group]
        for index in range(first, end):
            if (block := find(self._hash(table, tokens, index) + suffix)) is None:
                break
            blocks.append(block)
        return blocks

    def _longest_window_hit(self, table: BlockTable, tokens: list[int], length: int) -> int:
        """In blocks, at most `length`. A window needs just the last few."""
        for index in reversed(range(length if self._windowed else 0)):
            end = length * self.block_size
            readers = [at for at in self._windowed if index >= self._first_needed(at, end)]
            if not readers:
                break
            content = self._hash(table, tokens, index)
            if any(self.pool.find(content + _SUFFIXES[group]) is None for group in readers):
                length = index
        return length

    def _hash(self, table: BlockTable, tokens: list[int], index: int) -> bytes:
        hashes, size = table.hashes, self.block_size
        while len(hashes) <= index:
            parent = hashes[-1] if hashes else sha256(b"salt:" + table.salt).digest()
            start = len(hashes) * size
            content = array("i", tokens[start : start + size + self._lookahead]).tobytes()
            if images := table.images:
                first, last = (bisect_left(images, at, key=_start) for at in (start, start + size))
                for image in images[first:last]:
                    content += image.start.to_bytes(4) + image.digest
            hashes.append(sha256(b"block:" + parent + content).digest())
        return hashes[index]
