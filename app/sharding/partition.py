"""Which heads, features and vocabulary rows belong to a rank."""

from dataclasses import dataclass

from ..errors import StartupError

ALIGNMENT = 64  # matrix kernels are fastest on multiples of this


def share(total: int, parts: int, index: int) -> range:
    """Cut range(total) into nearly equal parts, the larger ones first."""
    size, extra = divmod(total, parts)
    start = index * size + min(index, extra)
    return range(start, start + size + (index < extra))


def scaled(items: range, size: int) -> range:
    return range(items.start * size, items.stop * size)


def shifted(items: range, by: int) -> range:
    return range(items.start + by, items.stop + by, items.step)


def feature_share(total: int, ranks: int, rank: int) -> range:
    unit = ALIGNMENT if total % ALIGNMENT == 0 and total >= 8 * ALIGNMENT * ranks else 1
    return scaled(share(total // unit, ranks, rank), unit)


def vocabulary_share(total: int, ranks: int, rank: int) -> range:
    """Equal shares, as an all-gather needs. The last may reach past the vocabulary."""
    size = -(-total // (ranks * ALIGNMENT)) * ALIGNMENT
    return range(rank * size, (rank + 1) * size)


@dataclass(frozen=True)
class HeadShare:
    """A rank's query heads, and the KV heads that they read."""

    query: range
    kv: range

    @property
    def group(self) -> int:
        return len(self.query) // len(self.kv)


def head_share(heads: int, kv_heads: int, ranks: int, rank: int) -> HeadShare:
    """Whole groups where there are enough; otherwise several ranks split one group."""
    if ranks > heads:
        raise StartupError(
            f"The model has {heads} attention heads, so --tensor-parallel-size cannot be {ranks}."
        )
    group = heads // kv_heads
    if kv_heads >= ranks:
        kv = share(kv_heads, ranks, rank)
        return HeadShare(scaled(kv, group), kv)
    head = next(head for head in range(kv_heads) if rank in share(ranks, kv_heads, head))
    sharers = share(ranks, kv_heads, head)
    within = share(group, len(sharers), rank - sharers.start)
    first = head * group + within.start
    return HeadShare(range(first, first + len(within)), range(head, head + 1))
