"""The request of /v1/responses, and its translation into a conversation."""

from collections.abc import Sequence
from itertools import chain
from typing import Annotated, Literal, Self

from msgspec import Raw
from msgspec.json import encode
from pydantic import Field

from ....chat import conversation as chat
from ....chat.conversation import Effort
from ....errors import RequestError
from ....protocol import MAX_TOP_LOGPROBS
from ....text.constraints import Constraint
from ...agents import AgentFields, keep_thoughts, or_text
from ...http.body import Json, Schema, expecting, validate
from ..formats import json_constraint
from ..schemas import Count, StopStrings
from .items import Item, Items, MoreTools, messages_of
from .tools import Offer, ToolChoice, Tools, offers, translate_choice

# The fields that a response repeats, and what it says if the request has left them out.
_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "max_tool_calls": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "prompt_cache_key": None,
    "reasoning": {"effort": None, "summary": None},
    "safety_identifier": None,
    "store": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 0,
    "truncation": "disabled",
    "user": None,
}


class ReasoningConfig(Schema):
    effort: Effort | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    mode: Literal["standard"] = "standard"


class TextFormat(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json | None = Field(default=None, alias="schema")

    unsupported = ("json_schema",)  # chat's wrapper

    def constraint(self) -> Constraint | None:
        schema = self.json_schema
        if self.type == "json_object":
            return json_constraint({"type": "object"} | (schema or {}), "text")
        if (schema is None) != (self.type == "text"):
            raise RequestError("text.format needs both type json_schema and a schema.", "text")
        return None if schema is None else json_constraint(schema, "text")


class TextConfig(Schema):
    format: TextFormat = Field(default_factory=TextFormat)


def _from_user(text: str) -> Json:
    return {"role": "user", "content": text}


class ResponseRequest(AgentFields):
    input: Annotated[Items, or_text(Items, _from_user)] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    tools: Tools = Field(default_factory=list)
    tool_choice: Annotated[
        ToolChoice, expecting('"none", "auto", "required", or an object with a type')
    ] = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningConfig = Field(default_factory=ReasoningConfig)
    thinking_token_budget: Count | None = None
    text: TextConfig = Field(default_factory=TextConfig)
    max_output_tokens: Annotated[int, Field(ge=0)] | None = None
    stop: StopStrings = Field(default_factory=list)
    include: list[str] = Field(default_factory=list)
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0

    unsupported = (
        *AgentFields.unsupported,
        *("background", "context_management", "conversation", "max_tokens", "messages"),
        *("moderation", "prompt", "stop_sequences", "system"),
    )

    # As the client wrote them, and encoded while the body is off the event loop.
    _written_input: list[bytes]
    _echo: dict[str, Raw]

    @classmethod
    def read(cls, data: Json) -> Self:
        body, given = validate(data, cls), data.get("input")
        items = [_from_user(given)] if isinstance(given, str) else given or []
        body._written_input = list(map(encode, items))
        body._echo = {
            name: Raw(encode(usual if data.get(name) is None else data[name]))
            for name, usual in _ECHOED.items()
        }
        return body

    @property
    def written_input(self) -> list[bytes]:
        return self._written_input

    @property
    def echo(self) -> dict[str, Raw]:
        return self._echo

    @property
    def logprobs(self) -> int | None:
        wanted = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.top_logprobs if wanted else None

    def conversation(self, items: Sequence[Item]) -> tuple[chat.Conversation, dict[str, Offer]]:
        """`items` is the input, with what it takes from stored responses."""
        messages = [chat.Message("system", self.instructions)] if self.instructions else []
        messages += messages_of(items)
        if not messages:
            raise RequestError("input is missing or empty.", "input")
        if self.reasoning.context == "current_turn":
            messages = keep_thoughts(messages, 1)
        added = (item.tools for item in items if isinstance(item, MoreTools))
        offered = offers(chain(self.tools, *added))
        conversation = chat.Conversation(
            messages=messages,
            tools=[offer.shown for offer in offered.values()],
            tool_choice=translate_choice(self.tool_choice, offered, self.parallel_tool_calls),
            answer_format=self.text.format.constraint(),
            thinking=chat.Thinking(effort=self.reasoning.effort, budget=self.thinking_token_budget),
            template_variables=self.chat_template_kwargs,
        )
        return conversation, offered
