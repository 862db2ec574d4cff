"""gpt-oss's replies: a run of messages, each with a header that names its channel and recipient."""

import re

from .format import CallGrammar, Demands, ReplyFormat
from .parser import Expected, ReplyParser
from .rules import ANY_TEXT, Rules
from .scanner import Reading
from .syntax import CallSyntax, ThoughtSyntax

_MESSAGE, _END, _START = "<|message|>", "<|end|>", "<|start|>"
_ENDS = (_END, _START, "<|channel|>", "<|call|>", "<|return|>")
_HEADER = re.compile(rf"((?:(?!{re.escape(_END)}).)*?){re.escape(_MESSAGE)}", re.DOTALL)
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")

ANALYSIS = ThoughtSyntax(f"<|channel|>analysis{_MESSAGE}", _END, after=f"{_START}assistant")
HARMONY = CallSyntax(
    "Harmony",
    f"<|channel|>commentary to=functions.{{name}} <|constrain|>json{_MESSAGE}",
    between=None,
)


class HarmonyFormat(ReplyFormat):
    def parser(self, expected: Expected) -> ReplyParser:
        return _Parser(expected)

    def markers(self, expected: Expected) -> list[str]:
        return list(self.special_ids)

    def _body(self, rules: Rules, demands: Demands) -> str:
        answer = rules.add(demands.answer.write()) if demands.answer else rules.terminal(ANY_TEXT)
        final = f"{rules.text(f'<|channel|>final{_MESSAGE}')} {answer}"
        if not demands.tools:
            return final
        call = CallGrammar(rules, HARMONY, demands).run(with_start=True)
        if demands.forced or demands.answer:
            return call if demands.forced else f"{call} | {final}"
        preamble = rules.text(f"<|channel|>commentary{_MESSAGE}")
        return f"({preamble} {rules.through(_END)} {rules.text(ANALYSIS.after)})? {call} | {final}"


class _Parser(ReplyParser):
    def _read(self) -> Reading[None]:
        scanner, in_thought = self._scanner, self._expected.in_thought
        while not scanner.exhausted:
            header = "" if in_thought else (yield from self._header())
            recipient = _RECIPIENT.search(header)
            # Calls turn up in every channel. One of a tool that was not offered stays text.
            if in_thought or ("analysis" in header and not recipient):
                self.thinking = True
                yield from scanner.space()
                yield from scanner.until(_ENDS, self._add_thought)
                self.thinking = in_thought = False
                self._space.clear()
            elif header or not scanner.exhausted:
                self._begin_answer(scanner.position)
                yield from self._message(recipient[1] if recipient else "")
            yield from scanner.take(_END, "<|call|>", "<|return|>")

    def _header(self) -> Reading[str]:
        """Empty if there is none, as when a message is continued."""
        scanner = self._scanner
        if not (yield from scanner.peek("<|", " to=", "to=", "\n<|")):
            return ""
        if header := (yield from scanner.match(_HEADER)):
            return scanner.advance(len(header[0]))
        if marker := (yield from scanner.take(*_ENDS)):  # the header was cut off, or is broken
            yield from scanner.until(_ENDS, len)
        return marker or ""

    def _message(self, recipient: str) -> Reading[None]:
        scanner = self._scanner
        if tool := self._expected.tools.get(recipient):
            yield from scanner.space()
            if scanner.exhausted or (yield from scanner.peek("{")):
                yield from self._call(HARMONY, tool)
                yield from scanner.until(_ENDS, len)
                return
        yield from scanner.until(_ENDS, self._add_text)
