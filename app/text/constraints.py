"""What an output must look like, written as grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from llguidance import regex_to_lark

MAX_GRAMMAR_BYTES = 2**20

# With more freedom than one space, a model that is denied its next word pads for ever.
_JSON_STYLE = {"whitespace_pattern": " ", "coerce_one_of": True}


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
    """`lenient` passes over the keywords that cannot be enforced."""
    check_size(msgspec.json.encode(schema))  # `json` would hold the GIL far longer over a huge one
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_STYLE | {"lenient": lenient}})


def regex(pattern: str) -> str:
    r"""`\d` is 0 to 9: whoever asks for digits means to parse them."""
    return f"/{regex_to_lark(pattern, 'd')}/"


def one_of(texts: list[str]) -> str:
    check_size(msgspec.json.encode(texts))
    return "CHOICE\nCHOICE: " + " | ".join(map(literal, texts))


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
