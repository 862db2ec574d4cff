"""What an output must look like, written as grammars in llguidance's dialect of Lark."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from llguidance import regex_to_lark

from . import sandbox

MAX_GRAMMAR_BYTES = 2**20
_CACHED_SCHEMA_BYTES = 2**15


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
    return (_cached_json if len(text) <= _CACHED_SCHEMA_BYTES else _json)(text, lenient)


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


def one_of(texts: list[str]) -> str:
    check_size(msgspec.json.encode(texts))
    return "CHOICE\nCHOICE: " + " | ".join(map(literal, texts))


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
