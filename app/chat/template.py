"""Renders a conversation with the checkpoint's Jinja template, as transformers does."""

import json
import os
import re
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..errors import RequestError, StartupError, excerpt
from ..loading.files import read_json
from ..text.markers import THINK_END
from ..text.tokenizer import Tokenizer
from .tool_prompt import Message, calls_as_text, describe_tools

_CUT = "TAILRACE0CONTINUES0HERE"

# A round trip with a tool, to see which parts of one a template writes.
_TOOL_MARK, _CALL_MARK, _CALL_ID = "tailrace0tool", "tailrace0call", "tailrace0"
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}}
_TOOL = {"name": _TOOL_MARK, "description": "a", "parameters": _PARAMETERS | {"required": ["a"]}}
_CALL = {"name": _TOOL_MARK, "arguments": {"a": _CALL_MARK}}
_ROUND_TRIP: list[Message] = [
    {"role": "user", "content": "a"},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": _CALL_ID, "type": "function", "function": _CALL}],
    },
    {"role": "tool", "content": "a", "name": _TOOL_MARK, "tool_call_id": _CALL_ID},
]


class ChatTemplate:
    def __init__(self, sources: dict[str, str], special_tokens: dict[str, str]) -> None:
        """`sources` has a `default`, and may have a `tool_use` for requests with tools."""
        self.source = sources["default"]
        self.thinks = THINK_END in self.source
        self._constants = special_tokens | {"documents": None}
        self._plain = self._with_tools = _Compiled(self.source, self._constants)
        if "tool_use" in sources:
            self._with_tools = _Compiled(sources["tool_use"], self._constants)

    @classmethod
    def load(cls, folder: Path, tokenizer: Tokenizer, given: str | None) -> "ChatTemplate | None":
        sources = {"default": _read_given(given)} if given else _read_sources(folder, tokenizer)
        return cls(sources, tokenizer.special_tokens) if "default" in sources else None

    def render(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None,
        variables: dict[str, Any],
        *,
        add_generation_prompt: bool,
        continue_final_message: bool,
    ) -> str:
        compiled = self._with_tools if tools else self._plain
        if tools and not compiled.shows_tools:
            messages = describe_tools(messages, tools)
        if not compiled.shows_calls:
            messages = calls_as_text(messages, keep_role=compiled.has_tool_role)
        if continue_final_message:
            # The space after the mark shows whether the template trims a message.
            *earlier, last = messages
            messages = [*earlier, last | {"content": f"{last['content']}{_CUT} "}]
        context = self._constants | variables
        text = compiled.render(
            context
            | {"messages": messages, "tools": tools, "add_generation_prompt": add_generation_prompt}
        )
        if not continue_final_message:
            return text
        kept, found, rest = text.rpartition(_CUT)
        if not found:
            raise RequestError(
                "The chat template leaves out the final message, so it cannot be continued.",
                "continue_final_message",
            )
        return kept if rest.startswith(" ") else kept.rstrip()


class _Compiled:
    def __init__(self, source: str, constants: Mapping[str, Any]) -> None:
        self.has_tool_role = bool(re.search(r"""['"]tool['"]""", source))
        try:
            self._template = _SANDBOX.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"The chat template has a mistake on line {error.lineno} ({error.message}); "
                "give a correct one with --chat-template."
            ) from None
        # A mention is not enough: Phi-4-mini's drops the tools, and DeepSeek R1's the calls.
        offer = self._trial(_ROUND_TRIP[:1], constants)
        self.shows_tools = _TOOL_MARK in offer if offer else bool(re.search(r"\btools\b", source))
        self.shows_calls = _CALL_MARK in self._trial(_ROUND_TRIP, constants)

    def _trial(self, messages: list[Message], constants: Mapping[str, Any]) -> str:
        """Empty if the template fails."""
        tools = [{"type": "function", "function": _TOOL}]
        given = {"messages": messages, "tools": tools, "add_generation_prompt": True}
        try:
            return self.render({**constants, **given})
        except RequestError:
            return ""

    def render(self, context: dict[str, Any]) -> str:
        try:
            return self._template.render(context)
        except Exception as error:  # a template is a program, and can fail in any way
            cause = excerpt(str(error), 240)
            raise RequestError(
                f"The chat template refused these messages: {cause}.", "messages"
            ) from None


def _read_given(given: str) -> str:
    path = os.path.expanduser(given)
    if os.path.exists(path):  # unlike Path.exists, this takes a name of any length
        return _read(Path(path))
    if "{{" not in given and "{%" not in given:
        raise StartupError(f"--chat-template {given} is neither a file nor a Jinja template.")
    return given


def _read_sources(folder: Path, tokenizer: Tokenizer) -> dict[str, str]:
    if (default := folder / "chat_template.jinja").exists():
        others = (folder / "additional_chat_templates").glob("*.jinja")
        return {path.stem: _read(path) for path in others} | {"default": _read(default)}
    config = read_json(folder / "chat_template.json", optional=True) | tokenizer.config
    found = config.get("chat_template") or []
    if isinstance(found, str):
        return {"default": found}
    return {entry["name"]: entry["template"] for entry in found}


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"Cannot read the chat template {path}: {error}.") from None


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_SANDBOX = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.globals["raise_exception"] = _refuse
_SANDBOX.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
