"""The kinds of tool in a request. The model sees each as a plain function."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field, Tag

from ....chat import conversation as chat
from ....chat.conversation import MAX_TOOLS
from ....errors import RequestError, excerpt
from ...agents import by_type
from ...http.body import Json, Schema

RAW_INPUT = "input"  # the one parameter that stands for a custom tool's text


class Function(Schema):
    type: Literal["function"] = "function"
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False

    unsupported = ("input_schema",)  # Anthropic's

    def translated(self) -> chat.Tool:
        return chat.Tool(self.name, self.description, self.parameters, self.strict)


class InputFormat(Schema):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class Custom(Schema):
    type: Literal["custom"]
    name: str
    description: str | None = None
    format: InputFormat = Field(default_factory=InputFormat)

    @property
    def lark(self) -> str | None:
        format = self.format
        return format.definition if (format.type, format.syntax) == ("grammar", "lark") else None

    def translated(self) -> chat.Tool:
        text, format = {"type": "string", "description": "The tool's raw input."}, self.format
        if format.type == "grammar" and format.syntax == "regex":
            text["pattern"] = f"^(?:{format.definition})$"
        elif format.type == "grammar":
            text["description"] += f" It follows this Lark grammar:\n{format.definition}"
        schema = {
            "type": "object",
            "properties": {RAW_INPUT: text},
            "required": [RAW_INPUT],
            "additionalProperties": False,
        }
        return chat.Tool(self.name, self.description, schema, strict="pattern" in text)


class Search(Schema):
    """A search for more tools, which the client runs."""

    type: Literal["tool_search"]
    description: str | None = None
    parameters: Json | None = None

    def translated(self) -> chat.Tool:
        return chat.Tool(self.type, self.description, self.parameters)


class Hosted(Schema):
    """One that OpenAI defines or runs. Clients list them by default, so they are passed over."""

    type: str


def _tag(kind: str, tool: Json) -> str:
    if kind == "tool_search" and tool.get("execution") == "client":
        return "search"
    return kind or "function" if "name" in tool or kind in ("", "function", "custom") else "hosted"


_Callable = Annotated[Function, Tag("function")] | Annotated[Custom, Tag("custom")]


class Namespace(Schema):
    type: Literal["namespace"]
    name: Annotated[str, Field(max_length=128)]
    description: str | None = None
    tools: Annotated[
        list[Annotated[_Callable, by_type(_tag, "a function or a custom tool")]],
        Field(max_length=MAX_TOOLS),
    ]


Tool = Annotated[
    _Callable
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[Search, Tag("search")]
    | Annotated[Hosted, Tag("hosted")],
    by_type(_tag, "a tool of type function, custom or namespace"),
]
Tools = Annotated[list[Tool], Field(max_length=MAX_TOOLS)]


def full_name(namespace: str | None, name: str) -> str:
    """With underscores, since some models' syntaxes give a dot a meaning."""
    return f"{namespace}__{name}" if namespace else name


@dataclass(frozen=True)
class Offer:
    """A tool as the client knows it, and as the model sees it."""

    kind: Literal["function", "custom", "tool_search"]
    namespace: str | None
    name: str
    shown: chat.Tool
    lark: str | None  # the grammar of a custom tool's input


def offers(tools: Iterable[Tool]) -> dict[str, Offer]:
    """By the name that the model calls. A tool that is defined again replaces itself."""
    found: dict[str, Offer] = {}

    def add(tool: Function | Custom | Search, namespace: str | None, preface: str | None) -> None:
        plain = tool.translated()
        description = "\n\n".join(filter(None, [preface, plain.description])) or plain.description
        shown = replace(plain, name=full_name(namespace, plain.name), description=description)
        if shown.name in found and found[shown.name].namespace != namespace:
            raise RequestError(f"Two tools have the name {excerpt(shown.name)}.", "tools")
        lark = tool.lark if isinstance(tool, Custom) else None
        found[shown.name] = Offer(tool.type, namespace, plain.name, shown, lark)
        if len(found) > MAX_TOOLS:
            raise RequestError(f"A request may have {MAX_TOOLS} tools.", "tools")

    for tool in tools:
        if isinstance(tool, Namespace):
            for at, member in enumerate(tool.tools):
                add(member, tool.name, None if at else tool.description)
        elif not isinstance(tool, Hosted):
            add(tool, None, None)
    return found


class ChosenTool(Schema):
    type: str
    name: str | None = None
    namespace: str | None = None

    def names(self, offered: dict[str, Offer]) -> list[str]:
        """Empty for a hosted tool."""
        if self.type == "namespace":
            return [name for name, offer in offered.items() if offer.namespace == self.name]
        if self.type not in ("function", "custom"):
            return [name for name, offer in offered.items() if offer.kind == self.type]
        if not self.name:
            raise RequestError(f"tool_choice needs the name of the {self.type}.", "tool_choice")
        return [full_name(self.namespace, self.name)]


class AllowedTools(Schema):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[ChosenTool], Field(max_length=MAX_TOOLS)]


ToolChoice = Annotated[
    Literal["none", "auto", "required"] | AllowedTools | ChosenTool,
    Field(union_mode="left_to_right"),
]


def translate_choice(
    choice: ToolChoice, offered: dict[str, Offer], parallel: bool
) -> chat.ToolChoice:
    if isinstance(choice, str):
        mode, names, found = choice, None, bool(offered)
    else:
        several = isinstance(choice, AllowedTools)
        mode = choice.mode if isinstance(choice, AllowedTools) else "required"
        chosen = choice.tools if isinstance(choice, AllowedTools) else [choice]
        names = list(dict.fromkeys(name for tool in chosen for name in tool.names(offered)))
        found, parallel = bool(names), parallel and several
    if mode == "required" and not found:
        raise RequestError(
            "tool_choice forces a call, but of no function or custom tool; "
            "this server does not run hosted tools such as web_search.",
            "tool_choice",
        )
    return chat.ToolChoice(mode, names, parallel)
