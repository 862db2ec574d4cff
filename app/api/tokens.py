"""The token routes, in vLLM's shapes."""

import asyncio
from collections.abc import Iterator
from typing import Annotated

from fastapi import APIRouter, Request, Response
from pydantic import Field

from ..chat.model import chat_model
from ..chat.request import render_chat
from ..errors import RequestError
from ..generation.prompts import check_ids
from ..text.plain import MarkedText
from ..text.tokenizer import Tokenizer
from .http.body import Json, Schema, documented, read_body, read_with, validate
from .http.dialect import set_dialect
from .http.large_json import large_json_response
from .http.lifetime import service_of
from .http.responses import json_response
from .openai.conversation import ConversationFields
from .openai.schemas import TokenIds
from .tgi.dialect import TGI

router = APIRouter()

_MAX_DECODED_BYTES = 2**24


class TokenizeRequest(Schema):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatRequest(ConversationFields):
    model: str | None = None
    return_token_strs: bool = False


class TokenizeInputsRequest(Schema):
    inputs: Annotated[str, Field(max_length=2**20)]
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
            set_dialect(request.scope, TGI)
            return validate(data, TokenizeInputsRequest)
        if data.get("messages") is not None:
            return validate(data, TokenizeChatRequest)
        return validate(data, TokenizeRequest)

    service, body = service_of(request), await read_with(request, check)
    if isinstance(body, TokenizeInputsRequest):
        await service.prompts.check_length(body.inputs)
        return await large_json_response(_spans(service.tokenizer, body))
    service.check_model(body.model)
    if isinstance(body, TokenizeRequest):
        text = MarkedText(body.prompt)
    else:
        text = await render_chat(service, body.conversation())
    ids = await service.prompts.tokenize(text, body.add_special_tokens)
    spell = service.tokenizer.backend.id_to_token
    return await large_json_response(
        {
            "count": len(ids),
            "max_model_len": service.info.max_model_len,
            "tokens": ids,
            "token_strs": map(spell, ids) if body.return_token_strs else None,
        }
    )


def _spans(tokenizer: Tokenizer, body: TokenizeInputsRequest) -> Iterator[Json]:
    text = body.inputs
    (encoding,) = tokenizer.backend.encode_batch([text], False, body.add_special_tokens)
    for index, token in enumerate(encoding.ids):  # listing all offsets would hold the GIL
        start, stop = encoding.token_to_chars(index) or (0, 0)
        yield {"id": token, "text": text[start:stop], "start": start, "stop": stop}


@router.post("/detokenize", openapi_extra=documented(DetokenizeRequest))
async def detokenize(request: Request) -> Response:
    """Turn token ids into text."""
    service, body = service_of(request), await read_body(request, DetokenizeRequest)
    service.check_model(body.model)
    check_ids(body.tokens, service.tokenizer.size, "tokens")
    return json_response(
        {"prompt": await asyncio.to_thread(_decode, service.tokenizer, body.tokens)}
    )


def _decode(tokenizer: Tokenizer, ids: list[int]) -> str:
    if sum(len(tokenizer.pieces[token]) for token in ids) > _MAX_DECODED_BYTES:
        raise RequestError(f"The text would be over {_MAX_DECODED_BYTES // 2**20} MiB.", "tokens")
    return tokenizer.decode(ids)


@router.get("/tokenizer_info")
async def tokenizer_info(request: Request) -> Response:
    """The tokenizer's configuration, special tokens and chat template."""
    service = service_of(request)
    tokenizer, model = service.tokenizer, chat_model(service.tokenizer, service.settings)
    config = {key: value for key, value in tokenizer.config.items() if not key.endswith("_file")}
    default = {"tokenizer_class": "PreTrainedTokenizerFast"}
    config["chat_template"] = model.template.plain.source if model else None
    return json_response(default | config | tokenizer.special_tokens)
