"""Arguments written much as JSON is, but in other quotes: Python's calls, and Gemma 4's."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .arguments import Schema, escaped, to_json
from .rules import Rules
from .scanner import Reading, Scanner, Sink
from .schema_grammar import SchemaGrammar, choices, count
from .schemas import ALL_TYPES, parameter, type_name, typed, types_of

GEMMA_QUOTE = '<|"|>'
_QUOTES = (GEMMA_QUOTE, '"""', "'''", '"', "'")
_OPENING, _CLOSING = ("[", "(", "{"), ("]", ")", "}")
_AFTER_WORD = (",", "<", *_CLOSING)  # "<" begins a tag, so the model has forgotten to close
_ESCAPE = re.compile(r"\\(?:u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U[0-9a-fA-F]{8}|[^uxU])", re.DOTALL)
_NEXT_CHARACTER = re.compile(r"""["']+\s*(\S)""")
_MAX_DEPTH = 64


@dataclass(frozen=True)
class LiteralArguments:
    brackets: str  # around the arguments
    start: str
    equals: str  # after an argument's name
    comma: str
    constants: tuple[str, str, str] = ("true", "false", "null")
    quote: str = ""  # around strings, if they have no escapes; keys then have no quotes at all

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.quote,)

    def read(self, scanner: Scanner, schema: Schema, sink: Sink) -> Reading[bool]:
        yield from scanner.space()
        scanner.advance(1)
        return (yield from _read_items(scanner, sink, schema, depth=0))

    def write(self, arguments: Mapping[str, Any]) -> str:
        items = (f"{key}{self.equals}{self.spell(value)}" for key, value in arguments.items())
        return self.brackets[0] + self.comma.join(items) + self.brackets[1]

    def grammar(self, rules: Rules, schema: Schema, strict: bool) -> str:
        try:
            return _Grammar(self, SchemaGrammar(rules, schema, strict)).arguments()
        except RecursionError:
            raise ValueError("its references are nested too deeply") from None

    def spell(self, value: Any) -> str:
        if isinstance(value, str) and self.quote:
            return self.quote + value + self.quote
        if isinstance(value, list):
            return f"[{self.comma.join(map(self.spell, value))}]"
        if isinstance(value, dict):
            key = "{}:".format if self.quote else lambda name: f"{to_json(name)}: "
            return f"{{{self.comma.join(key(k) + self.spell(v) for k, v in value.items())}}}"
        spelled = dict(zip(("true", "false", "null"), self.constants, strict=True))
        return spelled.get(text := to_json(value), text)


def read_value(
    scanner: Scanner, sink: Sink, types: frozenset[str] = ALL_TYPES, depth: int = 0
) -> Reading[bool]:
    """Hand on a value as JSON, in whichever of these ways it is written. False if it is cut off."""
    opening = yield from scanner.take(*_QUOTES, *(_OPENING if depth < _MAX_DEPTH else ()))
    if opening in _OPENING:
        return (yield from _read_items(scanner, sink, {} if opening == "{" else None, depth + 1))
    if opening and "string" in types:
        sink('"')
        if complete := (yield from _read_string(scanner, opening, sink)):
            sink('"')
        return complete
    pieces: list[str] = []
    if opening:
        complete = yield from _read_string(scanner, opening, pieces.append)
        text = json.loads(f'"{"".join(pieces)}"').encode(errors="replace").decode()
    else:
        complete = (yield from scanner.until(_AFTER_WORD, pieces.append)) is not None
        text = "".join(pieces).strip()
    sink(typed(text, types if opening else types | {"null"}))
    return complete


def _read_items(scanner: Scanner, sink: Sink, schema: Schema | None, depth: int) -> Reading[bool]:
    """After the opening bracket. An object has a schema, and a list has none."""
    sink("[" if schema is None else "{")
    comma = ""
    while True:
        yield from scanner.space()
        if scanner.exhausted:
            return False
        if (mark := (yield from scanner.peek(*_AFTER_WORD, GEMMA_QUOTE))) in _AFTER_WORD:
            scanner.advance(mark != "<")
            if mark == ",":
                continue
            sink("]" if schema is None else "}")
            return True
        types = ALL_TYPES
        if schema is None:
            sink(comma)
        elif (key := (yield from _read_key(scanner))) is None:
            continue
        else:
            types = types_of(parameter(schema, key), schema)
            sink(f"{comma}{to_json(key)}: ")
        comma = ", "
        if not (yield from read_value(scanner, sink, types, depth)):
            return False


