"""Learns what a chat template takes, by trying it. A mention in its source is not enough."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]
Trial = Callable[[list[Json], Json], str]  # messages and variables to a prompt; empty if it fails

_USER, _VALUE, _MARK, _ID = "tailrace0user", "tailrace0value", "tailrace0mark", "tailrace0"
_PROPERTIES = {
    "count": {"type": "integer", "description": "a"},
    "text": {"type": "string", "description": "a"},
}
TOOL: Json = {
    "name": "tailrace0tool",
    "description": "a",
    "parameters": {"type": "object", "properties": _PROPERTIES, "required": ["text"]},
}
CALL: Json = {"name": TOOL["name"], "arguments": {"count": 1, "text": _VALUE}}
_WITH_TOOLS = {"tools": [{"type": "function", "function": TOOL}]}
_QUESTION = {"role": "user", "content": _USER}
_RESULT = {"role": "tool", "content": "a", "name": TOOL["name"], "tool_call_id": _ID}


@dataclass(frozen=True)
class Traits:
    shows_tools: bool
    has_tool_role: bool
    has_developer_role: bool
    new_turn_sample: str  # what follows a user's message in a prompt
    call_sample: str  # what follows it when the assistant has answered with `CALL`

    @property
    def shows_calls(self) -> bool:
        return _VALUE in self.call_sample


def probe(source: str, trial: Trial) -> Traits:
    offer = trial([_QUESTION], _WITH_TOOLS)
    calls = [{"id": _ID, "type": "function", "function": CALL}]
    answer = {"role": "assistant", "content": "", "tool_calls": calls}
    developer = trial([{"role": "developer", "content": _MARK}, _QUESTION], {})
    return Traits(
        shows_tools=TOOL["name"] in offer if offer else bool(re.search(r"\btools\b", source)),
        has_tool_role=_quotes(source, "tool"),
        has_developer_role=_quotes(source, "developer") and _MARK in developer,
        new_turn_sample=offer.rpartition(_USER)[2],
        call_sample=trial([_QUESTION, answer, _RESULT], _WITH_TOOLS).rpartition(_USER)[2],
    )


def _quotes(source: str, word: str) -> bool:
    return f'"{word}"' in source or f"'{word}'" in source
