"""Renders a conversation with the checkpoint's Jinja template, as transformers does."""

import json
import os
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..errors import RequestError, StartupError, excerpt
from ..model_files import read_json
from .markers import THINK_END
from .tokenizer import Tokenizer
from .tool_prompt import Message, calls_as_text, describe_tools

_CUT = "TAILRACE0CONTINUES0HERE"


class ChatTemplate:
    def __init__(self, sources: dict[str, str], special_tokens: dict[str, str]) -> None:
        """`sources` has a `default`, and may have a `tool_use` for requests with tools."""
        self.source = sources["default"]
        self.thinks = THINK_END in self.source
        self._special_tokens = special_tokens
        self._plain = _Compiled(self.source)
        self._with_tools = _Compiled(sources["tool_use"]) if "tool_use" in sources else self._plain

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
        context = self._special_tokens | {"documents": None} | variables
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
    def __init__(self, source: str) -> None:
        self.shows_tools = bool(re.search(r"\btools\b", source))
        self.shows_calls = "tool_calls" in source
        self.has_tool_role = bool(re.search(r"""['"]tool['"]""", source))
        try:
            self._template = _SANDBOX.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"The chat template has a mistake on line {error.lineno} ({error.message}); "
                "give a correct one with --chat-template."
            ) from None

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
