"""Splits a chat model's text into reasoning, content and tool calls, as it arrives."""

import json
import re
from collections.abc import Collection, Generator
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

from ..text.markers import (
    CALL_END,
    CALL_START,
    LLAMA_CALLS,
    MISTRAL_ARGUMENTS,
    MISTRAL_CALLS,
    THINK_END,
    THINK_START,
)

T = TypeVar("T")
Reading = Generator[None, None, T]  # yields whenever it needs more text

_CALL_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)


@dataclass(slots=True)
class CallPart:
    index: int
    name: str | None  # only in a call's first part
    arguments: str = ""


@dataclass(slots=True)
class Reply:
    """A reply, or the part of one that is new."""

    reasoning: str = ""
    content: str = ""
    calls: list[CallPart] = field(default_factory=list)


class ReplyParser:
    """Gives the same reply however the text is cut up. What is not a call stays content."""

    def __init__(
        self, tools: Collection[str] = (), thinking: bool = False, forced_tool: str | None = None
    ) -> None:
        """`thinking`: the prompt has opened a thought. `forced_tool`: the text is its arguments."""
        self.call_count = 0
        self.cut_short = False  # the text ended inside a call's arguments
        self._tools = tools
        self._text, self._ended = "", False
        self._passed = ""  # read since the last call or content; content, if no call follows
        self._new = Reply()
        self._reading = self._read(thinking, forced_tool)

    def feed(self, text: str, last: bool) -> Reply:
        self._text += text
        self._ended = last
        next(self._reading, None)
        new, self._new = self._new, Reply()
        return new

    def _read(self, thinking: bool, forced_tool: str | None) -> Reading[None]:
        if (yield from self._skip(THINK_START)) or thinking:
            yield from self._skip()
            self._passed = ""
            yield from self._copy_until("reasoning", (THINK_END,))
            yield from self._skip()
            self._passed = ""
        if forced_tool and self._text:
            self._begin_call(forced_tool)
            yield from self._arguments()
        elif self._tools:
            yield from self._skip(LLAMA_CALLS)
            yield from self._calls()  # Llama 3 needs no marker, but calls only at the start
        openers = (CALL_START, MISTRAL_CALLS, LLAMA_CALLS) if self._tools else ()
        while opener := (yield from self._copy_until("content", openers)):
            if opener == MISTRAL_CALLS and not (yield from self._named_call()):
                yield from self._skip("[")
            yield from self._calls()
        if not self.call_count or self._passed.strip():
            self._new.content += self._passed

    def _copy_until(self, part: str, markers: tuple[str, ...]) -> Reading[str | None]:
        """Copy text to a part of the reply, except for the white space before the marker."""
        while True:
            text = self._text
            end, marker = min(((text.find(m), m) for m in markers if m in text), default=(0, None))
            if not marker:
                end = len(text) if self._ended else _start_of_possible(markers, text)
            shown = text[:end].rstrip() if markers else text
            if shown:
                setattr(self._new, part, getattr(self._new, part) + self._passed + shown)
                self._passed = ""
            self._passed += text[len(shown) : end] + (marker or "")
            self._text = text[end + len(marker or "") :]
            if marker or self._ended:
                return marker
            yield

    def _skip(self, *literals: str) -> Reading[str | None]:
        """Pass over white space, then over one of the literals if it comes next."""
        while True:
            self._pass(len(self._text) - len(self._text.lstrip()))
            for literal in literals:
                if self._text.startswith(literal):
                    self._pass(len(literal))
                    return literal
            undecided = not self._text or any(one.startswith(self._text) for one in literals)
            if self._ended or not undecided:
                return None
            yield

    def _pass(self, length: int) -> None:
        self._passed += self._text[:length]
        self._text = self._text[length:]

    def _calls(self) -> Reading[None]:
        """Calls as JSON objects: one, or several in a row or in a list."""
        yield from self._skip()
        while self._text.startswith("{") and (yield from self._call()):
            while (yield from self._skip(",", ";", "]", CALL_END)):
                pass
            self._passed = ""

    def _call(self) -> Reading[bool]:
        """Arguments stream if the name comes before them; any other call is read whole."""
        braces, scanned = _Braces(), 0
        while True:
            if head := _CALL_HEAD.match(self._text):
                if head[1] not in self._tools:
                    return False
                self._text = self._text[head.end() :]
                self._begin_call(head[1])
                yield from self._arguments()
                yield from self._discard_rest_of_object()
                return True
            if (end := braces.close_in(self._text[scanned:])) is not None:
                return self._whole_call(scanned + end)
            if self._ended:
                return False
            scanned = len(self._text)
            yield

    def _whole_call(self, end: int) -> bool:
        try:
            call = msgspec.json.decode(self._text[:end])
        except (msgspec.DecodeError, RecursionError):
            return False
        name, arguments = call.get("name"), call.get("arguments") or call.get("parameters") or {}
        if not isinstance(name, str) or name not in self._tools:
            return False
        self._begin_call(name)
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        self._add_arguments(arguments)
        self._text = self._text[end:]
        return True

    def _named_call(self) -> Reading[bool]:
        """Mistral's newer form: the name, perhaps [ARGS], and the arguments."""
        heads = {f"{n}{gap}{{": n for n in self._tools for gap in ("", MISTRAL_ARGUMENTS)}
        if head := (yield from self._skip(*heads)):
            self._text = "{" + self._text
            self._begin_call(heads[head])
            yield from self._arguments()
        return head is not None

    def _arguments(self) -> Reading[None]:
        braces = _Braces()
        while True:
            end = braces.close_in(self._text)
            self._add_arguments(self._text[:end])
            self._text = "" if end is None else self._text[end:]
            if end is not None or self._ended:
                self.cut_short = end is None
                return
            yield

    def _discard_rest_of_object(self) -> Reading[None]:
        if not (yield from self._skip(CALL_END)):  # models sometimes forget the last brace
            braces = _Braces(depth=1)
            while (end := braces.close_in(self._text)) is None and not self._ended:
                self._text = ""
                yield
            self._text = "" if end is None else self._text[end:]

    def _begin_call(self, name: str) -> None:
        self._new.calls.append(CallPart(self.call_count, name))
        self.call_count += 1
        self._passed = ""

    def _add_arguments(self, text: str) -> None:
        if text and not self._new.calls:
            self._new.calls.append(CallPart(self.call_count - 1, None))
        if text:
            self._new.calls[-1].arguments += text


@dataclass(slots=True)
class _Braces:
    """Finds the end of a JSON object that arrives in pieces."""

    depth: int = 0
    quoted: bool = False
    escaped: bool = False

    def close_in(self, piece: str) -> int | None:
        for at, character in enumerate(piece):
            if self.escaped:
                self.escaped = False
            elif character == '"':
                self.quoted = not self.quoted
            elif self.quoted:
                self.escaped = character == "\\"
            elif character in "{}":
                self.depth += 1 if character == "{" else -1
                if not self.depth:
                    return at + 1
        return None


def _start_of_possible(markers: tuple[str, ...], text: str) -> int:
    """Where the end of `text` may be the beginning of a marker."""
    earliest = max(0, len(text) - max(map(len, markers), default=0))
    tails = range(earliest, len(text))
    return next((at for at in tails if any(m.startswith(text[at:]) for m in markers)), len(text))
