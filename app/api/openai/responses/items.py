"""The items of `input`, and their translation into messages."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec.json import encode
from pydantic import AliasChoices, Field, Tag

from ....chat import conversation as chat
from ....chat.content import Image, Part
from ....chat.conversation import MAX_MESSAGES
from ...agents import by_type, or_text, unreadable
from ...http.body import Json, Schema
from ..conversation import ImageUrl
from .tools import RAW_INPUT, Tools, full_name, offers

_TEXT_PARTS = ("", "text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
_MEDIA = {
    "input_image": "image",
    "image_url": "image",
    "input_file": "file",
    "input_audio": "audio",
    "input_video": "video",
    "encrypted_content": "encrypted content",
}


class TextPart(Schema):
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class MediaPart(Schema):
    type: str
    image_url: str | ImageUrl | None = None

    def translated(self, refuse: bool) -> Part:
        kind, url = _MEDIA[self.type], self.image_url
        if kind == "image" and url is not None:
            return Image(url if isinstance(url, str) else url.url, "input", not refuse)
        return unreadable("image with no image_url" if kind == "image" else kind, refuse, "input")


_Part = Annotated[
    Annotated[TextPart, Tag("text")] | Annotated[MediaPart, Tag("media")],
    by_type(
        lambda kind, _: "text" if kind in _TEXT_PARTS else "media" if kind in _MEDIA else None,
        "a part of type input_text, input_image, output_text or refusal",
    ),
]
_Parts = list[_Part]
Parts = Annotated[_Parts, or_text(_Parts, lambda text: {"text": text})]


def _translated(parts: Parts, refuse_media: bool = False) -> list[Part]:
    return [p.text if isinstance(p, TextPart) else p.translated(refuse_media) for p in parts]


def _text_of(parts: Parts) -> str:
    """Of what the assistant wrote, which has no images."""
    return "\n".join(
        part.text if isinstance(part, TextPart) else unreadable(_MEDIA[part.type], False, "input")
        for part in parts
    )


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts = Field(default_factory=list)

    unsupported = ("tool_calls",)  # chat's


class Reasoning(Schema):
    content: Parts = Field(default_factory=list)
    summary: Parts = Field(default_factory=list)


class FunctionCall(Schema):
    call_id: str = Field(validation_alias=AliasChoices("call_id", "id"))
    name: str
    namespace: str | None = None
    arguments: str | Json = ""

    def translated(self) -> chat.PastCall:
        return chat.PastCall(self.call_id, full_name(self.namespace, self.name), self.arguments)


class CustomCall(FunctionCall):
    input: str = ""

    def translated(self) -> chat.PastCall:
        name = full_name(self.namespace, self.name)
        return chat.PastCall(self.call_id, name, {RAW_INPUT: self.input})


class BuiltinCall(Schema):
    """Of a tool that OpenAI defines and the client runs, such as `shell` or `tool_search`."""

    type: str
    call_id: str
    arguments: str | Json = Field(
        "", validation_alias=AliasChoices("arguments", "action", "operation")
    )

    def translated(self) -> chat.PastCall:
        return chat.PastCall(self.call_id, self.type.removesuffix("_call"), self.arguments)


class CallOutput(Schema):
    call_id: str | None = None
    output: Parts = Field(default_factory=list)

    @property
    def parts(self) -> list[Part]:
        return _translated(self.output)


class BuiltinOutput(Schema):
    type: str
    call_id: str = Field(validation_alias=AliasChoices("call_id", "id"))
    output: Any = ""

    @property
    def parts(self) -> list[Part]:
        match self.type, self.output:
            case "computer_call_output", {"image_url": str(url)}:
                return [Image(url, "input", may_be_left_out=True)]
            case "computer_call_output", _:
                return [unreadable("screenshot", False, "input")]
        return [self.output if isinstance(self.output, str) else encode(self.output).decode()]


class MoreTools(Schema):
    """What a search has found, or what the client adds in mid-conversation."""

    call_id: str | None = None
    tools: Tools

    @property
    def parts(self) -> list[Part]:
        return [f"These tools can now be called: {', '.join(offers(self.tools)) or 'none'}."]


class Reference(Schema):
    """Stands for an item in a stored response's output."""

    id: str


