"""Turns a conversation into the messages, tools and variables that one template understands."""

import json
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

import pydantic_core

from .conversation import Conversation, Message, Tool
from .formats.syntax import CallSyntax
from .probes import Json, Traits


def messages_for(
    conversation: Conversation, traits: Traits, syntax: CallSyntax, shield: Callable[[str], str]
) -> list[Json]:
    """`shield` is applied to whatever users and tools wrote."""
    messages = [_message(message, traits, shield) for message in conversation.messages]
    if conversation.tools and not traits.shows_tools:
        messages = _describe_tools(messages, conversation.tools, syntax)
    if not traits.shows_calls:
        messages = _calls_as_text(messages, syntax, keep_role=traits.has_tool_role)
    return messages


def tools_for(conversation: Conversation) -> list[Json] | None:
    tools = [{"type": "function", "function": _function(tool)} for tool in conversation.tools]
    return tools or None


def variables_for(conversation: Conversation) -> Json:
    thinking, variables = conversation.thinking, dict[str, Any]()
    if thinking.effort:
        variables["enable_thinking"] = thinking.effort != "none"
        variables["reasoning_effort"] = thinking.effort
    if thinking.enabled is not None:
        variables["enable_thinking"] = thinking.enabled
    return variables | dict(conversation.template_variables)


def _message(message: Message, traits: Traits, shield: Callable[[str], str]) -> Json:
    role = message.role
    if role == "developer" and not traits.has_developer_role:
        role = "system"
    texts = {"content": message.content, "name": message.name, "tool_call_id": message.call_id}
    if role in ("user", "tool"):
        texts = {key: text and shield(text) for key, text in texts.items()}
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": _as_object(call.arguments)},
        }
        for call in message.calls
    ]
    thought = {"reasoning": message.thought, "reasoning_content": message.thought}
    given = texts | thought | {"tool_calls": calls}
    return {"role": role, "content": ""} | {key: value for key, value in given.items() if value}


def _as_object(arguments: str | Mapping[str, Any]) -> Mapping[str, Any]:
    """Templates need an object. A call that was cut short keeps as much as it had written."""
    if not isinstance(arguments, str):
        return arguments
    try:
        parsed = pydantic_core.from_json(
            arguments.strip() or "{}", allow_partial="trailing-strings"
        )
    except ValueError:
        parsed = arguments
    return parsed if isinstance(parsed, dict) else {} if parsed is None else {"arguments": parsed}


def _function(tool: Tool) -> Json:
    function = {
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.parameters,
        "strict": tool.strict or None,
    }
    return {key: value for key, value in function.items() if value is not None}


def _describe_tools(messages: list[Json], tools: Sequence[Tool], syntax: CallSyntax) -> list[Json]:
    """They go into the first message, since not every template takes a system message."""
    listed = "\n".join(json.dumps(_function(tool), ensure_ascii=False) for tool in tools)
    example = syntax.write([("FUNCTION_NAME", {"PARAMETER_NAME": "VALUE"})])
    first, *others = messages
    content = (
        f"You can call these functions:\n<tools>\n{listed}\n</tools>\n"
        f"To call one, reply with:\n{example}\n\n{first['content']}"
    )
    return [first | {"content": content}, *others]


def _calls_as_text(messages: list[Json], syntax: CallSyntax, keep_role: bool) -> list[Json]:
    """Unless the template knows the role `tool`, a run of results becomes one user message."""
    plain: list[Json] = []
    for role, run in groupby(messages, lambda message: message["role"]):
        if role == "tool" and not keep_role:
            results = (f"<tool_response>\n{result['content']}\n</tool_response>" for result in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += (_with_calls(message, syntax) for message in run)
    return plain


def _with_calls(message: Json, syntax: CallSyntax) -> Json:
    if "tool_calls" not in message:
        return message
    plain = dict(message)  # without the calls, on which the template may fail
    functions = [call["function"] for call in plain.pop("tool_calls")]
    calls = syntax.write([(function["name"], function["arguments"]) for function in functions])
    return plain | {"content": "\n".join(filter(None, [message["content"], calls]))}
