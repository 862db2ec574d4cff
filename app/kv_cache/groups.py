"""Sorts a model's layers into cache groups, and counts the blocks that the groups need.

A group is a set of layers that keep the same tokens, and so share a block table. All groups have
room for the same number of layers, so that any of them can use any block of the one pool.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ..protocol import CacheGroup

_MOST_GROUPS = 8  # each costs the host an attention plan in every step


@dataclass(frozen=True)
class Grouping:
    groups: list[CacheGroup]
    layers_per_block: int
    places: list[tuple[int, int]]  # for each layer: its group, and its part of that group's blocks


def group_layers(windows: Sequence[int], cross: bool = False) -> Grouping:
    """`windows` has how many tokens each layer keeps, or 0 for all. A `cross` group comes last."""
    counts = Counter(windows) or {0: 1}

    def group_count(size: int) -> int:
        return sum(-(-count // size) for count in counts.values())

    sizes = range(max(counts.values()), 0, -1)
    few = [size for size in sizes if group_count(size) <= max(_MOST_GROUPS, len(counts))]
    size = min(few, key=lambda size: size * group_count(size))  # the least unused room
    groups, places = list[CacheGroup](), [(0, 0)] * len(windows)
    for window in sorted(counts):
        layers = [index for index, kept in enumerate(windows) if kept == window]
        for number, layer in enumerate(layers):
            places[layer] = len(groups) + number // size, number % size
        group = CacheGroup("window", window) if window else CacheGroup("full")
        groups += [group] * -(-counts[window] // size)
    return Grouping(groups + [CacheGroup("cross")] * cross, size, places)


def pool_size(groups: Sequence[CacheGroup], num_blocks: int) -> int:
    """The blocks that give every layer `num_blocks`. A cross group uses the same layers again."""
    return num_blocks * sum(group.kind != "cross" for group in groups)


def peak_blocks(
    groups: Sequence[CacheGroup], block_size: int, tokens: int, source_tokens: int, chunk: int
) -> int:
    """The most blocks that a sequence holds on its way to `tokens`, `chunk` tokens at a time."""
    total = 0
    for group in groups:
        blocks = -(-(source_tokens if group.kind == "cross" else tokens) // block_size)
        if group.kind == "window":
            blocks = min(blocks, -(-(group.window - 1 + chunk) // block_size) + 1)
        total += blocks
    return total
