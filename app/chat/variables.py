"""What a template gets beside the messages: the tools, and how hard to think."""

from typing import Any

from .conversation import Conversation, Thinking, Tool
from .probes import EFFORTS, Json, Traits


def variables_for(conversation: Conversation, traits: Traits, fill: bool) -> Json:
    """`fill` gives tools the optional fields that some templates cannot do without."""
    functions = map(
        _filled if fill else function_of, conversation.tools if traits.takes_tools else ()
    )
    return {
        **_thinking(conversation.thinking, traits),
        **conversation.template_variables,
        "tools": [{"type": "function", "function": function} for function in functions] or None,
        "add_generation_prompt": conversation.ending == "new_turn",
    }


def function_of(tool: Tool) -> Json:
    function = {
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.parameters,
        "strict": tool.strict or None,
    }
    return {key: value for key, value in function.items() if value is not None}


def _filled(tool: Tool) -> Json:
    parameters = {"type": "object", "properties": {}, "required": []} | (tool.parameters or {})
    if isinstance(declared := parameters["properties"], dict):
        parameters["properties"] = {name: _described(one) for name, one in declared.items()}
    filled = {"name": tool.name, "description": tool.description or "", "parameters": parameters}
    return function_of(tool) | filled


def _described(schema: Any) -> Any:
    return (
        schema | {"description": schema.get("description") or ""}
        if isinstance(schema, dict)
        else schema
    )


def _thinking(thinking: Thinking, traits: Traits) -> Json:
    """Each family has its own variable, and a template passes over those of the others."""
    variables: Json = {}
    if (wanted := thinking.wanted) is not None:
        variables["enable_thinking"] = wanted
        if traits.has_thinking_switch:
            variables["thinking"] = wanted
    if (budget := thinking.limit) is not None:
        variables["thinking_budget"] = budget
    if effort := "none" if wanted is False else thinking.effort:
        rank = EFFORTS.index(effort)
        levels = [level for level in traits.efforts if level != "none" or not wanted]
        if levels:
            variables["reasoning_effort"] = min(levels, key=lambda x: abs(EFFORTS.index(x) - rank))
        variables["low_effort"] = effort in ("minimal", "low")
        variables["medium_effort"] = effort in ("minimal", "low", "medium")
    return variables
