"""What an output must look like, written as grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from llguidance import regex_to_lark

from .markers import CALL_END, CALL_START, THINK_END, THINK_START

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

    def after_thought(self, begun: bool) -> "Constraint":
        """Let the model think first. `begun` says that the prompt has opened the thought."""
        thought = r"thought /\n{1,2}/?"
        lead = thought if begun else f"({_literal(THINK_START)} {thought})?"
        rules = f"{lead} answer\nthought[lazy]: {regex('(?s:.)*' + THINK_END)}\nanswer: "
        return Constraint(lambda: rules + self.write(), self.param)

    def or_else(self, write: Callable[[], str]) -> "Constraint":
        return Constraint(lambda: f"one | other\none: {self.write()}\nother: {write()}", self.param)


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
    return "CHOICE\nCHOICE: " + " | ".join(map(_literal, texts))


def tool_calls(arguments: dict[str, str], several: bool) -> str:
    """Calls in the Hermes format. `arguments` has an expression for each tool, by name."""
    heads = [_literal(f'{{"name": {json.dumps(name)}, "arguments": ') for name in arguments]
    tools = " | ".join(f"{head} arguments_{index}" for index, head in enumerate(heads))
    start, end = _literal(CALL_START + "\n"), _literal("}\n" + CALL_END)
    rules = [
        r'call ("\n" call)*' if several else "call",
        f"call: {start} ({tools}) {end}",
        *(f"arguments_{index}: {value}" for index, value in enumerate(arguments.values())),
    ]
    return "\n".join(rules)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
