"""The routes of Text Generation Inference."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from importlib.metadata import version
from itertools import pairwise

from fastapi import APIRouter, Request, Response

from ...generation.choice import Choice, Delta
from ...generation.generation import Generation
from ...generation.options import MAX_CHOICES, MAX_STOP_STRINGS
from ...text.tokenizer import Tokenizer
from ..http.body import Json, documented, read_body
from ..http.large_json import large_json_response
from ..http.lifetime import service_of, settings_of, start_generation
from ..http.responses import EventStream, event, json_response
from .request import TgiRequest

router = APIRouter()

_VERSION = version("tailrace")
_EVENTS_PER_TURN = 256


@router.post("/", openapi_extra=documented(TgiRequest))
async def generate_or_stream(request: Request) -> Response:
    """As /generate_stream if `stream` is true, else as /generate, with the answer in a list."""
    body = await read_body(request, TgiRequest)
    if body.stream:
        return await _stream(request, body)
    return await _whole(request, body, in_list=True)


@router.post("/generate", openapi_extra=documented(TgiRequest))
async def generate(request: Request) -> Response:
    """Continue `inputs`."""
    return await _whole(request, await read_body(request, TgiRequest))


@router.post("/generate_stream", openapi_extra=documented(TgiRequest))
async def generate_stream(request: Request) -> Response:
    """Continue `inputs`, with an event for each token."""
    return await _stream(request, await read_body(request, TgiRequest))


@router.get("/info")
async def info(request: Request) -> Response:
    """The model and the limits."""
    service = service_of(request)
    ready, settings, folder = service.info, service.settings, service.folder
    decoder_only, flags = ready.decoder_start is None, settings_of(request)

    def lower(flag: int | None, own: int) -> int:
        return own if flag is None else min(flag, own)

    return json_response(
        {
            "model_id": service.name,
            "model_sha": folder.name if folder.parent.name == "snapshots" else None,
            "model_dtype": ready.dtype,
            "model_device_type": ready.device,
            "model_pipeline_tag": "text-generation" if decoder_only else "text2text-generation",
            "max_concurrent_requests": lower(
                flags.max_concurrent_requests, settings.max_num_seqs + settings.max_waiting_requests
            ),
            "max_best_of": lower(flags.max_best_of, MAX_CHOICES),
            "max_stop_sequences": lower(flags.max_stop_sequences, MAX_STOP_STRINGS),
            "max_input_tokens": lower(flags.max_input_tokens, ready.max_model_len - decoder_only),
            "max_total_tokens": ready.max_model_len,
            "max_client_batch_size": lower(flags.max_client_batch_size, MAX_CHOICES),
            "validation_workers": 1,
            "router": "tailrace",
            "version": _VERSION,
        }
    )


async def _whole(request: Request, body: TgiRequest, in_list: bool = False) -> Response:
    service, given = service_of(request), body.parameters
    generation = start_generation(request, *await body.prepare(service, stream=False))
    ranked = sorted(await generation.results(), key=lambda choice: -choice.mean_logprob)
    render = _Renderer(body, service.tokenizer)
    if not given.details and not given.decoder_input_details:
        reply: Json = {"generated_text": render.lead + ranked[0].take().text}
        return json_response([reply] if in_list else reply)
    best = render.sequence(ranked[0])
    if others := ranked[1:]:
        best["best_of_sequences"] = map(render.sequence, others)
    reply = {"generated_text": best.pop("generated_text"), "details": best}
    return await large_json_response(iter([reply]) if in_list else reply)


async def _stream(request: Request, body: TgiRequest) -> Response:
    service = service_of(request)
    generation = start_generation(request, *await body.prepare(service, stream=True))
    events = _Renderer(body, service.tokenizer).events(generation)
    return EventStream(generation, events)


class _Renderer:
    def __init__(self, body: TgiRequest, tokenizer: Tokenizer) -> None:
        self._given, self._tokenizer = body.parameters, tokenizer
        self.lead = body.inputs if body.parameters.return_full_text else ""

    def sequence(self, choice: Choice) -> Json:
        """Its lists are lazy, for `large_json_response`."""
        delta = choice.take()
        details = self._ending(choice) | {
            "generated_text": self.lead + delta.text,
            "prefill": self._prefill(choice) if self._given.decoder_input_details else [],
            "tokens": self._tokens(delta),
        }
        if self._given.top_n_tokens:
            details["top_tokens"] = self._top_tokens(delta)
        return details

    async def events(self, generation: Generation) -> AsyncIterator[bytes]:
        texts, sent = [self.lead], 0
        async for (choice,) in generation.updates():
            delta = choice.take()
            texts.append(delta.text)
            end, tops, data = sent + len(delta.token_ids), self._top_tokens(delta), list[bytes]()
            for token in self._tokens(delta):
                sent += 1
                item: Json = {
                    "index": sent,
                    "token": token,
                    "generated_text": None,
                    "details": None,
                }
                if self._given.top_n_tokens:
                    item["top_tokens"] = next(tops)
                if sent == end and delta.finish_reason:
                    item["generated_text"] = "".join(texts)
                    if self._given.details:
                        length = len(choice.prompt.token_ids)
                        item["details"] = self._ending(choice) | {"input_length": length}
                data.append(event(item))
                if not len(data) % _EVENTS_PER_TURN:  # a reader that lags gets many at once
                    await asyncio.sleep(0)
            yield b"".join(data)

    def _ending(self, choice: Choice) -> Json:
        stop = "stop_sequence" if isinstance(choice.stop_reason, str) else "eos_token"
        return {
            "finish_reason": stop if choice.finish_reason == "stop" else "length",
            "generated_tokens": choice.produced,
            "seed": self._given.seed if self._given.samples else None,
        }

    def _tokens(self, delta: Delta) -> Iterator[Json]:
        """No text is held back on these routes, so the offsets divide it among the tokens."""
        cuts = [*(offset - delta.offsets[0] for offset in delta.offsets), None]
        return (
            self._token(token, entry.chosen, delta.text[start:end])
            for token, entry, (start, end) in zip(
                delta.token_ids, delta.logprobs, pairwise(cuts), strict=True
            )
        )

    def _top_tokens(self, delta: Delta) -> Iterator[list[Json]]:
        return (list(map(self._token, e.top_ids, e.top_values)) for e in delta.logprobs)

    def _token(self, token: int, logprob: float, text: str | None = None) -> Json:
        special = not text and token in self._tokenizer.special_ids
        if special or text is None:
            text = self._tokenizer.pieces.label(token)
        return {"id": token, "text": text, "logprob": logprob, "special": special}

    def _prefill(self, choice: Choice) -> Iterator[Json]:
        seq, label = choice.seq, self._tokenizer.pieces.label
        logprobs = [None, *(entry.chosen for entry in seq.prompt_logprobs or ())]
        for token, logprob in zip(seq.tokens[: seq.prompt_len], logprobs, strict=True):
            yield {"id": token, "text": label(token), "logprob": logprob}
