"""The token routes, in vLLM's shapes."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import Field

from ..generation.prompts import check_ids
from ..text.tokenizer import Tokenizer
from .http.body import Json, Schema, documented, read_body, read_with, validate
from .http.errors import use_tgi_errors
from .http.lifetime import service_of
from .http.responses import json_response
from .openai.conversation import Conversation
from .openai.schemas import TokenIds

router = APIRouter()


class TokenizeRequest(Schema):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatRequest(Conversation):
    model: str | None = None
    return_token_strs: bool = False


class TokenizeInputsRequest(Schema):
    inputs: Annotated[str, Field(max_length=2**20)]  # each token becomes an object
    add_special_tokens: bool = True


class DetokenizeRequest(Schema):
    model: str | None = None
    tokens: TokenIds


@router.post(
    "/tokenize",
    openapi_extra=documented(TokenizeRequest | TokenizeChatRequest | TokenizeInputsRequest),
)
async def tokenize(request: Request) -> Response:
    """Turn text or a conversation into token ids. With `inputs`, the answer has TGI's shape."""

    def check(data: Json) -> TokenizeRequest | TokenizeChatRequest | TokenizeInputsRequest:
        if data.get("inputs") is not None:
            use_tgi_errors(request.scope)
            return validate(data, TokenizeInputsRequest)
        if data.get("messages") is not None:
            return validate(data, TokenizeChatRequest)
        return validate(data, TokenizeRequest)

    service, body = service_of(request), await read_with(request, check)
    if isinstance(body, TokenizeInputsRequest):
        return json_response(await asyncio.to_thread(_spans, service.tokenizer, body))
    service.check_model(body.model)
    text = body.prompt if isinstance(body, TokenizeRequest) else await body.render(service)
    ids = await service.prompts.tokenize(text, body.add_special_tokens)
    spell = service.tokenizer.backend.id_to_token
    return json_response(
        {
            "count": len(ids),
            "max_model_len": service.info.max_model_len,
            "tokens": ids,
            "token_strs": list(map(spell, ids)) if body.return_token_strs else None,
        }
    )


def _spans(tokenizer: Tokenizer, body: TokenizeInputsRequest) -> list[Json]:
    text = body.inputs
    (encoding,) = tokenizer.backend.encode_batch([text], False, body.add_special_tokens)
    return [
        {"id": token, "text": text[start:stop], "start": start, "stop": stop}
        for token, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True)
    ]


@router.post("/detokenize", openapi_extra=documented(DetokenizeRequest))
async def detokenize(request: Request) -> Response:
    """Turn token ids into text."""
    service, body = service_of(request), await read_body(request, DetokenizeRequest)
    service.check_model(body.model)
    check_ids(body.tokens, service.tokenizer.size, "tokens")
    return json_response({"prompt": await asyncio.to_thread(service.tokenizer.decode, body.tokens)})


@router.get("/tokenizer_info")
async def tokenizer_info(request: Request) -> Response:
    """The tokenizer's configuration, special tokens and chat template."""
    service = service_of(request)
    tokenizer, template = service.tokenizer, service.template
    config = {key: value for key, value in tokenizer.config.items() if not key.endswith("_file")}
    default = {"tokenizer_class": "PreTrainedTokenizerFast"}
    config["chat_template"] = template.source if template else None
    return json_response(default | config | tokenizer.special_tokens)
