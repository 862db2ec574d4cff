"""What an output must look like, written as grammars in llguidance's dialect of Lark."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from llguidance import regex_to_lark

from . import ambiguity, sandbox

MAX_GRAMMAR_BYTES = 2**20
_CACHED_BYTES = 2**15


@dataclass(frozen=True)
class Constraint:
    """`write` may be slow, so it is called off the event loop.

    It returns an expression, followed by any rules that the expression names.
    """

    write: Callable[[], str]
    param: str  # the request's field, for errors


def check_size(encoded: bytes) -> None:
    if len(encoded) > MAX_GRAMMAR_BYTES:
        raise ValueError(f"it is over {MAX_GRAMMAR_BYTES // 2**20} MiB")


def json_value(schema: dict[str, Any], lenient: bool = False) -> str:
    """Only values that fit, or a ValueError. `lenient` passes over what cannot be enforced."""
    check_size(msgspec.json.encode(schema))  # `json` would hold the GIL far longer over a huge one
    text = json.dumps(schema)
    return (_cached_json if len(text) <= _CACHED_BYTES else _json)(text, lenient)


def _json(text: str, lenient: bool) -> str:
    return sandbox.call(_rewrite, text, lenient)


_cached_json = functools.lru_cache(1024)(_json)  # an agent sends the same tools with every turn


def _rewrite(text: str, lenient: bool) -> str:
    from .json_schema import expression  # only the sandbox needs its libraries

    return expression(text, lenient)


def regex(pattern: str) -> str:
    r"""`\d` is 0 to 9: whoever asks for digits means to parse them."""
    check_size(pattern.encode())
    return f"/{regex_to_lark(pattern, 'd')}/"


def checked_regex(pattern: str) -> str:
    """For a client's pattern, which must not fail partway through the output."""
    if is_too_ambiguous(pattern):
        raise ValueError(f"the regex {ambiguity.ADVICE}")
    return regex(pattern)


def is_too_ambiguous(pattern: str) -> bool:
    trial = _cached_trial if len(pattern) <= _CACHED_BYTES else _trial
    return ambiguity.has_counts(pattern) and trial(pattern)


def _trial(pattern: str) -> bool:
    return sandbox.call(ambiguity.is_too_ambiguous, regex(pattern))


_cached_trial = functools.lru_cache(256)(_trial)


def one_of(texts: list[str]) -> str:
    check_size(msgspec.json.encode(texts))
    return "CHOICE\nCHOICE: " + " | ".join(map(literal, texts))


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
