"""Messages and tools, and the prompt that the chat template makes of them."""

import asyncio
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from ...chat.template import ChatTemplate
from ...errors import RequestError
from ...generation.service import Service
from ..http.body import Json, Schema, expecting
from .formats import parse_if_text

MAX_MESSAGES = 16384
MAX_TOOLS = 512


class TextPart(Schema):
    type: Literal["text"]
    text: str


class CalledFunction(Schema):
    name: str
    # Clients send a string, and templates expect the object.
    arguments: Annotated[
        Json, BeforeValidator(lambda value: parse_if_text(value or {}), Json | str)
    ] = Field(default_factory=dict)


class ToolCall(Schema):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        str | Annotated[list[TextPart], Field(fail_fast=True)] | None,
        expecting("a string or a list of text parts"),
    ] = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None

    def for_template(self, template: ChatTemplate) -> Json:
        content = self.content
        if content is None and self.role != "assistant":
            raise RequestError(f"A {self.role} message needs content.", "messages")
        if isinstance(content, list):
            content = "\n".join(part.text for part in content)
        renamed = self.role == "developer" and "developer" not in template.source
        reasoning = self.reasoning or self.reasoning_content
        optional = {
            "name": self.name,
            "reasoning": reasoning,
            "reasoning_content": reasoning,
            "tool_calls": [call.model_dump() for call in self.tool_calls or ()],
            "tool_call_id": self.tool_call_id,
        }
        message = {"role": "system" if renamed else self.role, "content": content or ""}
        return message | {key: value for key, value in optional.items() if value}


class Function(Schema):
    name: Annotated[str, Field(pattern=r"^[\w.:/ -]{1,128}$")]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Schema):
    type: Literal["function"] = "function"
    function: Function

    def for_template(self) -> Json:
        function = {key: value for key, value in self.function if value is not None}
        return {"type": self.type, "function": function}


class Conversation(Schema):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] = Field(
        default_factory=list
    )
    add_generation_prompt: bool | None = None  # true, unless the final message is continued
    continue_final_message: bool = False
    add_special_tokens: bool = False  # a template writes its own
    chat_template_kwargs: Json = Field(default_factory=dict)

    unsupported: ClassVar[tuple[str, ...]] = (
        "chat_template",
        "documents",
        "function_call",
        "functions",
    )

    async def render(self, service: Service) -> str:
        if service.template is None:
            raise RequestError(
                "This model has no chat template: start the server with --chat-template, "
                "or use /v1/completions.",
                "messages",
            )
        if self.add_generation_prompt and self.continue_final_message:
            raise RequestError(
                "continue_final_message cannot be combined with add_generation_prompt.",
                "continue_final_message",
            )
        return await asyncio.to_thread(self._render, service.template)

    def _render(self, template: ChatTemplate) -> str:
        new_turn = self.add_generation_prompt is not False and not self.continue_final_message
        return template.render(
            [message.for_template(template) for message in self.messages],
            [tool.for_template() for tool in self.tools] or None,
            self.chat_template_kwargs,
            add_generation_prompt=new_turn,
            continue_final_message=self.continue_final_message,
        )
