"""One model's way of writing replies: it reads them, and gives the grammar that forces them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ...text import constraints
from ...text.constraints import Constraint
from ..conversation import Tool
from .known import HERMES
from .parser import Expected, ReplyParser
from .rules import ANY_TEXT, Rules, escape
from .syntax import CallSyntax, ThoughtSyntax

_FIELD = re.compile(r"(\{id\}|\{index\})")
_FIELD_GRAMMARS = {"{id}": "/[A-Za-z0-9]{9}/", "{index}": "/[0-9]{1,4}/"}
_NEW_LINES = r"/\n{1,2}/?"


@dataclass(frozen=True)
class Demands:
    """What a reply must be."""

    answer: Constraint | None
    tools: Mapping[str, Tool]  # those that may be called
    forced: bool  # it is calls and nothing else
    parallel: bool
    in_thought: bool  # the prompt has opened a thought
    may_think: bool


@dataclass(frozen=True)
class ReplyFormat:
    thought: ThoughtSyntax
    thinks: bool  # the template knows of thoughts
    calls: CallSyntax | None  # None if the template writes them in a way that cannot be read
    special_ids: Mapping[str, int]  # the special tokens in any marker that is read

    def parser(self, expected: Expected) -> ReplyParser:
        return ReplyParser(expected)

    def markers(self, expected: Expected) -> list[str]:
        """The special tokens that the parser must see in the text."""
        read = [marker for thought in expected.thoughts for marker in thought.markers]
        joined = "\0".join(read + [m for syntax in expected.syntaxes for m in syntax.markers])
        return [token for token in self.special_ids if token in joined]

    def constraint(self, demands: Demands) -> Constraint | None:
        strict = any(tool.strict for tool in demands.tools.values())
        if not (demands.forced or demands.answer or strict):
            return None
        param = demands.answer.param if demands.answer and not demands.forced else "tools"
        return Constraint(lambda: self._grammar(demands), param)

    def _grammar(self, demands: Demands) -> str:
        rules = Rules(self.special_ids)
        start = rules.text(self.thought.start)
        after = rules.text(self.thought.after) if self.thought.after else _NEW_LINES
        thought = f"{rules.through(self.thought.end)} {after}"
        body = rules.add(self._body(rules, demands))
        if not demands.forced and (wrappers := " | ".join(map(rules.text, self.thought.wrappers))):
            body = f"({wrappers})? {body} ({wrappers})?"
        if demands.in_thought:
            return rules.grammar(f"{thought} {body}")
        return rules.grammar(f"({start} {thought})? {body}" if demands.may_think else body)

    def _body(self, rules: Rules, demands: Demands) -> str:
        if not self.calls or not demands.tools:
            assert demands.answer
            return demands.answer.write()
        calls = CallGrammar(rules, self.calls, demands)
        if demands.forced:
            return calls.run(with_start=not self.calls.bare)
        if demands.answer:  # without its marker, a call could not be told from an answer in JSON
            return f"{rules.add(demands.answer.write())} | {calls.run(with_start=True)}"
        # Models of many families slip into Hermes's syntax, as Granite does.
        runs = [calls.opened_in_text()]
        if HERMES.openers[0] not in self.calls.openers:
            runs.append(CallGrammar(rules, HERMES, demands).opened_in_text())
        run, text = rules.add(" | ".join(runs)), rules.terminal(ANY_TEXT)
        mixed = f"{run}* {text}" if demands.parallel else f"{run} | {text}"
        return " | ".join([mixed, *calls.unmarked()])


class CallGrammar:
    def __init__(self, rules: Rules, syntax: CallSyntax, demands: Demands) -> None:
        self._rules, self._syntax, self._demands = rules, syntax, demands
        self._arguments = {name: self._arguments_of(tool) for name, tool in demands.tools.items()}

    def run(self, with_start: bool) -> str:
        """One call or more."""
        return self.run_after("" if with_start else self._syntax.optional)

    def opened_in_text(self) -> str:
        """Any text up to a marker, after which the calls must be finished properly."""
        opener = self._syntax.openers[0]
        lead = (self._syntax.start + self._syntax.head).partition(opener)[0]
        return f"{self._rules.through(opener)} {self.run_after(lead + opener)}"

    def unmarked(self) -> Iterator[str]:
        """Such a call's head is one lexeme, so that it is told from text only at its end."""
        syntax = self._syntax
        first = (syntax.start + syntax.head).removeprefix(syntax.optional)
        for name, arguments in self._arguments.items() if syntax.bare else ():
            words = first.replace("{name}", name).split()
            head = constraints.regex("".join(r"\s*" + escape(word) for word in words))
            yield f'{self._rules.add(head, "[lazy]")} " "? {arguments} {self._rest()}'

    def run_after(self, written: str) -> str:
        first = (self._syntax.start + self._syntax.head).removeprefix(written)
        return f"{self._call(first)} {self._rest()}"

    def _rest(self) -> str:
        """From the end of the first call's arguments."""
        rules, syntax = self._rules, self._syntax
        tail, end = rules.text(syntax.tail), rules.text(syntax.end)
        if not self._demands.parallel or syntax.between is None:
            return f"{tail} {end}"
        return f"{tail} ({rules.text(syntax.between)} {self._call(syntax.head)} {tail})* {end}"

    def _call(self, head: str) -> str:
        before, _, after = map(self._layout, head.partition("{name}"))
        after = self._rules.add(after)
        tools = (f"{constraints.literal(n)} {after} {rule}" for n, rule in self._arguments.items())
        return f"{before} {self._rules.add(' | '.join(tools))}"

    def _layout(self, layout: str) -> str:
        parts = _FIELD.split(layout)
        return " ".join(_FIELD_GRAMMARS.get(part) or self._rules.text(part) for part in parts)

    def _arguments_of(self, tool: Tool) -> str:
        """A call that is neither forced nor strict claims nothing, so it is not held to it."""
        schema = tool.schema if tool.strict or self._demands.forced else {"type": "object"}
        return self._rules.add(self._syntax.arguments.grammar(self._rules, schema, tool.strict))
