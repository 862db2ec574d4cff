"""What start-up finds by trial. A worker that replaces another is told, and skips the trials."""

from collections.abc import Callable, Iterable

FINDINGS: dict[str, list[int]] = {}


def remembered(key: str, find: Callable[[], Iterable[int]]) -> list[int]:
    """Ranks pool their findings, so `key` must name all that differs between their trials."""
    if key not in FINDINGS:
        FINDINGS[key] = [int(value) for value in find()]
    return FINDINGS[key]
