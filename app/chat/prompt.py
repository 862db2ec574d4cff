"""Makes a conversation into a prompt's text."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from ..errors import RequestError, excerpt
from ..generation.prompts import too_long
from ..text.plain import MarkedText, Shield, Spellings
from .content import Image
from .conversation import MAX_MESSAGES, MAX_TOOLS, TOOL_NAME, Conversation
from .formats.known import HERMES
from .history import messages_for
from .model import ChatModel
from .placeholders import render_with_images
from .variables import variables_for

_MAX_VALUES = 2**18  # in tools and past calls, unless the context has room for more


@dataclass(frozen=True)
class Rendered(MarkedText):
    images: Sequence[Image] = ()  # in the order of their placeholders


def render_prompt(
    model: ChatModel,
    conversation: Conversation,
    spellings: Spellings,
    max_len: int,
    image_marker: str = "",
) -> Rendered:
    """Slow for a long conversation, so call it off the event loop."""
    _check_size(conversation, max_len)
    template = model.template.with_tools if conversation.tools else model.template.plain
    if images := conversation.images:
        template = model.template.with_images or template
        if any(message.images for message in conversation.messages if message.role == "assistant"):
            raise RequestError("An assistant's message cannot hold an image.", "messages")
    render = template.render_unfinished if conversation.ending == "continue" else template.render
    syntax, traits = model.format.calls or HERMES, template.traits

    def attempt(fill: bool, alternate: bool) -> Rendered:
        shield = Shield(spellings)
        messages = messages_for(conversation, traits, syntax, shield, alternate)
        variables = variables_for(conversation, traits, fill)
        variables["tools"] = shield.hide_in(variables["tools"])  # often a third party's text
        if images:
            text, shown = render_with_images(
                lambda given: render(given, variables), messages, images, image_marker
            )
        else:
            text, shown = render(messages, variables), []
        marked = shield.reveal(text)
        return Rendered(marked.text, marked.plain, shown)

    # As it was sent, if the template takes that, and else with as few changes as it needs.
    try:
        return attempt(fill=False, alternate=False)
    except RequestError:
        for fill, alternate in (False, True), (True, False), (True, True):
            if conversation.tools or not fill:
                with suppress(RequestError):
                    return attempt(fill, alternate)
        raise


def _check_size(conversation: Conversation, max_len: int) -> None:
    if not 0 < len(conversation.messages) <= MAX_MESSAGES:
        raise RequestError(f"A conversation has from 1 to {MAX_MESSAGES:,} messages.", "messages")
    if len(conversation.tools) > MAX_TOOLS:
        raise RequestError(f"A request may have {MAX_TOOLS} tools.", "tools")
    for tool in conversation.tools:
        if not re.fullmatch(TOOL_NAME, tool.name) or tool.name != tool.name.strip():
            raise RequestError(
                f"A tool's name has up to 128 letters, digits and _ . : / -, "
                f"unlike {excerpt(tool.name)}.",
                "tools",
            )
    # Parsing and printing JSON hold the GIL, and arguments in a string escape the body's limits.
    values = sum(text.count(mark) for text in _json_texts(conversation) for mark in b",[{")
    if values > max(_MAX_VALUES, max_len):
        raise too_long(f"the tools and calls hold {values:,} values", max_len, "messages")


def _json_texts(conversation: Conversation) -> Iterator[bytes]:
    for tool in conversation.tools:
        yield msgspec.json.encode(tool.parameters)
    for message in conversation.messages:
        for call in message.calls:
            yield msgspec.json.encode(call.arguments)
