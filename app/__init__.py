"""Tailrace, an inference server for language models."""

from typing import TYPE_CHECKING

from .errors import TailraceError

if TYPE_CHECKING:
    from .llm import LLM, Result

__all__ = ["LLM", "Result", "TailraceError"]


def __getattr__(name: str) -> object:
    """Workers import this package too, and must not wait for the front process's libraries."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import llm

    return getattr(llm, name)
