"""Finds the parts of a JSON schema that apply to a value. Any part may be malformed."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

COMBINERS = ("allOf", "anyOf", "oneOf")
ONE_OR_LIST = ("items", "prefixItems", "additionalItems", "additionalProperties", *COMBINERS)
BY_NAME = ("properties", "patternProperties")
_DEFINITIONS = ("$defs", "definitions")


class Document:
    def __init__(self, root: Schema) -> None:
        self.root = root
        self.objects: list[Schema] = []  # every JSON object in it, schema or not
        # A schema with an id of its own is the base of the pointers inside it.
        self._bases: dict[int, Schema] = {}
        self._named: list[Any] = []  # what a reference by id or anchor may lead to
        pending: list[tuple[Any, Schema]] = [(root, root)]
        while pending:
            value, base = pending.pop()
            if isinstance(value, dict):
                if isinstance(name := value.get("$id"), str) and not name.startswith("#"):
                    base = value
                self._bases[id(value)] = base
                self.objects.append(value)
                self._named += (child for key in _DEFINITIONS for child in children(value, key))
                if "$anchor" in value or "$id" in value:
                    self._named.append(value)
                pending += ((child, base) for child in value.values())
            elif isinstance(value, list):
                pending += ((child, base) for child in value)

    def target(self, schema: Schema) -> Any:
        """What `$ref` points at, or None if it is not a pointer into this document."""
        reference = schema.get("$ref")
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            return None
        found: Any = self._bases.get(id(schema), self.root)
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            try:
                found = found[int(key) if isinstance(found, list) else key]
            except (LookupError, ValueError, TypeError):
                return None
        return found

    def walk(self) -> Iterator[tuple[Schema, list[Schema]]]:
        """Each part that a grammar can reach, with the parts around it that hold too."""
        pending: list[tuple[Any, list[Schema]]] = [(self.root, [])]
        followed = {id(self.root)}
        while pending:
            schema, around = pending.pop()
            if not isinstance(schema, dict):
                continue
            yield schema, around
            for key in (*ONE_OR_LIST, *BY_NAME):
                inner = [*around, schema] if key in COMBINERS else []
                pending += ((child, inner) for child in children(schema, key))
            if "$ref" in schema:
                target = self.target(schema)
                for found in self._named if target is None else [target]:
                    if id(found) not in followed:
                        followed.add(id(found))
                        pending.append((found, []))


def children(schema: Schema, key: str) -> list[Any]:
    value = schema.get(key, [])
    if key in BY_NAME or key in _DEFINITIONS:
        return list(value.values()) if isinstance(value, dict) else []
    return value if isinstance(value, list) else [value]


def required(schema: Schema) -> list[str]:
    return [name for name in children(schema, "required") if isinstance(name, str)]
