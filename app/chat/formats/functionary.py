"""Functionary 3.2's replies: each part starts with >>> and its recipient, `all` or a tool."""

from ..events import Event
from .format import CallGrammar, Demands, ReplyFormat
from .known import HERMES
from .parser import Expected, ReplyParser
from .rules import ANY_TEXT, Rules
from .syntax import CallSyntax, ThoughtSyntax

PART = ">>>"  # the prompt ends with the first
_TO_ALL = "all\n"
FUNCTIONARY = CallSyntax("Functionary 3.2", PART + "{name}\n")
NO_THOUGHT = ThoughtSyntax("<think>", "</think>", wrappers=(PART + _TO_ALL,))


class FunctionaryFormat(ReplyFormat):
    def parser(self, expected: Expected) -> ReplyParser:
        return _Parser(expected)

    def _grammar(self, demands: Demands) -> str:
        rules = Rules(self.special_ids)
        answer = rules.add(demands.answer.write()) if demands.answer else rules.terminal(ANY_TEXT)
        if not demands.tools:
            return rules.grammar(f"{rules.text(_TO_ALL)} {answer}")
        calls = CallGrammar(rules, FUNCTIONARY, demands)
        if demands.forced:
            return rules.grammar(calls.run_after(PART))
        if not demands.answer:
            in_hermes = CallGrammar(rules, HERMES, demands).opened_in_text()
            answer = f"({calls.opened_in_text()} | {in_hermes} | {answer})"
        return rules.grammar(f"{calls.run_after(PART)} | {rules.text(_TO_ALL)} {answer}")


class _Parser(ReplyParser):
    _begun = False

    def feed(self, text: str, last: bool, cut: bool = False) -> list[Event]:
        lead = "" if self._begun or self._expected.continues else PART
        self._begun = True
        return super().feed(lead + text, last, cut)
