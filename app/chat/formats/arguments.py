"""What a way of writing arguments must do, and the commonest way: JSON."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from json.encoder import encode_basestring
from typing import Any, Protocol

from ...text import constraints
from .rules import Rules
from .scanner import Reading, Scanner, Sink

Schema = dict[str, Any]

_IN_STRING, _BETWEEN_STRINGS = re.compile(r'["\\]'), re.compile(r'["{}<]')


class Arguments(Protocol):
    @property
    def markers(self) -> tuple[str, ...]:
        """The fixed strings of the syntax."""

    @property
    def start(self) -> str:
        """A pattern for how they begin, which tells a call from a mention of one."""

    def read(self, scanner: Scanner, schema: Schema, sink: Sink) -> Reading[bool]:
        """Hand them to `sink` as JSON, piece by piece. False if the text ends inside them."""

    def write(self, arguments: Mapping[str, Any]) -> str: ...

    def grammar(self, rules: Rules, schema: Schema, strict: bool) -> str:
        """Unless `strict`, it passes over keywords that cannot be enforced."""


@dataclass(frozen=True)
class JsonArguments:
    markers: tuple[str, ...] = ()
    start: str = r"\s*\{"

    def read(self, scanner: Scanner, schema: Schema, sink: Sink) -> Reading[bool]:
        yield from scanner.space()
        if missing := (yield from copy_object(scanner, sink)):
            sink(missing)
        return missing is not None

    def write(self, arguments: Mapping[str, Any]) -> str:
        return to_json(arguments)

    def grammar(self, rules: Rules, schema: Schema, strict: bool) -> str:
        return rules.add(constraints.json_value(schema, lenient=not strict))


def copy_object(scanner: Scanner, sink: Sink, depth: int = 0) -> Reading[str | None]:
    """Copy JSON up to its closing brace, or up to a tag where the model has forgotten that.

    Returns the braces that were forgotten, or None if the text ends first.
    """
    quoted = after_backslash = False
    while True:
        text, start = scanner.text, scanner.at
        at, missing = start, None
        while at < len(text) and missing is None:
            if after_backslash:
                at, after_backslash = at + 1, False
            elif not (found := (_IN_STRING if quoted else _BETWEEN_STRINGS).search(text, at)):
                at = len(text)
            elif found[0] == "<":
                at, missing = found.start(), "}" * depth
            else:
                at, after_backslash = found.end(), found[0] == "\\"
                quoted ^= found[0] == '"'
                depth += (found[0] == "{") - (found[0] == "}")
                missing = None if depth else ""
        if piece := scanner.advance(at - start):
            sink(piece)
        if missing is not None or scanner.ended:
            return missing
        yield


def escaped(text: str) -> str:
    """As it stands inside a JSON string."""
    return encode_basestring(text)[1:-1]


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
