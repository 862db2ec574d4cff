"""Turns a conversation's messages into those that one template understands."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import pydantic_core

from ..text.plain import Shield
from .conversation import Conversation, Message, PastCall, Tool
from .formats.arguments import to_json
from .formats.parser import CALL_ID
from .formats.syntax import CallSyntax
from .probes import THOUGHT_KEYS, CallForm, Json, Traits
from .variables import function_of


def messages_for(
    conversation: Conversation,
    traits: Traits,
    syntax: CallSyntax,
    shield: Shield,
    alternate: bool,
) -> list[Json]:
    """`alternate` joins turns of one role in a row."""
    messages = [_shielded(message, shield) for message in conversation.messages]
    messages = _with_known_roles(messages, traits)
    if conversation.tools and not traits.shows_tools:
        messages[0] = _describe_tools(messages[0], conversation.tools, syntax, shield)
    form = traits.call_form
    if not form:
        messages = list(_calls_as_text(messages, syntax, shield, keep_role=traits.has_tool_role))
    elif form.ids != "any":
        messages = list(_with_ids(messages, named=form.ids == "named"))
    if form and not traits.takes_parallel_calls:
        messages = list(_one_call_a_turn(messages))
    if form and form.content_as_none:
        messages = list(_text_before_calls(messages))
    if alternate:
        messages = _alternating(messages)
    joined_to_result = messages[-1].role == "tool" != conversation.messages[-1].role
    if joined_to_result and not traits.keeps_system_after_result:
        messages = _with_known_roles(messages, replace(traits, takes_system=False))
    return [_as_json(message, traits, form or CallForm(), shield) for message in messages]


def _shielded(message: Message, shield: Shield) -> Message:
    """Before messages are joined, which loses track of who wrote what."""
    hide = shield.hide if message.role in ("user", "tool") else shield.hide_reserved
    content = hide(message.content)
    thought = message.thought and shield.hide_reserved(message.thought)
    same = content is message.content and thought is message.thought
    return message if same else replace(message, content=content, thought=thought)


def _with_known_roles(messages: list[Message], traits: Traits) -> list[Message]:
    """An instruction that the template would drop or refuse joins a message that it takes."""
    if not traits.has_developer_role:
        messages = [replace(m, role="system") if m.role == "developer" else m for m in messages]
    if traits.takes_system and traits.takes_later_system:
        return messages
    runs: list[list[Message]] = []
    open_run = False  # the last run is only instructions, and waits for a user's message
    for message in messages:
        instructs = message.role in ("system", "developer")
        previous = runs[-1][0].role if runs else None
        if (instructs and previous not in (None, "assistant")) or (
            open_run and message.role == "user"
        ):
            runs[-1].append(message)
            open_run = open_run and instructs
        elif instructs and (runs or not traits.takes_system):
            runs.append([replace(message, role="user")])
            open_run = True
        else:
            runs.append([message])
            open_run = False
    return list(map(_joined, runs))


def _alternating(messages: list[Message]) -> list[Message]:
    runs: list[list[Message]] = []
    for message in messages:
        pair = runs[-1][0].role if runs else None, message.role
        if pair in (("user", "user"), ("tool", "user"), ("assistant", "assistant")):
            runs[-1].append(message)
        else:
            runs.append([message])
    return list(map(_joined, runs))


def _joined(run: list[Message]) -> Message:
    if len(run) == 1:
        return run[0]
    return replace(
        run[0],
        content="\n\n".join(message.content for message in run if message.content),
        thought="\n\n".join(message.thought for message in run if message.thought),
        calls=[call for message in run for call in message.calls],
    )


def _describe_tools(
    first: Message, tools: Sequence[Tool], syntax: CallSyntax, shield: Shield
) -> Message:
    """They go into the first message, since not every template takes a system message."""
    listed = shield.hide("\n".join(to_json(function_of(tool)) for tool in tools))
    example = syntax.write([("FUNCTION_NAME", {"PARAMETER_NAME": "VALUE"})])
    content = (
        f"You can call these functions:\n<tools>\n{listed}\n</tools>\n"
        f"To call one, reply with:\n{example}\n\n{first.content}"
    )
    return replace(first, content=content)


def _calls_as_text(
    messages: list[Message], syntax: CallSyntax, shield: Shield, keep_role: bool
) -> Iterator[Message]:
    """Unless the template knows the role `tool`, a run of results becomes one user message."""
    for role, run in groupby(messages, lambda message: message.role):
        if role == "tool" and not keep_role:
            results = (f"<tool_response>\n{result.content}\n</tool_response>" for result in run)
            yield Message("user", "\n".join(results))
            continue
        for message in run:
            if message.calls:
                calls = syntax.write([_function(call, shield) for call in message.calls])
                content = "\n".join(filter(None, [message.content, calls]))
                message = replace(message, content=content, calls=())
            yield message


def _with_ids(messages: list[Message], named: bool) -> Iterator[Message]:
    """Other servers' ids become the model's own kind, the same in every turn."""
    renamed, count = dict[str, str](), 0
    for message in messages:
        calls = []
        for call in message.calls:
            renamed[call.id] = f"functions.{call.name}:{count}" if named else _short_id(call.id)
            calls.append(replace(call, id=renamed[call.id]))
            count += 1
        given = message.call_id or ""
        call_id = renamed.get(given) or _short_id(given) if message.role == "tool" else None
        yield replace(message, calls=calls, call_id=call_id)


def _short_id(given: str) -> str:
    return given if CALL_ID.fullmatch(given) else hashlib.sha256(given.encode()).hexdigest()[:9]


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Each call of a turn becomes a turn of its own, followed by its result."""
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if len(message.calls) < 2:
            yield message
            continue
        results = []
        while at < len(messages) and messages[at].role == "tool":
            results.append(messages[at])
            at += 1
        order = {call.id: index for index, call in enumerate(message.calls)}
        results.sort(key=lambda result: order.get(result.call_id or "", len(order)))
        for index, call in enumerate(message.calls):
            yield replace(Message("assistant") if index else message, calls=[call])
            yield from results[index : index + 1]
        yield from results[len(message.calls) :]


