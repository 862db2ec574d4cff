"""What the two APIs for agents share: OpenAI's Responses and Anthropic's Messages."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import pydantic_core
from fastapi import Request
from msgspec.json import encode
from pydantic import BeforeValidator, Discriminator, Field

from ..chat.conversation import Conversation, Message
from ..chat.request import Chat, prepare_chat, render_chat
from ..errors import RequestError
from ..generation.generation import Generation
from ..generation.options import Options
from ..generation.service import Service
from .http.body import Json
from .http.lifetime import service_of, settings_of, start_generation
from .openai.conversation import ConversationFields
from .openai.schemas import SamplingFields

_SAMPLE_CHARACTERS = 2**17


class AgentFields(SamplingFields):
    chat_template_kwargs: Json = Field(default_factory=dict)

    unsupported: ClassVar[tuple[str, ...]] = (
        *SamplingFields.unsupported,
        *ConversationFields.unsupported,
        # Chat's fields that have another name on both of these APIs, or none.
        *("add_generation_prompt", "add_special_tokens", "best_of", "continue_final_message"),
        *("max_completion_tokens", "n", "prompt_logprobs", "reasoning_effort", "response_format"),
        *("structured_outputs", "truncate_prompt_tokens"),
    )


def by_type(tag_of: Callable[[str, Json], str | None], expected: str) -> Discriminator:
    """Picks a union's member from an object's `type`, which is "" if it has none."""

    def tag(value: object) -> str | None:
        if isinstance(value, dict) and isinstance(kind := value.get("type") or "", str):
            return tag_of(kind, value)
        return None

    return Discriminator(tag, "unknown_type", f"must be {expected}")


def or_text(listed: Any, wrap: Callable[[str], Json]) -> BeforeValidator:
    """A string stands for a list of one entry."""
    return BeforeValidator(
        lambda value: [wrap(value)] if isinstance(value, str) else value,
        json_schema_input_type=str | listed,
    )


def unreadable(kind: str, refuse: bool, param: str) -> str:
    """What the model reads in place of a file, a sound or a video.

    Only the message that a user has just written is refused. An agent sends its history again
    with every turn, so a refusal of anything else would never end.
    """
    if refuse:
        raise RequestError(
            f"Could not process {kind}: this server cannot read it; send the message without it.",
            param,
            "unsupported_parameter",
        )
    return f"[The {kind} is left out: this model cannot read it.]"


def keep_thoughts(messages: Sequence[Message], turns: int) -> list[Message]:
    """Drops those before the user's last `turns` messages."""
    starts = [at for at, message in enumerate(messages) if message.role == "user"]
    first = starts[-turns] if turns <= len(starts) else 0
    return [*(replace(message, thought=None) for message in messages[:first]), *messages[first:]]


def arguments_object(arguments: str) -> Json:
    """For a field that must be an object. A call that was cut short keeps its finished values."""
    try:
        parsed = pydantic_core.from_json(arguments or "{}", allow_partial=True, allow_inf_nan=False)
    except ValueError:
        parsed = None
    return parsed if isinstance(parsed, dict) else {"arguments": arguments}


def named_event(kind: str, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), encode({"type": kind} | fields))


async def start_reply(
    request: Request, conversation: Conversation, options: Options
) -> tuple[Chat, Generation]:
    """`max_tokens` is an upper bound: agents ask for the same number whatever the model."""
    service = service_of(request)
    chat = await prepare_chat(service, conversation, options)
    if options.max_tokens is not None:
        used = len(chat.prompt.token_ids) if service.info.decoder_start is None else 1
        room = max(service.info.max_model_len - used, 1)
        chat.options = replace(chat.options, max_tokens=min(options.max_tokens, room))
    return chat, start_generation(request, [chat.prompt], chat.options)


def is_overflow(error: RequestError) -> bool:
    return error.code == "context_length_exceeded"


def prompt_limit(request: Request) -> int:
    max_len = service_of(request).info.max_model_len
    return min(max_len, settings_of(request).max_input_tokens or max_len)


async def count_tokens(service: Service, conversation: Conversation) -> int:
    """Exact, unless the prompt is too long even to tokenize. Then it is judged by its start."""
    marked = await render_chat(service, conversation)
    try:
        return len(await service.prompts.tokenize(marked, add_special_tokens=False))
    except RequestError:
        sample = await service.prompts.tokenize(marked.cut(0, _SAMPLE_CHARACTERS), False)
        estimate = len(sample) * len(marked.text) // _SAMPLE_CHARACTERS
        return max(estimate, service.info.max_model_len + 1)
