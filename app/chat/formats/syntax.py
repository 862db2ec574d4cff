"""The description of a syntax. `known.py` has the entries."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..conversation import TOOL_NAME
from .arguments import Arguments, JsonArguments

_FIELDS = {
    "{name}": f"(?P<name>{TOOL_NAME}?)",
    "{id}": r"(?P<id>[\w-]*)",
    "{index}": r"\d+",
    "{key}": r'(?P<key>[^<>"=\n]{1,128}?)',
    "{string}": "(?P<string>true|false)",
}
# A field, a marker such as <tag> or [TAG], a word, or any other character.
_WORD = re.compile(r"\{(?:name|id|index|key|string)\}|<[^\s<>{]*>?|\[[A-Z_]+\]|\w+|\S")


@dataclass(frozen=True)
class ThoughtSyntax:
    start: str
    end: str
    after: str = ""  # what a grammar puts between the thought and the answer
    wrappers: tuple[str, ...] = ()  # markers around the answer, which are no part of it
    recurs: bool = False  # another thought may come in the middle of the answer

    @property
    def markers(self) -> tuple[str, ...]:
        return self.start, self.end, self.after, *self.wrappers


@dataclass(frozen=True, eq=False)
class CallSyntax:
    """Calls are written as `start`, each one's `head`, arguments and `tail`, and `end`.

    In a head, {name} stands for the tool, {id} for the call's id and {index} for its number.
    White space is written as it stands here, and read loosely.
    """

    name: str
    head: str
    arguments: Arguments = field(default_factory=JsonArguments)
    tail: str = ""
    start: str = ""
    between: str | None = ""  # None if a reply has only one call
    end: str = ""
    other_heads: tuple[str, ...] = ()  # read, but never written
    other_closers: tuple[str, ...] = ()
    bare: str = ""  # calls that begin the reply with this character need no `start`
    objects: bool = False  # a call is a JSON object, whose keys may come in any order

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        written = (
            fill(self.head, name, index) + self.arguments.write(arguments) + self.tail
            for index, (name, arguments) in enumerate(calls)
        )
        return (
            self.start.removeprefix(self.optional) + (self.between or "").join(written) + self.end
        )

    @cached_property
    def optional(self) -> str:
        """The part of `start` that a reply may begin without."""
        return self.start.removesuffix(self.bare) if self.bare else ""

    @cached_property
    def markers(self) -> tuple[str, ...]:
        own = self.start, self.head, *self.other_heads, self.tail, self.end
        return own + self.other_closers + self.arguments.markers

    @cached_property
    def openers(self) -> tuple[str, ...]:
        """What shows, in the middle of a text, that a call may begin."""
        heads = [h for h in (self.head, *self.other_heads) if h[0] == "<" or not self.start]
        leads = filter(None, [self.start, *heads])
        return tuple(dict.fromkeys(_opener(lead) for lead in leads))

    @cached_property
    def closers(self) -> tuple[str, ...]:
        """What may stand after a call's arguments. Models leave out any part of it."""
        words = _WORD.findall(self.tail + (self.between or "") + self.end)
        return tuple(dict.fromkeys([*words, *self.other_closers, *",;]" * self.objects]))

    @cached_property
    def closing(self) -> re.Pattern[str]:
        words = "|".join(map(re.escape, sorted(self.closers, key=len, reverse=True))) or "(?!)"
        return re.compile(rf"(?:\s*(?:{words}))*+")

    @cached_property
    def call(self) -> re.Pattern[str]:
        """Everything up to a call's arguments. `field_of` reads a match."""
        marker = self.start.removesuffix("[").rstrip() if self.objects else self.optional
        rest = "" if self.objects else self.start.removeprefix(marker)
        start = rf"(?:\s*{loosely(marker)})?(?:\s*{loosely(rest)})?"
        if self.objects:  # the keys are read later, and the calls may be in a list
            return re.compile(
                rf"{start}\s*(?:{loosely(self.head.partition('{')[0])})?[\s\[]*(?=\{{)"
            )
        heads = (
            re.sub(r"\?P<(name|id)>", rf"?P<\g<1>{at}>", loosely(head))
            for at, head in enumerate((self.head, *self.other_heads))
        )
        return re.compile(rf"{start}\s*(?:{'|'.join(heads)})(?={self.arguments.start})")

    @cached_property
    def next_call(self) -> re.Pattern[str]:
        """The same, from the end of the previous call's arguments."""
        return re.compile(self.closing.pattern + self.call.pattern)


def field_of(match: re.Match[str], name: str) -> str:
    """The name or the id, from whichever head matched."""
    values = (value for key, value in match.groupdict().items() if key.startswith(name) and value)
    return next(values, "").strip()


def fill(layout: str, name: str, index: int) -> str:
    filled = layout.replace("{index}", str(index)).replace("{id}", f"call{index:05}")
    return filled.replace("{name}", name)


def loosely(layout: str) -> str:
    """A pattern for the layout, with any white space between its words."""
    return r"\s*+".join(_FIELDS.get(word) or re.escape(word) for word in _WORD.findall(layout))


def _opener(layout: str) -> str:
    """Up to the end of the first marker, or of the first line if there is none."""
    fixed = layout.partition("{")[0].strip()
    found = re.match(r".*?(>+|\])", fixed)
    return found[0] if found else fixed.partition("\n")[0]
