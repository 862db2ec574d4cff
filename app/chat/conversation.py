"""What a chat request says, whichever API it came by."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ..text.constraints import Constraint
from .content import Image, Part, join_parts

MAX_MESSAGES = 16384
MAX_TOOLS = 512
TOOL_NAME = r"[\w.:/ -]{1,128}"

Role = Literal["system", "developer", "user", "assistant", "tool"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


@dataclass(frozen=True, slots=True)
class PastCall:
    id: str
    name: str
    arguments: str | Mapping[str, Any]  # as text, they may be cut short, or no JSON at all


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    content: str = ""
    name: str | None = None
    thought: str | None = None  # an assistant's
    calls: Sequence[PastCall] = ()  # an assistant's
    call_id: str | None = None  # the call that a tool's message answers
    images: Sequence[Image] = ()  # `content` has their marks

    @classmethod
    def of(cls, role: Role, parts: Iterable[Part], call_id: str | None = None) -> "Message":
        content, images = join_parts(parts)
        return cls(role, content, call_id=call_id, images=images)


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None  # a JSON schema
    strict: bool = False  # every call must fit the schema, even one that was not forced

    @property
    def schema(self) -> dict[str, Any]:
        """What a call's arguments should fit."""
        given = self.parameters or {"properties": {}, "additionalProperties": False}
        return given | {"type": "object"}


@dataclass(frozen=True, slots=True)
class ToolChoice:
    mode: Literal["none", "auto", "required"] = "auto"
    names: Sequence[str] | None = None  # only these may be called, though the model sees all
    parallel: bool = True

    @classmethod
    def named(cls, name: str) -> "ToolChoice":
        """Exactly one call of that tool."""
        return cls("required", [name], parallel=False)


@dataclass(frozen=True, slots=True)
class Thinking:
    """None leaves it to the model. A model that does not think takes any of these."""

    enabled: bool | None = None
    effort: Effort | None = None
    budget: int | None = None  # after this many tokens, the thought is ended for the model

    @property
    def wanted(self) -> bool | None:
        if self.enabled is None and self.effort:
            return self.effort != "none"
        return self.enabled

    @property
    def limit(self) -> int | None:
        return 0 if self.wanted is False else self.budget


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    answer_format: Constraint | None = None
    thinking: Thinking = field(default_factory=Thinking)
    # How the prompt ends: by opening the assistant's turn, inside the last message, or after it.
    ending: Literal["new_turn", "continue", "closed"] = "new_turn"
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    add_special_tokens: bool = False  # a template writes its own

    @property
    def images(self) -> list[Image]:
        return [image for message in self.messages for image in message.images]
