"""Splits a model's text into thoughts, text and calls, as it arrives."""

import json
import random
import re
import string
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Any

from ..conversation import Tool
from ..events import Call, CallArguments, CallStart, Event, Text, Thought
from .arguments import copy_object, to_json
from .scanner import Reading, Scanner
from .syntax import CallSyntax, ThoughtSyntax, field_of

# Mistral's templates refuse any id but nine letters and digits.
CALL_ID = re.compile(r"[A-Za-z0-9]{9}")
_ids = random.SystemRandom()

_NAME_FIRST = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_BARE_START = re.compile(r"\{\s*+.|\[\s*+[\w.:/-]*+.", re.DOTALL)
_CALL_KEYS = {"name", "arguments", "parameters", "type", "id"}


@dataclass(frozen=True)
class Expected:
    """What one request's replies may hold."""

    thoughts: Sequence[ThoughtSyntax]  # the model's own comes first
    syntaxes: Sequence[CallSyntax]
    tools: Mapping[str, Tool]
    in_thought: bool = False  # the prompt has opened one
    continues: bool = False  # the prompt has begun the reply
    parallel: bool = True  # if not, calls after the first are dropped
    used_ids: Collection[str] = ()
    forced: bool = False  # a grammar allows only calls


class ReplyParser:
    """Gives the same events however the text is cut up. What is not a call stays text."""

    def __init__(self, expected: Expected) -> None:
        self.calls: list[Call] = []
        self.thinking = False
        self.answer_at: int | None = None
        self._expected, self._scanner = expected, Scanner()
        self._syntaxes = expected.syntaxes if expected.tools else ()
        self._openers = tuple(opener for syntax in self._syntaxes for opener in syntax.openers)
        own = expected.thoughts[0]
        self._markers = (*self._openers, *own.wrappers, *[own.start] * own.recurs)
        self._events: list[Event] = []
        self._space: list[str] = []  # held back, since none is kept before a call
        self._has_text = False
        self._reread = False  # text is read again only once, so that time stays linear
        self._ids: set[str] = set()
        self._reading = self._read()

    def feed(self, text: str, last: bool, cut: bool = False) -> list[Event]:
        """`cut` says that the model did not choose to end here."""
        self._scanner.add(text, last, cut)
        next(self._reading, None)
        if cut and self._expected.forced:
            self._drop_cut_head()
        events, self._events = self._events, []
        return events if len(events) < 2 else _joined(events)

    def _drop_cut_head(self) -> None:
        """In a forced reply, text can only be the start of a call that was cut off."""
        if not any(isinstance(event, Text) for event in self._events):
            return
        self._events = [event for event in self._events if not isinstance(event, Text)]
        if not self.calls and len(self._expected.tools) == 1:
            [name] = self._expected.tools
            self._end_call(Call(self._start_call(name, ""), name, "", complete=False))

    def _read(self) -> Reading[None]:
        yield from self._thought()
        yield from self._answer()

    def _thought(self) -> Reading[None]:
        scanner, thoughts = self._scanner, self._expected.thoughts
        self.thinking = self._expected.in_thought
        space = yield from scanner.space()
        start = yield from scanner.take(*(thought.start for thought in thoughts))
        # A model whose prompt has no thought, or a closed one, may close it all the same.
        if not start and not self.thinking and not (yield from scanner.peek(thoughts[0].end)):
            self._space.append(space)
            return self._begin_answer(0)
        yield from self._rest_of_thought(
            next((t for t in thoughts if t.start == start), thoughts[0])
        )
        self._begin_answer(scanner.position)

    def _rest_of_thought(self, thought: ThoughtSyntax) -> Reading[None]:
        """Models draft calls in a thought, and also call without closing it. Its end decides."""
        scanner, own = self._scanner, () if self._reread else self._syntaxes[:1]
        self.thinking = True
        self._space.clear()
        yield from scanner.space()
        markers = (thought.end, *(own[0].openers if own else ()))
        while (marker := (yield from scanner.until(markers, self._add_thought))) in markers[1:]:
            if not (yield from scanner.match(own[0].call)):
                self._add_thought(scanner.advance(len(marker or "")))
                continue
            held: list[str] = []
            if not (yield from scanner.until(markers[:1], held.append)) and not scanner.cut:
                scanner.put_back("".join(held))
                self._reread = True
                break
            self._add_thought("".join(held))
        self.thinking = False
        self._space.clear()
        yield from scanner.take(thought.end)
        yield from scanner.space()

    def _begin_answer(self, position: int) -> None:
        if self.answer_at is None:
            self.answer_at = position

    def _answer(self) -> Reading[None]:
        scanner, thought = self._scanner, self._expected.thoughts[0]
        for syntax in self._syntaxes:
            first = not self.calls and not self._has_text
            if first and syntax.bare and (yield from scanner.peek(syntax.bare)):
                begun = yield from scanner.match(_BARE_START)  # most text need not wait longer
                if begun and begun[0][-1] in '"(':
                    yield from self._calls([syntax], bare=True)
        while marker := (yield from scanner.until(self._markers, self._add_text)):
            if marker not in self._openers:
                scanner.advance(len(marker))
                if marker == thought.start:
                    yield from self._rest_of_thought(thought)
            elif not (yield from self._calls([s for s in self._syntaxes if marker in s.openers])):
                self._add_text(scanner.advance(len(marker)))
        if self._space and not self.calls and (space := "".join(self._space)):
            self._events.append(Text(space))

    def _calls(self, syntaxes: Sequence[CallSyntax], bare: bool = False) -> Reading[bool]:
        """A run of calls in the first syntax that fits. False if no text was used up."""
        scanner = self._scanner
        if not syntaxes or not (yield from scanner.match(_any_call(*syntaxes))):
            return False
        syntax = next(s for s in syntaxes if s.call.match(scanner.text, scanner.at))
        head, called = (yield from scanner.match(syntax.call)), False
        while head:
            if syntax.objects:
                lead = scanner.advance(len(head[0]))
                if not (yield from self._object_call(syntax, lead, bare, called)):
                    return True
            elif tool := self._expected.tools.get(field_of(head, "name")):
                scanner.advance(len(head[0]))
                yield from self._call(syntax, tool, field_of(head, "id"))
            else:
                break
            head, called = (yield from scanner.match(syntax.next_call)), True
        if called:
            yield from self._pass_closers(syntax)
        return called

    def _pass_closers(self, syntax: CallSyntax) -> Reading[None]:
        scanner = self._scanner
        closing = syntax.closing.match((yield from scanner.window()))
        scanner.advance(len(closing[0]) if closing else 0)
        space = yield from scanner.space()
        rest = yield from scanner.window()
        if any(closer.startswith(rest) for closer in syntax.closers):  # cut off inside one
            scanner.advance(len(rest))
        self._space = [space] if self._has_text else []

    def _object_call(self, syntax: CallSyntax, lead: str, bare: bool, later: bool) -> Reading[bool]:
        """Arguments stream if the name comes before them; any other object is read whole."""
        scanner, tools = self._scanner, self._expected.tools
        if (head := (yield from scanner.match(_NAME_FIRST))) and head[1] in tools:
            scanner.advance(len(head[0]))
            yield from self._call(syntax, tools[head[1]])
            yield from scanner.space()
            if (yield from scanner.peek(",")):
                yield from copy_object(scanner, len, depth=1)
            return True
        pieces: list[str] = []
        missing = yield from copy_object(scanner, pieces.append)
        if call := _whole_call("".join(pieces) + (missing or ""), tools, bare):
            call_id = self._start_call(call[0], "")
            self._add_arguments(call[1])
            self._end_call(Call(call_id, *call, complete=True))
            return True
        if later:
            lead = syntax.closing.sub("", lead, 1).lstrip()
        self._add_text(lead + "".join(pieces))
        return False

    def _call(self, syntax: CallSyntax, tool: Tool, written_id: str = "") -> Reading[None]:
        call_id, pieces = self._start_call(tool.name, written_id), list[str]()

        def add(piece: str) -> None:
            pieces.append(piece)
            self._add_arguments(piece)

        complete = yield from syntax.arguments.read(self._scanner, tool.schema, add)
        if not complete and not self._scanner.cut and (missing := _braces_for("".join(pieces))):
            add(missing)
            complete = True
        self._end_call(Call(call_id, tool.name, "".join(pieces), complete))

    @property
    def _takes_call(self) -> bool:
        return self._expected.parallel or not self.calls

    def _start_call(self, name: str, call_id: str) -> str:
        """The model's own id is kept if it can be, so the next turn finds it in the cache."""
        used = call_id in self._ids or call_id in self._expected.used_ids
        if used or not CALL_ID.fullmatch(call_id):
            call_id = "".join(_ids.choices(string.ascii_letters + string.digits, k=9))
        self._ids.add(call_id)
        self._space.clear()
        if self._takes_call:
            self._events.append(CallStart(len(self.calls), call_id, name))
        return call_id

    def _add_arguments(self, text: str) -> None:
        if self._takes_call:
            self._events.append(CallArguments(len(self.calls), text))

    def _end_call(self, call: Call) -> None:
        if self._takes_call:
            self.calls.append(call)
            self._events.append(call)

    def _add_thought(self, text: str) -> None:
        if shown := self._without_last_space(text):
            self._events.append(Thought(shown))

    def _add_text(self, text: str) -> None:
        if self._markers:
            text = self._without_last_space(text)
        elif self._space:
            text, self._space = "".join(self._space) + text, []
        if text:
            self._has_text = True
            self._events.append(Text(text))

    def _without_last_space(self, text: str) -> str:
        shown = text.rstrip()
        space = text[len(shown) :]
        if shown and self._space:
            shown, self._space = "".join(self._space) + shown, []
        if space:
            self._space.append(space)
        return shown


