"""OpenAI's generation routes."""

from fastapi import APIRouter, Request, Response

from ..http.body import documented, read_body
from ..http.lifetime import service_of, start_generation
from .chat import ChatRequest
from .completions import CompletionRequest
from .schemas import GenerationRequest

router = APIRouter()


@router.post("/v1/completions", openapi_extra=documented(CompletionRequest))
async def create_completion(request: Request) -> Response:
    """Continue one prompt or several."""
    return await _answer(request, await read_body(request, CompletionRequest))


@router.post("/v1/chat/completions", openapi_extra=documented(ChatRequest))
async def create_chat_completion(request: Request) -> Response:
    """Write the assistant's next message."""
    return await _answer(request, await read_body(request, ChatRequest))


async def _answer(request: Request, body: GenerationRequest) -> Response:
    service = service_of(request)
    generation = start_generation(request, *await body.prepare(service))
    envelope = body.envelope(service, generation)
    return await envelope.respond(body.stream_options if body.stream else None)
