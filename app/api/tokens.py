"""The token routes, in vLLM's shapes."""

import asyncio

from fastapi import APIRouter, Request, Response

from ..generation.prompts import check_ids
from .body import Schema, documented, read_body
from .lifetime import service_of
from .responses import json_response
from .schemas import TokenIds

router = APIRouter()


class TokenizeRequest(Schema):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeRequest(Schema):
    model: str | None = None
    tokens: TokenIds


@router.post("/tokenize", openapi_extra=documented(TokenizeRequest))
async def tokenize(request: Request) -> Response:
    """Turn text into token ids."""
    service, body = service_of(request), await read_body(request, TokenizeRequest)
    service.check_model(body.model)
    ids = await service.prompts.tokenize(body.prompt, body.add_special_tokens)
    spell = service.tokenizer.backend.id_to_token
    return json_response(
        {
            "count": len(ids),
            "max_model_len": service.info.max_model_len,
            "tokens": ids,
            "token_strs": list(map(spell, ids)) if body.return_token_strs else None,
        }
    )


@router.post("/detokenize", openapi_extra=documented(DetokenizeRequest))
async def detokenize(request: Request) -> Response:
    """Turn token ids into text."""
    service, body = service_of(request), await read_body(request, DetokenizeRequest)
    service.check_model(body.model)
    check_ids(body.tokens, service.tokenizer.size, "tokens")
    return json_response({"prompt": await asyncio.to_thread(service.tokenizer.decode, body.tokens)})


@router.get("/tokenizer_info")
async def tokenizer_info(request: Request) -> Response:
    """The tokenizer's configuration and special tokens."""
    tokenizer = service_of(request).tokenizer
    config = {key: value for key, value in tokenizer.config.items() if not key.endswith("_file")}
    default = {"tokenizer_class": "PreTrainedTokenizerFast"}
    return json_response(default | config | tokenizer.special_tokens)
