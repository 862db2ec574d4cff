"""The request of /v1/messages, and its translation into a conversation."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Annotated, Literal

from pydantic import Field

from ...chat import conversation as chat
from ...chat.conversation import MAX_MESSAGES, MAX_TOOLS, Effort
from ...errors import RequestError
from ..agents import AgentFields, keep_thoughts
from ..http.body import Json, Schema
from ..openai.formats import json_constraint
from ..openai.schemas import Count, StopStrings
from .blocks import (
    Block,
    Blocks,
    Readable,
    Texts,
    Thinking,
    ToolChange,
    ToolReference,
    ToolResult,
    ToolUse,
    part_of,
    without_billing_header,
)
from .tools import Tool, ToolChoice

Role = Literal["user", "assistant", "system"]
_ONLY_FROM = {"tool_result": "user", "tool_use": "assistant", "thinking": "assistant"}


class OutputFormat(Schema):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class OutputConfig(Schema):
    effort: Effort | None = None
    format: OutputFormat | None = None

    unsupported = ("task_budget",)


class Message(Schema):
    role: Role
    content: Blocks = Field(default_factory=list)
    # Only system messages have these two.
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: OutputConfig | None = None

    unsupported = ("tool_calls",)  # chat's


class ThinkingConfig(Schema):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"] = "adaptive"
    budget_tokens: Count | None = None
    display: str = "summarized"


class KeptTurns(Schema):
    type: Literal["all", "thinking_turns"] = "thinking_turns"
    value: Annotated[int, Field(ge=1)] = 1


class ContextEdit(Schema):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | KeptTurns = Field(default_factory=KeptTurns)


class ContextManagement(Schema):
    edits: list[ContextEdit] = Field(default_factory=list, max_length=1)


class CountRequest(AgentFields):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: Texts = Field(default_factory=list)
    tools: list[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: ToolChoice = Field(default_factory=ToolChoice)
    thinking: ThinkingConfig = Field(default_factory=ThinkingConfig)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # where older clients put the format
    context_management: ContextManagement = Field(default_factory=ContextManagement)

    unsupported = (
        *AgentFields.unsupported,
        *("compaction", "container", "mcp_servers", "resumption", "stop", "thread"),
        *("instructions", "max_output_tokens", "parallel_tool_calls", "thinking_token_budget"),
    )

    def conversation(self) -> chat.Conversation:
        messages = list(self._messages())
        last = messages[-1] if messages else None
        # A last message from the assistant is the start of its answer.
        begun = last is not None and last.role == "assistant" and not last.calls
        if last and begun and not last.content:
            messages, begun = messages[:-1], False
        for edit in self.context_management.edits:
            if edit.keep != "all" and edit.keep.type != "all":
                messages = keep_thoughts(messages, edit.keep.value)
        format = self.output_config.format or self.output_format
        answer = json_constraint(format.json_schema, "output_config") if format else None
        return chat.Conversation(
            messages=messages,
            tools=[tool.translated() for tool in self._offered_tools()],
            tool_choice=self.tool_choice.translated(self.tools),
            answer_format=answer,
            thinking=self._thinking(),
            ending="continue" if begun else "new_turn",
            template_variables=self.chat_template_kwargs,
        )

    def _messages(self) -> Iterator[chat.Message]:
        texts = [without_billing_header(block.text) for block in self.system]
        if system := "\n".join(filter(None, texts)):
            yield chat.Message("system", system)
        newest = max((at for at, m in enumerate(self.messages) if m.role == "user"), default=0)
        shown = (m for at, m in enumerate(self.messages) if m.clear_at == "never" or at > newest)
        for role, run in groupby(shown, lambda message: message.role):
            messages = list(run)
            blocks = [block for message in messages for block in message.content]
            yield from _turn(role, blocks, fresh=messages[-1] is self.messages[newest])

    def _offered_tools(self) -> list[Tool]:
        tools, removed = {tool.name: tool for tool in self.tools}, set[str]()
        loaded = {self.tool_choice.name}
        for block in (block for message in self.messages for block in message.content):
            if isinstance(block, ToolResult):
                loaded.update(b.tool_name for b in block.content if isinstance(b, ToolReference))
            elif isinstance(block, ToolChange) and block.type == "tool_removal":
                removed.add(block.tool.name)
            elif isinstance(block, ToolChange):
                name = block.tool.name
                if defined := block.tool.definition:
                    name, tools[defined.name] = defined.name, defined
                loaded.add(name)
                removed.discard(name)
        # Anthropic's own search does not run here, so what it would have found is offered.
        searched = any(tool.type.startswith("tool_search") for tool in self.tools)
        return [
            tool
            for name, tool in tools.items()
            if tool.type == "custom" and name not in removed
            if searched or name in loaded or not tool.defer_loading
        ]

    def _thinking(self) -> chat.Thinking:
        configs = [self.output_config, *(message.output_config for message in self.messages)]
        effort = next((c.effort for c in reversed(configs) if c and c.effort), None)
        if self.thinking.type == "disabled":
            return chat.Thinking(enabled=False)
        enabled = True if self.thinking.type == "enabled" else None
        return chat.Thinking(enabled, effort, self.thinking.budget_tokens)


class MessagesRequest(CountRequest):
    max_tokens: Annotated[int, Field(ge=0)]
    stop_sequences: StopStrings = Field(default_factory=list)


def _turn(role: Role, blocks: list[Block], fresh: bool) -> Iterator[chat.Message]:
    """`fresh` marks the user's newest turn. Results come first, right after their calls."""
    for block in blocks:
        if (owner := _ONLY_FROM.get(block.type, role)) != role:
            raise RequestError(f"A {block.type} block belongs in a message of the {owner}.")
    results = [block for block in blocks if isinstance(block, ToolResult)]
    for result in results:
        yield result.message
    parts = [part_of(b, fresh and not results) for b in blocks if isinstance(b, Readable)]
    if role == "assistant":
        thought = "\n".join(filter(None, (b.text for b in blocks if isinstance(b, Thinking))))
        calls = [chat.PastCall(b.id, b.name, b.input) for b in blocks if isinstance(b, ToolUse)]
        yield replace(chat.Message.of(role, parts), thought=thought or None, calls=calls)
    elif parts:
        yield chat.Message.of(role, parts)
    elif role == "user" and not results:
        raise RequestError("A user message needs content.")
