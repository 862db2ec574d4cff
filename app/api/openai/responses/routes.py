"""The routes of OpenAI's Responses API."""

import asyncio

from fastapi import APIRouter, Request, Response

from ....chat.conversation import Conversation
from ....errors import RequestError, drop_frames
from ...agents import count_tokens, is_overflow, prompt_limit, start_reply
from ...http.body import documented, read_with
from ...http.dialect import ROUTING_KEY
from ...http.lifetime import service_of
from ...http.request_log import record_of
from ...http.responses import EventStream, json_response
from .history import NotStoredError, truncated, whole_input
from .reply import Keeping, Reply
from .request import ResponseRequest
from .store import Owner, Store, new_response_id
from .tools import Offer

router = APIRouter()


@router.post("/v1/responses", openapi_extra=documented(ResponseRequest))
async def create_response(request: Request) -> Response:
    """Write the assistant's next items: its reasoning, a message, and calls of tools."""
    service, body = service_of(request), await read_with(request, ResponseRequest.read)
    response_id = new_response_id(request.scope.get(ROUTING_KEY, ""))
    options = body.sampling(body.max_output_tokens, body.stop, body.logprobs)
    try:
        conversation, offered, written = await _translate(request, body)
        chat, generation = await start_reply(request, conversation, options)
    except RequestError as error:
        if error.param in ("messages", "max_tokens"):
            error.param = "input"
        if not (body.stream and is_overflow(error)):
            raise
        # Codex compacts its history when a stream fails with this code, but not after a 400.
        drop_frames(error)
        events = Reply(service, body, response_id, {}).refusal(error)
        return Response(events, media_type=EventStream.media_type)
    keeping = Keeping(*_store_of(request), written) if body.store else None
    reply = Reply(service, body, response_id, offered)
    if body.stream:
        return EventStream(generation, reply.stream(chat, generation, keeping))
    return json_response(await reply.whole(chat, generation, keeping))


@router.post("/v1/responses/input_tokens", openapi_extra=documented(ResponseRequest))
async def count_input_tokens(request: Request) -> Response:
    """Count the tokens of the prompt that this request would have."""
    conversation, _, _ = await _translate(request, await read_with(request, ResponseRequest.read))
    count = await count_tokens(service_of(request), conversation)
    return json_response({"object": "response.input_tokens", "input_tokens": count})


@router.get("/v1/responses/{response_id}")
async def get_response(request: Request, response_id: str) -> Response:
    """Give a stored response again."""
    store, owner = _store_of(request)
    if not (stored := await store.get(owner, response_id)):
        raise NotStoredError(response_id)
    return Response(stored.response, media_type="application/json")


@router.delete("/v1/responses/{response_id}")
async def delete_response(request: Request, response_id: str) -> Response:
    """Forget a stored response."""
    store, owner = _store_of(request)
    if not await store.delete(owner, response_id):
        raise NotStoredError(response_id)
    return json_response({"id": response_id, "object": "response", "deleted": True})


def _store_of(request: Request) -> tuple[Store, Owner]:
    return request.app.state.responses, record_of(request.scope).key_index


async def _translate(
    request: Request, body: ResponseRequest
) -> tuple[Conversation, dict[str, Offer], list[bytes]]:
    service = service_of(request)
    service.check_model(body.model)
    items, written = await whole_input(body, *_store_of(request))
    conversation, offered = await asyncio.to_thread(body.conversation, items)
    if body.truncation == "auto":
        max_len = service.info.max_model_len
        answer = min(body.max_output_tokens or max_len, max_len // 4)
        limit = min(prompt_limit(request), max_len - answer)
        if await count_tokens(service, conversation) > limit:
            conversation = await truncated(service, conversation, limit)
    return conversation, offered, written
