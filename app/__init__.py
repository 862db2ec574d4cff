"""Tailrace, an inference server for language models."""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import TailraceError

if TYPE_CHECKING:
    from .llm import LLM, Result
    from .quantizer.run import QuantizeResult, quantize

__all__ = ["LLM", "QuantizeResult", "Result", "TailraceError", "quantize"]

_HOMES = {
    "LLM": ".llm",
    "QuantizeResult": ".quantizer.run",
    "Result": ".llm",
    "quantize": ".quantizer.run",
}


def __getattr__(name: str) -> object:
    """Workers import this package too, and must not wait for the front process's libraries."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