def _text_before_calls(messages: list[Message]) -> Iterator[Message]:
    """For a template that writes a message's calls only if it has no text."""
    for message in messages:
        if message.calls and message.content:
            yield Message("assistant", message.content)
        yield message


def _as_json(message: Message, traits: Traits, form: CallForm, shield: Shield) -> Json:
    content: Any = message.content
    thought, calls = message.thought, []
    for call in message.calls:
        name, arguments = _function(call, shield)
        written = to_json(arguments) if form.arguments_as_text else arguments
        function = {"name": name, "arguments": written}
        calls.append({"id": shield.hide(call.id), "type": "function", "function": function})
    if calls and thought and content and not traits.takes_thought_and_text:
        thought, content = f"{thought}\n\n{content}", ""
    if thought and traits.takes_thought_blocks:
        content = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": content}]
    if calls and form.content_as_none:
        content = None
    author, call_id = (text and shield.hide(text) for text in (message.name, message.call_id))
    optional = dict.fromkeys(THOUGHT_KEYS, thought) | {"name": author}
    given = {**optional, "tool_calls": calls, "tool_call_id": call_id}
    return {"role": message.role, "content": content} | {k: v for k, v in given.items() if v}


def _function(call: PastCall, shield: Shield) -> tuple[str, Mapping[str, Any]]:
    """Arguments often quote what a user or a tool wrote, so they stay text too."""
    return shield.hide(call.name), shield.hide_in(_as_object(call.arguments))


def _as_object(arguments: str | Mapping[str, Any]) -> Mapping[str, Any]:
    """Templates need an object. A call that was cut short keeps as much as it had written."""
    parsed: Any = arguments
    for _ in range(2):  # some clients encode them twice
        if isinstance(parsed, str):
            try:
                parsed = pydantic_core.from_json(
                    parsed.strip() or "{}", allow_partial="trailing-strings"
                )
            except ValueError:
                break
    return (
        parsed if isinstance(parsed, Mapping) else {} if parsed is None else {"arguments": parsed}
    )
