"""OpenAI's messages and tools, and their translation into a conversation."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from ...chat import conversation as chat
from ...chat.content import Image, Part, join_parts
from ...chat.conversation import MAX_MESSAGES, MAX_TOOLS, TOOL_NAME, Effort, Role
from ...errors import RequestError
from ...text.constraints import Constraint
from ..http.body import Json, Schema, expecting


class TextPart(Schema):
    type: Literal["text"]
    text: str


class RefusalPart(Schema):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ImageUrl(Schema):
    url: str  # `detail` is a hint for OpenAI's own models; here the checkpoint sets the size


class ImagePart(Schema):
    type: Literal["image_url"]
    image_url: str | ImageUrl

    def translated(self) -> Image:
        return Image(self.image_url if isinstance(self.image_url, str) else self.image_url.url)


class OtherMediaPart(Schema):
    type: Literal["input_audio", "audio_url", "audio", "video_url", "video", "file"]


_Part = TextPart | RefusalPart | ImagePart | OtherMediaPart


def _translated(part: _Part) -> Part:
    if isinstance(part, OtherMediaPart):
        raise RequestError(
            f"A part of type {part.type} is not supported: only text and images are.",
            "messages",
            "unsupported_parameter",
        )
    return part.translated() if isinstance(part, ImagePart) else part.text


class CalledFunction(Schema):
    name: str
    arguments: Annotated[str | Json, expecting("a string of JSON, or an object")] = ""


class ToolCall(Schema):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Schema):
    role: Role
    content: Annotated[
        str | list[_Part] | None,
        expecting("a string or a list of text and image_url parts"),
    ] = None
    refusal: str | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    unsupported = ("audio", "function_call")

    def translated(self) -> chat.Message:
        content = self.content
        images: list[Image] = []
        if content is None and self.role != "assistant":
            raise RequestError(f"A {self.role} message needs content.", "messages")
        if isinstance(content, list):
            content, images = join_parts(map(_translated, content))
        return chat.Message(
            role=self.role,
            content=content or self.refusal or "",
            name=self.name,
            thought=self.reasoning or self.reasoning_content,
            calls=[
                chat.PastCall(call.id, call.function.name, call.function.arguments)
                for call in self.tool_calls or ()
            ],
            call_id=self.tool_call_id,
            images=images,
        )


class Function(Schema):
    name: Annotated[str, Field(pattern=f"^{TOOL_NAME}$")]
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False

    unsupported = ("input_schema",)  # Anthropic's


class Tool(Schema):
    type: Literal["function"] = "function"
    function: Function
    strict: bool = False  # where the Responses API has it

    def translated(self) -> chat.Tool:
        function = self.function
        strict = function.strict or self.strict
        return chat.Tool(function.name, function.description, function.parameters, strict)


class FunctionName(Schema):
    name: str


class NamedTool(Schema):
    type: Literal["function"] = "function"
    function: FunctionName


class ToolSubset(Schema):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[NamedTool], Field(max_length=MAX_TOOLS)]


class AllowedTools(Schema):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


class ConversationFields(Schema):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | NamedTool | AllowedTools,
        expecting(
            '"none", "auto", "required", {"type": "function", "function": {"name": ...}} or '
            '{"type": "allowed_tools", "allowed_tools": {"mode": ..., "tools": [...]}}'
        ),
    ] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    thinking_token_budget: Annotated[int, Field(ge=-1)] = -1
    add_generation_prompt: bool | None = None  # true, unless the final message is continued
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: Json = Field(default_factory=dict)

    unsupported: ClassVar[tuple[str, ...]] = (
        "chat_template",
        "documents",
        "function_call",
        "functions",
    )

    def conversation(self, answer_format: Constraint | None = None) -> chat.Conversation:
        budget = self.thinking_token_budget
        return chat.Conversation(
            messages=[message.translated() for message in self.messages],
            tools=[tool.translated() for tool in self.tools],
            tool_choice=self._tool_choice(),
            answer_format=answer_format,
            thinking=chat.Thinking(
                effort=self.reasoning_effort, budget=budget if budget >= 0 else None
            ),
            ending=self._ending(),
            template_variables=self.chat_template_kwargs,
            add_special_tokens=self.add_special_tokens,
        )

    def _tool_choice(self) -> chat.ToolChoice:
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, NamedTool):
            return chat.ToolChoice.named(choice.function.name)
        if isinstance(choice, AllowedTools):
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            return chat.ToolChoice(choice.allowed_tools.mode, names, parallel)
        return chat.ToolChoice(choice, parallel=parallel)

    def _ending(self) -> Literal["new_turn", "continue", "closed"]:
        if not self.continue_final_message:
            return "closed" if self.add_generation_prompt is False else "new_turn"
        if self.add_generation_prompt:
            raise RequestError(
                "continue_final_message cannot be combined with add_generation_prompt.",
                "continue_final_message",
            )
        return "continue"
