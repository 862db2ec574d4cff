"""Sorts a model's layers into cache groups, and counts the blocks that the groups need.

A group is a set of layers that keep the same tokens, and so share a block table. All groups have
the same room in a block, so that any of them can use any block of the one pool.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ..protocol import CacheGroup

_MOST_GROUPS = 8  # each costs the host an attention plan in every step
_MOST_UNEQUAL_GROUPS = 12  # small pages take more groups to fill a block


@dataclass(frozen=True)
class Grouping:
    groups: list[CacheGroup]
    of_layer: list[int]


def group_layers(windows: Sequence[int], sizes: Sequence[int] = ()) -> Grouping:
    """For each layer: how many tokens it keeps, or 0 for all; and the size of one."""
    kinds = list(zip(windows, sizes or [1] * len(windows), strict=True))
    counts = Counter(kinds) or {(0, 1): 1}
    unit = math.lcm(*(size for _, size in counts))

    def group_count(room: int) -> int:
        return sum(-(-count * size // room) for (_, size), count in counts.items())

    most = max(_MOST_UNEQUAL_GROUPS if len(set(sizes)) > 1 else _MOST_GROUPS, len(counts))
    rooms = range(max(counts.values()) * unit, 0, -unit)
    few = [room for room in rooms if group_count(room) <= most]
    room = min(few, key=lambda room: room * group_count(room))  # the least that goes unused
    groups, of_layer = list[CacheGroup](), [0] * len(kinds)
    for (window, size), count in sorted(counts.items()):
        layers = [index for index, kind in enumerate(kinds) if kind == (window, size)]
        for number, layer in enumerate(layers):
            of_layer[layer] = len(groups) + number * size // room
        group = CacheGroup("window", window) if window else CacheGroup("full")
        groups += [group] * -(-count * size // room)
    return Grouping(groups, of_layer)


def pool_size(groups: Sequence[CacheGroup], num_blocks: int) -> int:
    """The blocks that give every layer `num_blocks`, with one recurrent state beside them.

    A cross group uses the same layers again.
    """
    growing = sum(group.kind in ("full", "window") for group in groups)
    return num_blocks * growing + sum(group.blocks for group in groups)


def peak_blocks(
    groups: Sequence[CacheGroup], block_size: int, tokens: int, source_tokens: int, chunk: int
) -> int:
    """The most blocks that a sequence holds on its way to `tokens`, `chunk` tokens at a time."""
    total = 0
    for group in groups:
        blocks = -(-(source_tokens if group.kind == "cross" else tokens) // block_size)
        if group.kind == "window":
            blocks = min(blocks, -(-(group.window - 1 + chunk) // block_size) + 1)
        total += group.blocks or blocks
    return total
