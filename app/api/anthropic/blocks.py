"""The content blocks of a request."""

import base64
import re
from typing import Annotated, Literal

from pydantic import Field, Tag

from ...chat.content import Image as ChatImage
from ...chat.content import Part, join_parts
from ...chat.conversation import Message
from ..agents import by_type, or_text, unreadable
from ..http.body import Json, Schema
from .tools import Tool

_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_OUR_SIGNATURE = "tailrace:"


def without_billing_header(text: str) -> str:
    """Claude Code's first line changes with each request, and would defeat prefix reuse."""
    return _BILLING_HEADER.sub("", text)


def signature(hidden_thought: str) -> str:
    """Clients send it back as it is, so it can carry a thought that they asked not to see."""
    return _OUR_SIGNATURE + base64.b64encode(hidden_thought.encode()).decode()


def _text_block(text: str) -> Json:
    return {"type": "text", "text": text}


class Text(Schema):
    type: Literal["text"] = "text"
    text: str


_Texts = list[Text]
Texts = Annotated[_Texts, or_text(_Texts, _text_block)]


class ImageData(Schema):
    type: Literal["base64"]
    data: str

    @property
    def url(self) -> str:
        return f"data:;base64,{self.data}"


class ImageUrl(Schema):
    type: Literal["url"]
    url: str


class StoredImage(Schema):
    """On Anthropic's servers."""

    type: Literal["file"]


class Image(Schema):
    type: Literal["image"]
    source: Annotated[ImageData | ImageUrl | StoredImage, Field(discriminator="type")]


class Source(Schema):
    type: str
    data: str = ""
    content: Texts = Field(default_factory=list)


class Document(Schema):
    type: Literal["document"]
    source: Source
    title: str = ""
    context: str = ""


class SearchResult(Schema):
    type: Literal["search_result"]
    source: str
    title: str
    content: Texts


class ToolReference(Schema):
    """Loads a tool whose definition was deferred."""

    type: Literal["tool_reference"]
    tool_name: str


Readable = Text | Image | Document | SearchResult | ToolReference
_READABLE = ("text", "image", "document", "search_result", "tool_reference")
_Readable = (
    Annotated[Text, Tag("text")]
    | Annotated[Image, Tag("image")]
    | Annotated[Document, Tag("document")]
    | Annotated[SearchResult, Tag("search_result")]
    | Annotated[ToolReference, Tag("tool_reference")]
)
_Results = list[
    Annotated[_Readable, by_type(lambda kind, _: kind, f"a block: {', '.join(_READABLE)}")]
]


def part_of(block: Readable, refuse_media: bool) -> Part:
    match block:
        case Text():
            return block.text
        case Image(source=ImageData() | ImageUrl() as image):
            return ChatImage(image.url, may_be_left_out=not refuse_media)
        case Image():
            return unreadable("image with a file_id", refuse_media, "messages")
        case ToolReference():
            return f"The tool {block.tool_name} can now be called."
        case SearchResult():
            lines = [block.title, block.source, *(part.text for part in block.content)]
        case Document(source=Source(type="text" | "content") as source):
            lines = [block.title, block.context, source.data, *(p.text for p in source.content)]
        case _:
            return unreadable(block.type, refuse_media, "messages")
    return "\n".join(filter(None, lines))


class ToolResult(Schema):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[_Results, or_text(_Results, _text_block)] = Field(default_factory=list)
    is_error: bool = False

    @property
    def message(self) -> Message:
        """Templates have no field for a failure, so the model is told in words."""
        text, images = join_parts(part_of(block, refuse_media=False) for block in self.content)
        text = f"Error: {text}" if self.is_error else text
        return Message("tool", text, call_id=self.tool_use_id, images=images)


class ToolUse(Schema):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = Field(default_factory=dict)


class Thinking(Schema):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""

    @property
    def text(self) -> str:
        if self.thinking or not self.signature.startswith(_OUR_SIGNATURE):
            return self.thinking
        try:
            return base64.b64decode(self.signature.removeprefix(_OUR_SIGNATURE)).decode()
        except ValueError:
            return ""


class ChangedTool(Schema):
    name: str = ""
    definition: Tool | None = None


class ToolChange(Schema):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


class Foreign(Schema):
    """What only Anthropic's servers can read, in a history that began there."""

    type: str


def _tag(kind: str, _: Json) -> str:
    if kind in ("tool_addition", "tool_removal"):
        return "tool_change"
    hosted = kind.endswith(("_tool_use", "_tool_result"))
    return "foreign" if hosted or kind == "redacted_thinking" else kind


Block = Annotated[
    _Readable
    | Annotated[ToolResult, Tag("tool_result")]
    | Annotated[ToolUse, Tag("tool_use")]
    | Annotated[Thinking, Tag("thinking")]
    | Annotated[ToolChange, Tag("tool_change")]
    | Annotated[Foreign, Tag("foreign")],
    by_type(_tag, "a block: text, thinking, tool_use, tool_result, document or search_result"),
]
_Blocks = list[Block]
Blocks = Annotated[_Blocks, or_text(_Blocks, _text_block)]