class Foreign(Schema):
    """What OpenAI's servers did on their own, in a history that began there."""

    type: str


_TAGS = {
    "message": "message",
    "reasoning": "reasoning",
    "function_call": "function_call",
    "custom_tool_call": "custom_tool_call",
    "function_call_output": "output",
    "custom_tool_call_output": "output",
    "tool_search_output": "more_tools",
    "additional_tools": "more_tools",
    "item_reference": "reference",
    "compaction": "foreign",
}


def _tag(kind: str, item: Json) -> str | None:
    if not kind:
        return "reference" if item.keys() <= {"id", "type"} else "message"
    if kind in _TAGS:
        return _TAGS[kind]
    if kind.endswith("_call") or kind.startswith("mcp_"):
        return "builtin_call" if item.get("call_id") else "foreign"
    return "builtin_output" if kind.endswith("_call_output") else None


Item = Annotated[
    Annotated[Message, Tag("message")]
    | Annotated[Reasoning, Tag("reasoning")]
    | Annotated[FunctionCall, Tag("function_call")]
    | Annotated[CustomCall, Tag("custom_tool_call")]
    | Annotated[BuiltinCall, Tag("builtin_call")]
    | Annotated[CallOutput, Tag("output")]
    | Annotated[BuiltinOutput, Tag("builtin_output")]
    | Annotated[MoreTools, Tag("more_tools")]
    | Annotated[Reference, Tag("reference")]
    | Annotated[Foreign, Tag("foreign")],
    by_type(_tag, "a message, reasoning, a tool's call or output, or an item_reference"),
]
Items = Annotated[list[Item], Field(max_length=MAX_MESSAGES)]


@dataclass
class _Turn:
    """The items that the assistant wrote in one go, which a template takes as one message."""

    thoughts: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[chat.PastCall] = field(default_factory=list)

    def finish(self) -> Iterator[chat.Message]:
        thought, text = ("\n".join(filter(None, parts)) for parts in (self.thoughts, self.texts))
        if thought or self.texts or self.calls:
            yield chat.Message("assistant", text, thought=thought or None, calls=self.calls)
        self.thoughts, self.texts, self.calls = [], [], []


def messages_of(items: Sequence[Item]) -> Iterator[chat.Message]:
    turn, after_result = _Turn(), False
    for item in items:
        if isinstance(item, FunctionCall | BuiltinCall):
            turn.calls.append(item.translated())
        elif isinstance(item, Reasoning) or (
            isinstance(item, Message) and item.role == "assistant"
        ):
            if turn.texts and not turn.calls:  # nothing may come between calls and their results
                yield from turn.finish()
            if isinstance(item, Reasoning):
                turn.thoughts.append(_text_of(item.content or item.summary))
            else:
                turn.texts.append(_text_of(item.content))
        elif isinstance(item, Message):
            yield from turn.finish()
            # Some agents pass on a tool's image as a message from the user.
            fresh = item is items[-1] and not after_result
            yield chat.Message.of(item.role, _translated(item.content, refuse_media=fresh))
        elif isinstance(item, CallOutput | BuiltinOutput) or (
            isinstance(item, MoreTools) and item.call_id
        ):
            yield from turn.finish()
            yield chat.Message.of("tool", item.parts, item.call_id)
        elif isinstance(item, Foreign) and item.type == "compaction":
            yield from turn.finish()
            yield chat.Message("user", unreadable("encrypted summary", False, "input"))
        after_result = isinstance(item, CallOutput | BuiltinOutput)
    yield from turn.finish()
