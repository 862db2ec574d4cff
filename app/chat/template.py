"""Renders a conversation with the checkpoint's Jinja template, as transformers does."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..errors import RequestError, StartupError, excerpt
from ..text.tokenizer import Tokenizer
from .probes import Json, Traits, needs_parts, probe

MAX_PROMPT_CHARACTERS = 2**25
_CUT = "TAILRACE0CONTINUES0HERE"


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        """`sources` has a `default`, and may have `tool_use` and `images` for such requests."""
        constants = {**special_tokens, "documents": None}
        self.plain = self.with_tools = Compiled(sources["default"], constants)
        if "tool_use" in sources:
            self.with_tools = Compiled(sources["tool_use"], constants)
        self.with_images = Compiled(sources["images"], constants) if "images" in sources else None

    @classmethod
    def of(cls, tokenizer: Tokenizer, given: str | None) -> "ChatTemplate | None":
        sources = {"default": _read_given(given)} if given else tokenizer.chat_templates
        if not given and (own := tokenizer.processor_template) and own != sources.get("default"):
            sources = sources | {"images": own}
        return cls(sources, tokenizer.special_tokens) if "default" in sources else None


class Compiled:
    def __init__(self, source: str, constants: Json) -> None:
        self.source, self._constants = source, constants
        try:
            self._template = _SANDBOX.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"The chat template has a mistake on line {error.lineno} ({error.message}); "
                "give a correct one with --chat-template."
            ) from None
        self._needs_parts = False
        self._needs_parts = needs_parts(self._trial)

    @cached_property
    def traits(self) -> Traits:
        return probe(self.source, self._trial)

    def render(self, messages: list[Json], variables: Json) -> str:
        """`variables` may have `tools` and `add_generation_prompt`."""
        if not self.source.strip():
            raise RequestError(
                "The chat template (chat_template.jinja) is empty; restore it, "
                "or start the server with --chat-template.",
                "messages",
            )
        if self._needs_parts:
            messages = list(map(_in_parts, messages))
        context = self._constants | {"tools": None, "add_generation_prompt": False} | variables
        try:
            return _join(self._template.generate(context | {"messages": messages}))
        except Exception as error:  # a template is a program, and can fail in any way
            cause = excerpt(str(error), 240)
            raise RequestError(
                f"The chat template refused these messages: {cause}.", "messages"
            ) from None

    def render_unfinished(self, messages: list[Json], variables: Json) -> str:
        """Up to the end of the last message's content, for the model to continue."""
        *earlier, last = messages
        # The space after the mark shows whether the template trims a message.
        content, mark = last["content"] or "", f"{_CUT} "
        content = (
            [*content, {"type": "text", "text": mark}]
            if isinstance(content, list)
            else content + mark
        )
        text = self.render([*earlier, last | {"content": content}], variables)
        kept, found, rest = text.rpartition(_CUT)
        if not found:
            raise RequestError(
                "The chat template leaves out the final message, so it cannot be continued.",
                "continue_final_message",
            )
        return kept if rest.startswith(" ") else kept.rstrip()

    def _trial(self, messages: list[Json], variables: Json) -> str:
        try:
            return self.render(messages, {"add_generation_prompt": True} | variables)
        except RequestError:
            return ""


def _in_parts(message: Json) -> Json:
    text = message.get("content")
    return (
        message | {"content": [{"type": "text", "text": text}]}
        if isinstance(text, str)
        else message
    )


def _join(pieces: Iterable[str]) -> str:
    """Loops and indents can make a prompt far larger than its request."""
    kept, length = [], 0
    for piece in pieces:
        kept.append(piece)
        if (length := length + len(piece)) > MAX_PROMPT_CHARACTERS:
            raise ValueError(f"the prompt is over {MAX_PROMPT_CHARACTERS:,} characters")
    return "".join(kept)


def _read_given(given: str) -> str:
    path = os.path.expanduser(given)
    if os.path.exists(path):  # unlike Path.exists, this takes a name of any length
        return _read(Path(path))
    if "{{" not in given and "{%" not in given:
        raise StartupError(f"--chat-template {given} is neither a file nor a Jinja template.")
    return given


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
    if isinstance(value, Iterator):  # as `map` gives
        value = list(value)
    if layout.get("indent"):
        return _join(json.JSONEncoder(ensure_ascii=ensure_ascii, **layout).iterencode(value))
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_SANDBOX = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.globals["raise_exception"] = _refuse
_SANDBOX.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
