"""One response, from its creation to its place in the store."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from msgspec import Raw
from msgspec.json import encode

from ....chat.events import Call, Text
from ....chat.request import Chat, ReplyDelta
from ....errors import RequestError, TailraceError, drop_frames
from ....generation.generation import Generation
from ....generation.service import Service
from ....text.plain import MarkedText
from ...http.body import Json
from ..logprobs import token_logprobs
from .dialect import RESPONSES
from .output import Output
from .raw_input import check_input
from .request import ResponseRequest
from .store import Owner, Store, Stored
from .tools import Offer

_MAX_LOGPROBS = 2**17  # a stream repeats them all in each of its last four events
_INLINE_LOGPROBS = 2**10


@dataclass(frozen=True)
class Keeping:
    """Where a response is stored, and the input that goes with it."""

    store: Store
    owner: Owner
    input: list[bytes]


class Reply:
    def __init__(
        self, service: Service, body: ResponseRequest, response_id: str, offered: dict[str, Offer]
    ) -> None:
        self._service, self._id, self._logprobs = service, response_id, 0
        self._offered = offered
        self._output = Output(response_id, offered, body.stream)
        self._response: Json = {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "model": service.name_of(body.model),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output.items,
            "usage": None,
            "background": False,
            "service_tier": "default",
            "temperature": body.temperature,
            "top_p": body.top_p,
            **body.echo,
        }

    async def whole(self, chat: Chat, generation: Generation, keeping: Keeping | None) -> Json:
        [reply] = await chat.read_whole(await generation.results())
        await self._check_grammars(chat, reply)
        await self._add(reply, generation, keeping)
        return self._response

    async def stream(
        self, chat: Chat, generation: Generation, keeping: Keeping | None
    ) -> AsyncIterator[bytes]:
        output = self._output
        self._announce()
        yield output.take_events()
        try:
            async for [choice] in generation.updates():
                reply = chat.read(choice)
                await chat.check_calls()
                await self._check_grammars(chat, reply)
                await self._add(reply, generation, keeping)
                if data := output.take_events():
                    yield data
        except TailraceError as error:
            drop_frames(error)
            output.emit("error", **RESPONSES.error_fields(error))
            yield self._fail(error)

    def refusal(self, error: RequestError) -> bytes:
        """A whole stream that fails at once."""
        self._announce()
        return self._fail(error)

    async def _check_grammars(self, chat: Chat, reply: ReplyDelta) -> None:
        """Forced calls only: an agent can recover from another bad call, but not from an error."""
        for call in (event for event in reply.events if isinstance(event, Call) and event.complete):
            if call.name in chat.checked and (grammar := self._offered[call.name].lark):
                await check_input(call, grammar)

    def _announce(self) -> None:
        self._output.emit("response.created", response=self._response)
        self._output.emit("response.in_progress", response=self._response)

    def _fail(self, error: TailraceError) -> bytes:
        self._response |= {"status": "failed", "error": RESPONSES.failure(error)}
        self._output.emit("response.failed", response=self._response)
        return self._output.take_events()

    async def _add(
        self, reply: ReplyDelta, generation: Generation, keeping: Keeping | None
    ) -> None:
        if reply.tokens.logprobs:
            await self._add_logprobs(reply, generation)
        output, response = self._output, self._response
        for event in reply.events:
            output.add(event)
        if not reply.finish_reason:
            return
        complete = reply.finish_reason != "length"
        if complete and all(item["type"] == "reasoning" for item in output.items):
            output.add(Text(""))  # agents go on asking until they get a message
        output.close(complete)
        sampling = reply.choice.seq.sampling
        response |= {"temperature": sampling.temperature, "top_p": sampling.top_p}
        response["usage"] = await self._usage(generation)
        if complete:
            response |= {"status": "completed", "completed_at": int(time.time())}
        else:
            details = {"reason": "max_output_tokens"}
            response |= {"status": "incomplete", "incomplete_details": details}
        if keeping:  # before the client hears of the end, and sends the next turn
            stored = Stored(keeping.input, list(map(_for_history, output.items)), encode(response))
            await keeping.store.put(keeping.owner, self._id, stored)
        output.emit(f"response.{response['status']}", response=response)

    async def _add_logprobs(self, reply: ReplyDelta, generation: Generation) -> None:
        top = generation.options.logprobs or 0
        count = len(reply.tokens.logprobs) * (1 + top)
        self._logprobs += count
        if self._logprobs > _MAX_LOGPROBS:
            raise RequestError(
                f"A response may hold {_MAX_LOGPROBS:,} logprobs; lower top_logprobs or "
                "max_output_tokens, or stream from /v1/chat/completions.",
                "top_logprobs",
            )

        def render() -> list[Raw]:
            entries = token_logprobs(reply.tokens, self._service.tokenizer.pieces, top, False)
            return [Raw(encode(entry)) for entry in entries]

        large = count > _INLINE_LOGPROBS
        self._output.unsent_logprobs += await asyncio.to_thread(render) if large else render()

    async def _usage(self, generation: Generation) -> Json:
        usage, items = generation.usage, self._output.items
        thought = "".join(i["content"][0]["text"] for i in items if i["type"] == "reasoning")
        ids = await self._service.prompts.tokenize(MarkedText(thought), add_special_tokens=False)
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": min(len(ids), usage.completion_tokens)},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }


def _for_history(item: Json) -> bytes:
    """Without its logprobs, which would count against the limits on the next input."""
    if item["type"] == "message":
        item = item | {"content": item["content"][0]["text"]}
    return encode(item)
