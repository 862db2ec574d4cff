"""Arguments as XML-like parameters. Values have no quotes, so the schema gives their types."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .arguments import Schema, escaped, to_json
from .literals import read_value
from .rules import Rules
from .scanner import LOOKAHEAD, Reading, Scanner, Sink
from .schema_grammar import SchemaGrammar
from .schemas import has_format, parameter, typed, types_of
from .syntax import loosely

_STRING, _STRING_OR_NULL = frozenset({"string"}), frozenset({"string", "null"})


@dataclass(frozen=True)
class TagArguments:
    key: str  # before a value: {key} is its name, and {string} says whether it is a string
    close: str
    ends: tuple[str, ...]  # the tags that follow the last parameter, in order
    pad: str = ""  # on both sides of a value, and no part of it
    after: str = "\n"
    cdata: bool = False  # a value may stand in XML's CDATA section

    @property
    def markers(self) -> tuple[str, ...]:
        return self.key, self.close

    @cached_property
    def start(self) -> str:
        return rf"\s*(?:{'|'.join(map(re.escape, (self._opener, *self.ends)))})"

    def read(self, scanner: Scanner, schema: Schema, sink: Sink) -> Reading[bool]:
        sink("{")
        seen: set[str] = set()
        while (marker := (yield from scanner.until(self._between, len))) == self._opener:
            head = yield from scanner.match(self._key)
            scanner.advance(len(head[0] if head else self._opener))
            if not head or (name := head["key"].strip()) in seen:
                continue
            yield from scanner.take(self.pad or "\0")
            value = _Value(f"{', ' * bool(seen)}{to_json(name)}: ", schema, head, sink)
            if not (yield from self._read_value(scanner, schema, value, seen)):
                return False
            if value.begun:
                seen.add(name)
        if marker or not scanner.cut:
            sink("}")
        return bool(marker) or not scanner.cut

    def write(self, arguments: Mapping[str, Any]) -> str:
        return "".join(
            self._head(isinstance(value, str)).replace("{key}", key)
            + (value if isinstance(value, str) else to_json(value))
            + f"{self.pad}{self.close}{self.after}"
            for key, value in arguments.items()
        )

    def grammar(self, rules: Rules, schema: Schema, strict: bool) -> str:
        schemas, close = SchemaGrammar(rules, schema, strict), self.pad + self.close
        before = self.key.partition("{key}")[0]

        def option(value: Any, unquoted: bool) -> str:
            head = rules.text(self._head(unquoted).partition("{key}")[2])
            if unquoted:
                return f"{head} {rules.through(close, schemas.unquoted(value, self._boundaries))}"
            return f"{head} {schemas.json(value)} {rules.text(close)}"

        def member(key: str, value: Any) -> str:
            if "string" not in types_of(value, schema):
                options = [option(value, unquoted=False)]
            else:  # only JSON's grammar knows the formats, so such a string gets quotes
                options = [
                    option(one, unquoted=name == "string" and "format" not in one)
                    for name, one in schemas.alternatives(value)
                ]
            either = rules.add(" | ".join(options))
            return f"{rules.text(before)} {key} {either} {rules.text(self.after)}"

        return schemas.members(schema, member, separator="")

    def _head(self, is_string: bool) -> str:
        return self.key.replace("{string}", to_json(is_string)) + self.pad

    def _read_value(
        self, scanner: Scanner, schema: Schema, value: "_Value", seen: set[str]
    ) -> Reading[bool]:
        if self.cdata and (yield from scanner.take("<![CDATA[")):
            yield from scanner.until(("]]>",), value.add)
            yield from scanner.take("]]>")
        elif "string" not in value.types:
            yield from scanner.space()
            if (yield from scanner.peek("[", "{")):
                return (yield from read_value(scanner, value.begin()))
        markers = (*self._boundaries, *(self.pad + marker for marker in self._boundaries))
        while marker := (yield from scanner.until(markers, value.add)):
            if (yield from self._ends_value(scanner, schema, {*seen, value.name})):
                break
            value.add(scanner.advance(len(marker)))
        if marker or not scanner.cut:
            value.finish()
        return bool(marker) or not scanner.cut

    def _ends_value(self, scanner: Scanner, schema: Schema, seen: set[str]) -> Reading[bool]:
        """A value may hold any tag, and a model may forget to close it, so what follows decides."""
        if found := (yield from scanner.match(self._ending)):
            if (name := found["key"]) is None:
                return True
            declared = schema.get("properties")
            return name not in seen and isinstance(declared, dict) and name in declared
        rest = yield from scanner.window()
        if len(rest) == LOOKAHEAD:
            return False
        last = re.sub(rf"^\s*(?:{re.escape(self.close)}|{re.escape(self.ends[0])})\s*", "", rest)
        return last != rest and any(tag.startswith(last) for tag in self._between)

    @cached_property
    def _opener(self) -> str:
        return self.key.partition("{key}")[0].partition(" ")[0]

    @cached_property
    def _between(self) -> tuple[str, ...]:
        return self._opener, *self.ends

    @cached_property
    def _boundaries(self) -> tuple[str, ...]:
        return self.close, self._opener, self.ends[0]

    @cached_property
    def _key(self) -> re.Pattern[str]:
        return re.compile(loosely(self.key))

    @cached_property
    def _ending(self) -> re.Pattern[str]:
        closed, unclosed = re.escape(self.close) + self.start, loosely("".join(self.ends))
        return re.compile(rf"\s*(?:{closed}|{unclosed}|{self._key.pattern})")


class _Value:
    """A string is handed on as it comes. Anything else waits until its type is clear."""

    def __init__(self, lead: str, root: Schema, head: re.Match[str], sink: Sink) -> None:
        self.name, self.begun = head["key"].strip(), False
        self._lead, self._sink, self._held = lead, sink, list[str]()
        schema, said = parameter(root, self.name), head.groupdict().get("string")
        self.types, self._may_be_quoted = types_of(schema, root), has_format(schema, root)
        if said == "true" and "string" in self.types:
            self.types = _STRING
        elif said == "false" and not self._may_be_quoted:
            self.types = self.types - _STRING or self.types

    def begin(self) -> Sink:
        self.begun = True
        self._sink(self._lead)
        return self._sink

    def add(self, text: str) -> None:
        if self.begun:
            self._sink(escaped(text))
            return
        self._held.append(text)
        if self.types in (_STRING, _STRING_OR_NULL) and not self._may_be_quoted:
            held = "".join(self._held)
            if self.types == _STRING or len(held) > len("null"):
                self.begin()('"' + escaped(held))

    def finish(self) -> None:
        text = "".join(self._held)
        if self.begun:
            self._sink('"')
        elif self._may_be_quoted and text.startswith('"'):
            self.begin()(typed(text, frozenset()))
        elif text.strip() or "string" in self.types:  # an empty number means none was given
            self.begin()(typed(text, self.types))
