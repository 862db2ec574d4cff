"""A grammar treats `oneOf` as `anyOf`, which is right only if no value fits two branches."""

import contextlib
import functools
import itertools
import json
from typing import Any

import jsonschema_rs
from jsonschema_rs import canonical
from llguidance import LLMatcher

from .subschemas import BY_NAME, COMBINERS, Document, Schema, children, required

_DEPTH = 3  # of the nested values in which two branches are looked at for a difference
_PLAIN = {
    *("type", "const", "enum", "required", "pattern", "multipleOf", "minimum", "maximum"),
    *("exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength", "minItems", "maxItems"),
    *("minProperties", "maxProperties"),
}
_ANNOTATIONS = {"title", "description", "$comment"}


def narrow(schema: Schema, document: Document) -> None:
    """Keep each branch to the values that its author meant it for."""
    branches = children(schema, "oneOf")
    discriminator = schema.get("discriminator")
    if isinstance(discriminator, dict) and isinstance(
        tag := discriminator.get("propertyName"), str
    ):
        for branch in branches:
            _require(branch, tag, document)
    if all(isinstance(b, dict) and b.keys() - _ANNOTATIONS == {"required"} for b in branches):
        names = dict.fromkeys(name for branch in branches for name in required(branch))
        for branch in branches:
            branch["properties"] = {name: False for name in names if name not in required(branch)}
    # Every value but an object fits all the branches that speak only of objects.
    for branch in branches:
        if _speaks_only_of_objects(branch, document):
            _resolve(branch, document)["type"] = "object"


def is_exclusive(
    schema: Schema, around: list[Schema], document: Document, as_sent: Schema, sent: Document
) -> bool:
    """Whether no value of a narrowed branch fits another branch as the client sent it."""
    ours, theirs = children(schema, "oneOf"), children(as_sent, "oneOf")
    constants: list[Any] = [
        branch.get("const", {}) if isinstance(branch, dict) else {} for branch in theirs
    ]
    if all(isinstance(constant, str | int | float) for constant in constants):
        return len(set(constants)) == len(constants)  # an enum with titles, which can be long

    @functools.cache
    def shared(depth: int) -> list[Any]:
        return [_outline(part, document, depth, unions=False) for part in (*around, schema)]

    @functools.cache
    def written(index: int, depth: int) -> _Values:
        return _Values({"allOf": [*shared(depth), _outline(ours[index], document, depth)]})

    @functools.cache
    def allowed(index: int, depth: int) -> _Values:
        return _Values(_outline(theirs[index], sent, depth))

    return all(
        any(written(a, depth).excludes(allowed(b, depth)) for depth in range(1, _DEPTH + 1))
        for a, b in itertools.permutations(range(len(ours)), 2)
    )


class _Values:
    def __init__(self, outline: Any) -> None:
        self._outline, self._form = outline, None
        with contextlib.suppress(ValueError, canonical.CanonicalizationError):
            self._form = jsonschema_rs.canonicalize(outline, offline=True)

    def excludes(self, other: "_Values") -> bool:
        with contextlib.suppress(ValueError, canonical.CanonicalizationError):
            if self._form is not None and other._form is not None:
                verdict = self._form.intersect(other._form).satisfiability()
                if verdict != canonical.Satisfiability.UNKNOWN:
                    return verdict == canonical.Satisfiability.NO
        # llguidance knows less of numbers, but can intersect patterns.
        both = json.dumps({"allOf": [self._outline, other._outline]})
        return "Unsatisfiable schema" in LLMatcher.validate_grammar("start: %json " + both)


def _resolve(schema: Any, document: Document) -> Any:
    for _ in range(8):
        if not isinstance(schema, dict) or (target := document.target(schema)) is None:
            break
        schema = target
    return schema


def _require(branch: Any, tag: str, document: Document, depth: int = _DEPTH) -> None:
    """pydantic leaves a tag with a default out of `required`, but needs it to read a union."""
    branch = _resolve(branch, document)
    if not isinstance(branch, dict) or tag in required(branch):
        return
    if depth and (inner := children(branch, "oneOf") or children(branch, "anyOf")):
        for part in inner:
            _require(part, tag, document, depth - 1)
    else:
        branch["required"] = [*required(branch), tag]


def _speaks_only_of_objects(branch: Any, document: Document) -> bool:
    branch = _resolve(branch, document)
    about_objects = {"properties", "required", "additionalProperties"}
    return isinstance(branch, dict) and set() < branch.keys() - _ANNOTATIONS <= about_objects


def _outline(
    schema: Any, document: Document, depth: int, hops: int = 8, unions: bool = True
) -> Any:
    """A schema without references that allows at least what `schema` does."""
    if not isinstance(schema, dict) or depth < 0 or not hops:
        return schema is not False

    def nested(child: Any) -> Any:
        return _outline(child, document, depth - 1)

    def same_value(child: Any) -> Any:
        return _outline(child, document, depth, hops - 1)

    parts = [same_value(document.target(schema))] if "$ref" in schema else []
    if parts and "/draft-0" in str(document.root.get("$schema")):
        return parts[0]  # the old drafts ignore whatever stands beside a reference
    for key in COMBINERS if unions else ("allOf",):
        if inner := [same_value(child) for child in children(schema, key)]:
            parts.append({"allOf" if key == "allOf" else "anyOf": inner})
    outline = {
        key: value
        for key, value in schema.items()
        if key in _PLAIN and (key == "const" or not isinstance(value, bool))
    }
    for key in BY_NAME:
        if isinstance(schema.get(key), dict):
            outline[key] = {name: nested(child) for name, child in schema[key].items()}
    if isinstance(items := schema.get("items"), list):
        outline["prefixItems"] = list(map(nested, items))
    elif "prefixItems" in schema:
        outline["prefixItems"] = list(map(nested, children(schema, "prefixItems")))
    for key in ("items", "additionalProperties"):
        if key in schema:
            outline[key] = nested(schema[key])
    return {"allOf": [outline, *parts]} if parts else outline
