"""Writes tools, calls and results into plain messages, for a template that would drop them."""

import json
from itertools import groupby
from typing import Any

from ..text.markers import CALL_END, CALL_START

Message = dict[str, Any]

_INSTRUCTIONS = (
    "You can call these functions:\n<tools>\n{tools}\n</tools>\nTo call one, reply with:\n"
    f'{CALL_START}\n{{{{"name": <its name>, "arguments": <a JSON object>}}}}\n{CALL_END}'
)


def describe_tools(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """They go into the first message, since not every template takes a system message."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    first, *others = messages
    content = f"{_INSTRUCTIONS.format(tools=listed)}\n\n{first['content']}"
    return [first | {"content": content}, *others]


def calls_as_text(messages: list[Message], keep_role: bool) -> list[Message]:
    """Unless the template knows the role `tool`, a run of results becomes one user message."""
    plain: list[Message] = []
    for role, run in groupby(messages, lambda message: message["role"]):
        if role == "tool" and not keep_role:
            results = (f"<tool_response>\n{result['content']}\n</tool_response>" for result in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += map(_with_calls, run)
    return plain


def _with_calls(message: Message) -> Message:
    plain = dict(message)  # without the calls, on which the template may fail
    calls = [
        f"{CALL_START}\n{json.dumps(call['function'], ensure_ascii=False)}\n{CALL_END}"
        for call in plain.pop("tool_calls", ())
    ]
    return plain | {"content": "\n".join(filter(None, [message["content"], *calls]))}
