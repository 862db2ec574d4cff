"""Learns what a chat template takes, by trying it. A mention in its source is not enough."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal, get_args

from .conversation import Effort

Json = dict[str, Any]
Trial = Callable[[list[Json], Json], str]  # messages and variables to a prompt; empty if it fails

# Any id, nine letters and digits as Mistral's are, or one that names the tool as Kimi's do.
IdKind = Literal["any", "short", "named"]

EFFORTS: tuple[str, ...] = get_args(Effort)
THOUGHT_KEYS = ("reasoning", "reasoning_content", "thinking", "tool_plan")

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
_ID_KINDS, _BOTH = get_args(IdKind), (False, True)
_QUESTION = {"role": "user", "content": _USER}


@dataclass(frozen=True)
class CallForm:
    """How a template wants a past call."""

    arguments_as_text: bool = False
    content_as_none: bool = False
    ids: IdKind = "any"


@dataclass(frozen=True)
class Traits:
    takes_tools: bool  # it does not fail on them
    shows_tools: bool
    has_tool_role: bool
    has_developer_role: bool
    takes_system: bool
    takes_later_system: bool
    keeps_system_after_result: bool  # Mistral Nemo's shows it only if a user spoke last
    call_form: CallForm | None  # None if it leaves calls out
    takes_parallel_calls: bool
    takes_thought_blocks: bool  # a thought is a part of the content
    takes_thought_and_text: bool  # both, beside a call
    efforts: tuple[str, ...]  # the values of `reasoning_effort` that it knows
    has_thinking_switch: bool  # a variable called `thinking`
    new_turn_sample: str  # what follows a user's message in a prompt
    call_sample: str  # what follows it when the assistant has answered with `CALL`


def probe(source: str, trial: Trial) -> Traits:
    def shows(*messages: Json) -> bool:
        return _MARK in trial(list(messages), {})

    def turn(form: CallForm, values: tuple[str, ...] = (_VALUE,), **fields: Any) -> str:
        return trial(_round_trip(form, values, fields), _WITH_TOOLS).rpartition(_USER)[2]

    def keeps_call(form: CallForm) -> bool:
        return TOOL["name"] in turn(form).partition(_VALUE)[0] and _VALUE in turn(form)

    offer, system = trial([_QUESTION], _WITH_TOOLS), {"role": "system", "content": _MARK}
    forms = [CallForm(text, none, ids) for ids, text, none in product(_ID_KINDS, _BOTH, _BOTH)]
    form = next(filter(keeps_call, forms), None)
    usual, answer = form or CallForm(), {"role": "assistant", "content": "a"}
    thought = dict.fromkeys(THOUGHT_KEYS, _MARK)
    blocks = turn(usual, content=[{"type": "thinking", "thinking": _MARK}])
    twice = trial([system, _QUESTION, answer, system, _QUESTION], {})
    takes_tools = bool(offer or form) or not trial([_QUESTION], {})
    mentions_tools = takes_tools and bool(re.search(r"\btools\b", source))
    return Traits(
        takes_tools=takes_tools,
        shows_tools=TOOL["name"] in offer if offer else mentions_tools,
        has_tool_role=_quotes(source, "tool")
        and shows(_QUESTION, answer, system | {"role": "tool"}),
        has_developer_role=_quotes(source, "developer")
        and shows(system | {"role": "developer"}, _QUESTION),
        takes_system=shows(system, _QUESTION) or not trial([_QUESTION], {}).count(_USER),
        # One that moves it to the top would change the prompt's start with every turn.
        takes_later_system=twice.count(_MARK) > 1 and _MARK in twice.partition(_USER)[2],
        keeps_system_after_result=_MARK
        in trial([system, *_round_trip(usual, (_VALUE,), {})], _WITH_TOOLS),
        call_form=form,
        takes_parallel_calls=_MARK in turn(usual, (_VALUE, _MARK)),
        takes_thought_blocks=_MARK in blocks and not _quotes(blocks, "thinking"),
        takes_thought_and_text=bool(turn(usual, (_VALUE,), content="a", **thought))
        or not turn(usual),
        efforts=_efforts(source, trial),
        has_thinking_switch=trial([_QUESTION], {"thinking": True})
        != trial([_QUESTION], {"thinking": False}),
        new_turn_sample=offer.rpartition(_USER)[2],
        call_sample=turn(usual),
    )


def needs_parts(trial: Trial) -> bool:
    """Templates for images may take a message's text only as a list of parts."""
    parts = [{"type": "text", "text": _USER}]
    # A template that cuts the text short would print the list itself.
    prompt = trial([_QUESTION | {"content": parts}], {}).replace(str(parts), "")
    return _USER not in trial([_QUESTION], {}) and _USER in prompt


def _round_trip(form: CallForm, values: tuple[str, ...], fields: Json) -> list[Json]:
    calls, results = [], []
    for index, value in enumerate(values):
        ids = {"short": f"{_ID[:-1]}{index}", "named": f"functions.{TOOL['name']}:{index}"}
        call_id, arguments = ids.get(form.ids, f"id_{index}"), CALL["arguments"] | {"text": value}
        function = CALL | {
            "arguments": json.dumps(arguments) if form.arguments_as_text else arguments
        }
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append({"role": "tool", "content": "a", "name": "a", "tool_call_id": call_id})
    answer = {"role": "assistant", "content": None if form.content_as_none else ""}
    return [_QUESTION, answer | {"tool_calls": calls} | fields, *results]


def _efforts(source: str, trial: Trial) -> tuple[str, ...]:
    def rendered(effort: str) -> str:
        variables = {"reasoning_effort": effort, "enable_thinking": True, "thinking": True}
        return trial([_QUESTION], variables)

    if "reasoning_effort" not in source:
        return ()
    known = {effort for effort in EFFORTS if _quotes(source, effort) and rendered(effort)}
    # One that prints the value, or has a level for all that it does not name, takes the usual.
    unknown = rendered(_MARK)
    if unknown and unknown not in map(rendered, known):
        known |= {"low", "medium", "high"}
    return tuple(effort for effort in EFFORTS if effort in known)


def _quotes(source: str, word: str) -> bool:
    return f'"{word}"' in source or f"'{word}'" in source
