"""OpenAI's embeddings, and reranking and scores as vLLM has them."""

from typing import Any

from fastapi import APIRouter, Request, Response

from ...errors import RequestError
from ...generation.pooled_texts import PooledText
from ..http.body import Json, documented, read_body
from ..http.large_json import large_json_response, listed
from ..http.lifetime import service_of, start_pooling
from ..http.responses import json_response
from ..openai.dialect import OpenAIDialect
from .embeddings import EmbeddingRequest
from .schemas import PoolingRequest
from .scores import RerankRequest, ScoreRequest

MAX_INPUTS = 2048
_MAX_TOKENS = 2**22
_INLINE_RESULTS = 16  # a reply with more is rendered on a thread

router = APIRouter()


class RetrievalDialect(OpenAIDialect):
    def prompt_start(self, body: Json) -> Any:
        return None

    def operation(self, path: str) -> str:
        return path.rpartition("/")[2]


RETRIEVAL = RetrievalDialect()


@router.post("/v1/embeddings", openapi_extra=documented(EmbeddingRequest))
async def create_embeddings(request: Request) -> Response:
    """Give each text a vector."""
    return await _answer(request, await read_body(request, EmbeddingRequest))


@router.post("/rerank", openapi_extra=documented(RerankRequest))
@router.post("/v1/rerank", openapi_extra=documented(RerankRequest))
@router.post("/v2/rerank", openapi_extra=documented(RerankRequest))
async def rerank(request: Request) -> Response:
    """Sort documents by how well they answer a query."""
    return await _answer(request, await read_body(request, RerankRequest))


@router.post("/score", openapi_extra=documented(ScoreRequest))
@router.post("/v1/score", openapi_extra=documented(ScoreRequest))
async def score(request: Request) -> Response:
    """Score pairs of a query and a document."""
    return await _answer(request, await read_body(request, ScoreRequest))


async def _answer(request: Request, body: PoolingRequest) -> Response:
    service, texts, tokens = service_of(request), list[PooledText](), 0
    if body.count > MAX_INPUTS:
        raise RequestError(f"A request may have {MAX_INPUTS:,} texts or pairs, not {body.count:,}.")
    async for text in body.texts(service):
        texts.append(text)
        if (tokens := tokens + len(text.token_ids)) > _MAX_TOKENS:
            raise RequestError(f"A request's texts may have {_MAX_TOKENS:,} tokens in all.")
    pooling = start_pooling(request, texts, body.count, body.cache_salt)
    reply = body.reply(service, await pooling.vectors(), tokens)
    if body.count > _INLINE_RESULTS:
        return await large_json_response(reply)
    return json_response(listed(reply))