@cache
def _any_call(*syntaxes: CallSyntax) -> re.Pattern[str]:
    unnamed = (re.sub(r"\?P<\w+>", "?:", syntax.call.pattern) for syntax in syntaxes)
    return re.compile("|".join(unnamed))


def _braces_for(arguments: str) -> str:
    """Those that a model forgot before it ended its turn, if nothing else is missing."""
    for count in range(1, 4):
        with suppress(ValueError, RecursionError):
            json.loads(arguments + "}" * count)
            return "}" * count
    return ""


def _whole_call(text: str, tools: Collection[str], bare: bool) -> tuple[str, str] | None:
    try:
        call: dict[str, Any] = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None
    name, arguments = call.get("name"), call.get("arguments") or call.get("parameters") or {}
    if not isinstance(name, str) or name not in tools:
        return None
    has_arguments = "arguments" in call or "parameters" in call
    if bare and not (has_arguments and call.keys() <= _CALL_KEYS):
        return None  # an answer in JSON that happens to have a name
    if not has_arguments:  # small models put them beside the name
        arguments = {key: value for key, value in call.items() if key not in _CALL_KEYS}
    text = arguments if isinstance(arguments, str) else to_json(arguments)
    return name, text.encode(errors="backslashreplace").decode()  # half of a surrogate pair


def _joined(events: list[Event]) -> list[Event]:
    joined: list[Event] = []
    for _, group in groupby(events, type):
        first, *others = group
        joined.append(first)
        if isinstance(first, Thought | Text | CallArguments):
            first.text += "".join(other.text for other in others)  # type: ignore[union-attr]
        else:
            joined += others
    return joined
