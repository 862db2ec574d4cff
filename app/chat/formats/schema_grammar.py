"""The parts of a schema's grammar that the syntaxes other than JSON share."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ...text import constraints
from .arguments import Schema
from .rules import Rules, without
from .schemas import own_types, resolve, types_of

# Keywords that these grammars cannot enforce, unless the value is written as JSON.
_UNENFORCED = (
    *("$ref", "$dynamicRef", "allOf", "anyOf", "oneOf", "not", "if", "contains", "prefixItems"),
    *("dependencies", "dependentRequired", "dependentSchemas", "maxProperties", "minProperties"),
    *("patternProperties", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
    "uniqueItems",
)
_ANNOTATIONS = {"title", "description", "default", "examples", "discriminator", "$defs", "type"}
_LOOKS_AROUND = re.compile(r"\(\?<?[=!]|\\[1-9bB]")
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/\$defs/|#/definitions/)')
_KEY = "/[A-Za-z0-9_.-]{1,64}/"

Member = Callable[[str, Any], str]  # from a key's expression and the value's schema


class SchemaGrammar:
    """Unless `strict`, a keyword that cannot be enforced is passed over."""

    def __init__(self, rules: Rules, root: Schema, strict: bool) -> None:
        self.rules, self.root, self._strict = rules, root, strict

    def json(self, schema: Any) -> str:
        """A part of the schema, written as JSON."""
        schema = schema if isinstance(schema, dict) else resolve(schema, self.root)
        if '"$ref"' in json.dumps(schema):
            schema = {k: v for k, v in self.root.items() if k in ("$defs", "definitions")} | schema
            if _OTHER_REFERENCE.search(json.dumps(schema)):
                self.cannot_enforce("$ref")
                schema = {}
        return self.rules.add(constraints.json_value(schema, lenient=not self._strict))

    def alternatives(self, schema: Any, depth: int = 0) -> Iterator[tuple[str, Schema]]:
        """Each type that a value may have, with a schema for it that is no union."""
        schema = resolve(schema, self.root)
        self.rules.charge(8)
        keyword = "anyOf" if "anyOf" in schema else "oneOf"
        if isinstance(options := schema.get(keyword), list) and depth < 4:
            del schema[keyword]
            types = [types_of(option, self.root) for option in options]
            overlap = sum(map(len, types)) > len(frozenset().union(*types))
            if keyword == "oneOf" and overlap and "discriminator" not in schema:
                self.cannot_enforce(keyword)
            for option in options:
                option = resolve(option, self.root)
                if option.keys() & schema.keys() - _ANNOTATIONS:
                    self.cannot_enforce(keyword)
                yield from self.alternatives(schema | option, depth + 1)
            return
        for name in sorted(own_types(schema)):
            yield name, schema | {"type": name}

    def members(self, schema: Schema, member: Member, separator: str, sort: bool = False) -> str:
        """An object's keys and values, in the schema's order."""
        schema, rules = self.checked(resolve(schema, self.root), "enum", "const"), self.rules
        required = [str(name) for name in _of_type(schema.get("required"), list)]
        declared = _of_type(schema.get("properties"), dict)
        others = schema.get("additionalProperties", not declared)
        values = declared | {name: others or {} for name in required if name not in declared}
        # From the last key back: what may begin the object, and what may follow a member.
        first = later = '""'
        if others is not False:
            taken = " | ".join(map(constraints.literal, values))
            other = member(rules.terminal(f"{_KEY} & ~({taken})" if values else _KEY), others)
            later = rules.add(f"({separator} {other})*")
            first = rules.add(f"({other} {later})?")
        for name in reversed(sorted(values) if sort else list(values)):
            if values[name] is False and name not in required:
                continue
            one = rules.add(member(constraints.literal(name), values[name]))
            if name in required:
                first, later = f"{one} {later}", f"{separator} {one} {later}"
            else:
                first, later = f"{one} {later} | {first}", f"({separator} {one})? {later}"
            first, later = rules.add(first), rules.add(later)
        return first

    def unquoted(self, schema: Schema, markers: Iterable[str]) -> str:
        """A terminal for a string without quotes or escapes, which so cannot hold `markers`."""
        self.checked(schema)
        parts = [without(markers)]
        if (listed := choices(schema)) is not None:
            texts = (constraints.literal(text) for text in listed if isinstance(text, str))
            parts.append(f"({' | '.join(texts)})")
        low, high = schema.get("minLength", 0), schema.get("maxLength", "")
        parts.append(f"/(?s:.{{{count(low)},{high if high == '' else count(high)}}})/")
        if isinstance(pattern := schema.get("pattern"), str):
            whole = _unanchored(pattern)
            if _LOOKS_AROUND.search(pattern) or constraints.is_too_ambiguous(whole):
                self.cannot_enforce("pattern")
            else:
                parts.append(constraints.regex(whole))
        return " & ".join(parts)

    def checked(self, schema: Schema, *also: str) -> Schema:
        for keyword in (*_UNENFORCED, *also):
            if schema.get(keyword) not in (None, False):
                self.cannot_enforce(keyword)
        return schema

    def cannot_enforce(self, keyword: str) -> None:
        if self._strict:
            raise ValueError(f'this model\'s syntax for calls has no way to keep to "{keyword}"')


def _unanchored(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, but a grammar's must match all of it."""
    before = "" if pattern.startswith("^") else "(?s:.*)"
    after = "" if pattern.endswith("$") else "(?s:.*)"
    inner = re.sub(r"(^|(?<=\|))\^|(?<!\\)\$($|(?=\|))", "", pattern)
    if "|" in inner and not (before and after):
        before = after = ""  # any branch may be the anchored one, and a whole match suits all
    return f"{before}(?:{inner}){after}"


def choices(schema: Schema) -> list[Any] | None:
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return listed if isinstance(listed, list) else None


def count(value: Any) -> int:
    if not isinstance(value, int | float) or not 0 <= value < 2**31:
        raise ValueError("a length in the schema is not a count")
    return int(value)


def _of_type(value: Any, kind: type) -> Any:
    return value if isinstance(value, kind) else kind()
