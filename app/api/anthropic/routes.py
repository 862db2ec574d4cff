"""Anthropic's routes. Its version and beta headers ask for nothing that needs switching on."""

import contextlib
from typing import TypeVar

from fastapi import APIRouter, Request, Response

from ...chat.conversation import Conversation
from ...errors import RequestError
from ..agents import count_tokens, is_overflow, prompt_limit, start_reply
from ..http.body import Json, documented, read_with, validate
from ..http.lifetime import service_of
from ..http.responses import EventStream, json_response
from .reply import Reply
from .request import CountRequest, MessagesRequest

R = TypeVar("R", bound=CountRequest)

router = APIRouter()


@router.post("/v1/messages", openapi_extra=documented(MessagesRequest))
async def create_message(request: Request) -> Response:
    """Write the assistant's next message."""
    body, conversation = await _read(request, MessagesRequest)
    options = body.sampling(body.max_tokens, body.stop_sequences)
    try:
        chat, generation = await start_reply(request, conversation, options)
    except RequestError as error:
        if is_overflow(error):
            raise await _too_long(request, conversation) from None
        raise
    name = service_of(request).name_of(body.model)
    reply = Reply(chat, generation, name, body.thinking.display != "omitted")
    if body.stream:
        return EventStream(generation, reply.stream())
    return json_response(await reply.whole())


@router.post("/v1/messages/count_tokens", openapi_extra=documented(CountRequest))
async def count_message_tokens(request: Request) -> Response:
    """Count the tokens of a conversation's prompt."""
    _, conversation = await _read(request, CountRequest)
    return json_response({"input_tokens": await count_tokens(service_of(request), conversation)})


async def _read(request: Request, schema: type[R]) -> tuple[R, Conversation]:
    def check(data: Json) -> tuple[R, Conversation]:
        body = validate(data, schema)
        service_of(request).check_model(body.model)
        return body, body.conversation()

    return await read_with(request, check)


async def _too_long(request: Request, conversation: Conversation) -> RequestError:
    """Claude Code knows these words, and drops as much history as the numbers differ by."""
    limit = prompt_limit(request)
    tokens = limit + 1
    with contextlib.suppress(RequestError):  # too large even to render
        tokens = await count_tokens(service_of(request), conversation)
    limit = min(limit, tokens - 1)  # a prompt that fills the context leaves no room to answer
    return RequestError(f"prompt is too long: {tokens} tokens > {limit} maximum")
