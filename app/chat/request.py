"""A conversation in, typed reply events out. Every chat API translates to and from this."""

import asyncio
import importlib
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from ..errors import RequestError, excerpt
from ..generation.choice import Choice, Delta
from ..generation.options import Options
from ..generation.prompts import Prompt, Truncation
from ..generation.service import Service
from ..generation.thoughts import Thoughts
from ..text.plain import MarkedText
from ..text.validation import violation
from .conversation import Conversation, Tool
from .events import Call, Event
from .formats.format import Demands, ReplyFormat
from .formats.known import COMMON, THINK
from .formats.parser import Expected, ReplyParser
from .image_queue import turn_for_images
from .model import ChatModel, chat_model
from .prompt import render_prompt

if TYPE_CHECKING:
    from ..vision.processor import PreparedImage

_INLINE_TOKENS = 2**13


@dataclass(slots=True)
class ReplyDelta:
    """What a choice has produced since it was last read."""

    events: list[Event]
    finish_reason: Literal["stop", "length", "tool_calls"] | None
    tokens: Delta  # the ids and logprobs behind the events, and whether they are the first
    choice: Choice


class Chat:
    """A checked request. Start a generation of `[prompt]` with `options`, and read it here."""

    def __init__(
        self, prompt: Prompt, options: Options, format: ReplyFormat, expected: Expected
    ) -> None:
        self.prompt, self.options = prompt, options
        self._format, self._expected = format, expected
        self._parsers: dict[Choice, ReplyParser] = {}
        # The tools whose calls claim to fit their schema.
        self.checked = {
            name: tool for name, tool in expected.tools.items() if expected.forced or tool.strict
        }
        self._unchecked: list[Call] = []

    def read(self, choice: Choice) -> ReplyDelta:
        """Parse the choice's new output. Await `check_calls` before passing it on."""
        if not (parser := self._parsers.get(choice)):
            parser = self._parsers[choice] = self._format.parser(self._expected)
        delta = choice.take()
        finish = delta.finish_reason
        cut = finish == "length" or isinstance(choice.stop_reason, str)
        events = parser.feed(delta.text, finish is not None, cut)
        if self.checked:
            self._unchecked += (e for e in events if isinstance(e, Call) and e.complete)
        called = finish == "stop" and parser.calls and parser.calls[-1].complete
        return ReplyDelta(events, "tool_calls" if called else finish, delta, choice)

    async def read_whole(self, choices: list[Choice]) -> list[ReplyDelta]:
        """For choices that have finished. Their calls are checked."""
        replies = map(self.read, choices)
        large = sum(choice.produced for choice in choices) > _INLINE_TOKENS
        read = await asyncio.to_thread(lambda: list(replies)) if large else list(replies)
        await self.check_calls()
        return read

    async def check_calls(self) -> None:
        """Raise if a forced or strict call that has been read breaks its schema.

        A grammar cannot enforce every keyword. Without such a call, this returns at once.
        """
        calls, self._unchecked = self._unchecked, []
        for name, arguments in dict.fromkeys((call.name, call.arguments) for call in calls):
            tool = self.checked.get(name)
            if tool and (cause := await asyncio.to_thread(violation, arguments, tool.schema)):
                raise RequestError(
                    f"The model's call of {excerpt(name)} does not fit its schema: {cause}.",
                    "tools",
                )


async def prepare_chat(
    service: Service,
    conversation: Conversation,
    options: Options,
    truncate: Truncation | None = None,
) -> Chat:
    service.check_options(options, 1)
    has_images = service.image_processor and conversation.images
    async with turn_for_images(service) if has_images else nullcontext():
        return await _prepare(service, conversation, options, truncate)


