"""Collects the rules of a grammar, in llguidance's dialect of Lark."""

import re
from collections.abc import Iterable, Mapping

from ...text.constraints import MAX_GRAMMAR_BYTES, literal, regex

ANY_TEXT = "/(?s:.*)/"


class Rules:
    def __init__(self, special_ids: Mapping[str, int]) -> None:
        """`special_ids` has the special tokens that the grammar's markers are made of."""
        self._special_ids = special_ids
        spellings = map(re.escape, sorted(special_ids, key=len, reverse=True))
        self._special = re.compile(f"({'|'.join(spellings) or '(?!)'})")
        self._lines: list[str] = []
        self._size = 0
        self._names: dict[tuple[str, str], str] = {}

    def grammar(self, expression: str) -> str:
        """In the form that `Constraint.write` returns."""
        return "\n".join([expression, *self._lines])

    def add(self, expression: str, attributes: str = "") -> str:
        """A rule's name. `expression` may be followed by rules of its own."""
        if (key := (expression, attributes)) not in self._names:
            self._names[key] = name = self.reserve()
            self.define(name, expression, attributes)
        return self._names[key]

    def reserve(self) -> str:
        """A name for a rule that refers to itself."""
        self._lines.append("")
        return f"rule_{len(self._lines)}"

    def define(self, name: str, expression: str, attributes: str = "") -> None:
        self.charge(len(expression))
        self._lines[int(name.removeprefix("rule_")) - 1] = f"{name}{attributes}: {expression}"

    def charge(self, size: int) -> None:
        """References let a small schema stand for a huge grammar, so stop early."""
        self._size += size
        if self._size > MAX_GRAMMAR_BYTES:
            raise ValueError("it is too complex")

    def terminal(self, expression: str) -> str:
        """Only a terminal may combine patterns with & and ~."""
        if (key := (expression, "terminal")) not in self._names:
            self._names[key] = name = f"TERMINAL_{len(self._lines)}"
            self.charge(len(expression))
            self._lines.append(f"{name}: {expression}")
        return self._names[key]

    def text(self, text: str) -> str:
        """Exactly this text. A special token in it may be that token, or be spelled out."""
        parts = [
            f"(<[{self._special_ids[part]}]> | {literal(part)})" if index % 2 else literal(part)
            for index, part in enumerate(self._special.split(text))
            if part
        ]
        return " ".join(parts) or '""'

    def through(self, marker: str, content: str = ANY_TEXT) -> str:
        """Text that matches the terminal `content`, and then the first `marker`."""
        spelled = self.add(f"{self.terminal(content)} {literal(marker)}", "[lazy]")
        if not (special := self._special.search(marker)):
            return spelled
        before, after = marker[: special.start()], marker[special.end() :]
        lead = self.terminal(f"{self.terminal(content)} {literal(before)}" if before else content)
        return self.add(
            f"{spelled} | {lead} <[{self._special_ids[special[0]]}]> {self.text(after)}"
        )


def without(markers: Iterable[str]) -> str:
    """A terminal for any text that holds none of these."""
    return "~" + regex(f"(?s:.*)({'|'.join(map(escape, markers))})(?s:.*)")


def escape(text: str) -> str:
    """For Rust's regular expressions, which refuse some of Python's escapes."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)