def _read_key(scanner: Scanner) -> Reading[str | None]:
    """Up to its value. None if no value follows."""
    pieces: list[str] = []
    if quote := (yield from scanner.take(*_QUOTES)):
        yield from _read_string(scanner, quote, pieces.append)
        pieces = [json.loads(f'"{"".join(pieces)}"').encode(errors="replace").decode()]
    if (yield from scanner.until((":", "=", *_AFTER_WORD), pieces.append)) not in (":", "="):
        return None
    scanner.advance(1)
    yield from scanner.space()
    return None if scanner.exhausted else "".join(pieces).strip()


def _read_string(scanner: Scanner, quote: str, sink: Sink) -> Reading[bool]:
    """Hand on the inside of a JSON string."""
    markers = (quote,) if quote == GEMMA_QUOTE else (quote, "\\")
    while marker := (yield from scanner.until(markers, lambda text: sink(escaped(text)))):
        if marker == "\\":
            found = yield from scanner.match(_ESCAPE)
            sink(_json_escape(scanner.advance(len(found[0]) if found else 1)))
            continue
        # Some templates escape nothing, so a quote ends the string only where a string can end.
        after = (yield from scanner.match(_NEXT_CHARACTER)) if len(quote) == 1 else None
        doubled = after and after[0][1] in "\"'"
        scanner.advance(len(quote))
        if not after or (after[1] in ",:=<])}" and not doubled):
            return True
        sink(escaped(quote))
    return False


def _json_escape(escape: str) -> str:
    letter = escape[1:2]
    if letter in ("x", "U") and (code := int(escape[2:], 16)) < 0x110000:
        return json.dumps(chr(code))[1:-1]
    if letter and letter in 'u"\\/bfnrt':
        return escape
    return "'" if letter == "'" else escaped(escape)


class _Grammar:
    def __init__(self, style: LiteralArguments, schemas: SchemaGrammar) -> None:
        self._style, self._schemas, self._rules = style, schemas, schemas.rules
        self._names: dict[str, str] = {}

    def arguments(self) -> str:
        style = self._style
        opening, closing = map(self._rules.text, style.brackets)
        return f"{opening} {self._members(self._schemas.root, '', style.equals)} {closing}"

    def _members(self, schema: Schema, quote: str, equals: str) -> str:
        text, style = self._rules.text, self._style

        def member(key: str, value: Any) -> str:
            return f"{text(quote)} {key} {text(quote + equals)} {self._value(value)}"

        # Gemma's template sorts keys, so that is what the model has learnt.
        return self._schemas.members(schema, member, text(style.comma), sort=bool(style.quote))

    def _value(self, schema: Any) -> str:
        if (key := json.dumps(schema)) not in self._names:  # named first, since it may recur
            self._names[key] = name = self._rules.reserve()
            options = [self._of_type(*option) for option in self._schemas.alternatives(schema)]
            if not options:
                raise ValueError("a value's schema allows nothing")
            self._rules.define(name, " | ".join(options))
        return self._names[key]

    def _of_type(self, name: str, schema: Schema) -> str:
        rules, schemas, style = self._rules, self._schemas, self._style
        if name == "string" and style.quote and "format" not in schema:
            content = schemas.unquoted(schema, [style.quote])
            return f"{rules.text(style.quote)} {rules.through(style.quote, content)}"
        if name in ("string", "integer", "number"):
            return schemas.json(schema)
        listed = choices(schemas.checked(schema))
        if listed is not None or name in ("boolean", "null"):
            values = [v for v in listed or (True, False, None) if type_name(v) == name]
            return " | ".join(rules.text(style.spell(value)) for value in values)
        if name == "object":
            quote, colon = ("", ":") if style.quote else ('"', ": ")
            return f'"{{" {self._members(schema, quote, colon)} "}}"'
        item, low = self._value(schema.get("items", {})), count(schema.get("minItems", 0))
        high = count(schema["maxItems"]) if "maxItems" in schema else None
        if high == 0:
            return '"[]"'
        more = f"{{{max(low - 1, 0)},{high - 1 if high else ''}}}"
        others = "" if high == 1 else f"({rules.text(style.comma)} {item}){more}"
        return f'"[" ({item} {others}){"" if low else "?"} "]"'
