"""Anthropic's tools, and the choice among them."""

from collections.abc import Collection
from typing import Literal, Self

from msgspec.json import encode
from pydantic import Field, model_validator

from ...chat import conversation as chat
from ...errors import RequestError, excerpt
from ..http.body import Json, Schema


class Tool(Schema):
    type: str = "custom"  # any other is one that Anthropic defines, and is not offered
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] = Field(default_factory=list)
    strict: bool = False
    defer_loading: bool = False

    unsupported = ("parameters",)  # OpenAI's

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type == "function" or (self.type == "custom" and not self.name):
            raise ValueError("a tool has a name and an input_schema, and needs no type")
        return self

    def translated(self) -> chat.Tool:
        description = self.description
        if self.input_examples:
            examples = encode(self.input_examples).decode()
            description = f"{description or ''}\nExamples of input: {examples}".lstrip()
        return chat.Tool(self.name, description, self.input_schema, self.strict)


class ToolChoice(Schema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def translated(self, tools: Collection[Tool]) -> chat.ToolChoice:
        if self.type != "tool":
            mode = "required" if self.type == "any" else self.type
            return chat.ToolChoice(mode, parallel=not self.disable_parallel_tool_use)
        if any(tool.name == self.name and tool.type != "custom" for tool in tools):
            raise RequestError(
                f"{excerpt(self.name)} is one of Anthropic's own tools, which this server "
                "does not have; force a tool with an input_schema."
            )
        return chat.ToolChoice.named(self.name)