async def _prepare(
    service: Service, conversation: Conversation, options: Options, truncate: Truncation | None
) -> Chat:
    format = _model_of(service).format
    tools = _callable_tools(conversation, format)
    text, images = await _render(service, conversation, only_count=False)
    prompt = await service.prompts.encode(
        text,
        add_special_tokens=conversation.add_special_tokens,
        truncate=truncate,
        param="messages",
    )
    if images and (processor := service.image_processor):
        placed = await asyncio.to_thread(processor.place, prompt.token_ids, images)
        prompt = replace(prompt, images=placed)

    choice, thought = conversation.tool_choice, format.thought
    ending = text.text[-256:].rstrip()
    in_thought = ending.endswith(thought.start)
    if conversation.ending == "continue":
        begun = conversation.messages[-1].content
        in_thought |= begun.rfind(thought.start) > begun.rfind(thought.end)
    may_think = (
        format.thinks and conversation.ending != "continue" and not ending.endswith(thought.end)
    )
    forced = choice.mode == "required"
    constraint = format.constraint(
        Demands(
            answer=conversation.answer_format,
            tools=tools,
            forced=forced,
            parallel=choice.parallel,
            in_thought=in_thought,
            may_think=may_think,
        )
    )

    syntaxes = [format.calls, *(() if forced else COMMON)] if tools else []
    expected = Expected(
        thoughts=[thought, THINK],
        syntaxes=[syntax for syntax in dict.fromkeys(syntaxes) if syntax],
        tools=tools,
        forced=forced,
        in_thought=in_thought,
        continues=conversation.ending == "continue",
        parallel=choice.parallel,
        used_ids={call.id for message in conversation.messages for call in message.calls},
    )
    # A budget needs a mask for each token, so it is left out where it cannot bind.
    budget = conversation.thinking.limit
    room = options.max_tokens or service.info.max_model_len
    if budget is not None and (budget >= room or not (in_thought or may_think)):
        budget = None
    thoughts = Thoughts(lambda: format.parser(replace(expected, tools={})), thought.end, budget)
    options = replace(options, markers=format.markers(expected), thoughts=thoughts)
    return Chat(prompt, await service.constrain(options, constraint), format, expected)


async def render_chat(service: Service, conversation: Conversation) -> MarkedText:
    """The prompt's text, for `service.prompts`."""
    return (await _render(service, conversation, only_count=True))[0]


async def _render(
    service: Service, conversation: Conversation, only_count: bool
) -> tuple[MarkedText, list["PreparedImage"]]:
    model, max_len = _model_of(service), service.info.max_model_len
    prepared, marker = {}, ""
    if images := conversation.images:
        # Importing Pillow and aiohttp would slow every start, and here it would stall the loop.
        await asyncio.to_thread(importlib.import_module, ".images", __package__)
        from .images import prepare_images, without_images

        if processor := service.image_processor:
            prepared = await prepare_images(service, processor, images, only_count)
            marker = processor.marker
        else:
            conversation = without_images(service, conversation)
    text = await asyncio.to_thread(
        lambda: render_prompt(model, conversation, service.prompts.spellings, max_len, marker)
    )
    return text, [prepared[image] for image in text.images if not only_count]


def _model_of(service: Service) -> ChatModel:
    if model := chat_model(service.tokenizer, service.settings):
        return model
    raise RequestError(
        "This model has no chat template: start the server with --chat-template, "
        "or use /v1/completions.",
        "messages",
    )


def _callable_tools(conversation: Conversation, format: ReplyFormat) -> dict[str, Tool]:
    choice = conversation.tool_choice
    tools = {} if choice.mode == "none" else {tool.name: tool for tool in conversation.tools}
    if choice.names is not None and choice.mode != "none":
        if unknown := [name for name in choice.names if name not in tools]:
            raise RequestError(f"tools has no function {excerpt(unknown[0])}.", "tool_choice")
        tools = {name: tools[name] for name in choice.names}
    if choice.mode == "required" and not tools:
        raise RequestError("tool_choice is required, but there are no tools.", "tools")
    if tools and not format.calls:
        raise RequestError(
            "This model's chat template writes tool calls in a syntax that Tailrace cannot read; "
            "leave out tools, or start the server with another --chat-template.",
            "tools",
        )
    return tools
