"""The engine in your own process."""

import atexit
import dataclasses
import logging
import os
import weakref
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Self, TypeVar, overload

from .api.http.body import Json, validate
from .api.openai import offline
from .api.openai.chat import ChatRequest
from .api.openai.completions import CompletionRequest
from .api.openai.schemas import GenerationRequest
from .config import EngineSettings
from .errors import RequestError, excerpt
from .generation.background import Background
from .generation.service import Service
from .progress import ProgressDisplay

R = TypeVar("R", bound=GenerationRequest)
Messages = Sequence[Mapping[str, Any]]

_QUIET_SECONDS = 2  # a batch that is over sooner shows no progress
_SET_HERE = {"messages", "prompt", "return_token_ids", "stream", "stream_options"}


@dataclass(frozen=True)
class Result:
    """One choice. `logprobs` and `tool_calls` have the shapes that the HTTP API gives them."""

    text: str
    token_ids: list[int]
    finish_reason: str
    prompt_token_ids: list[int] = dataclasses.field(repr=False)
    logprobs: Json | None = dataclasses.field(repr=False)
    reasoning: str | None
    tool_calls: list[Json]


class LLM:
    """A model and its worker processes. `settings` are the flags of `tailrace serve`.

    The methods' `options` are the fields of the HTTP API. They may be called from any thread.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        _log_to_stderr_unless_configured()
        self._background = Background(os.fspath(model), EngineSettings.from_options(settings))
        self._close = weakref.finalize(self, self._background.close)
        atexit.register(self._close)  # ahead of Ray's hook, which would end the ranks noisily

    def close(self) -> None:
        """End the workers."""
        atexit.unregister(self._close)
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(
        self, prompts: str | Sequence[int] | Sequence[str | Sequence[int]], **options: Any
    ) -> list[Result]:
        """Continue a prompt, or each of a list. Results are numbered `prompt * n + sample`."""
        listed = [prompts] if isinstance(prompts, str) else list(prompts)
        batch = [listed] if listed and isinstance(listed[0], int) else listed
        return self._answer([_request(CompletionRequest, options, prompt=one) for one in batch])

    @overload
    def chat(self, messages: Messages, **options: Any) -> Result: ...
    @overload
    def chat(self, messages: Sequence[Messages], **options: Any) -> list[Result]: ...
    def chat(self, messages: Sequence[Any], **options: Any) -> Result | list[Result]:
        """Answer a conversation. Given a list of them, or `n` above 1, return a list."""
        several = bool(messages) and isinstance(messages[0], list | tuple)
        batch = messages if several else [messages]
        results = self._answer([_request(ChatRequest, options, messages=one) for one in batch])
        return results if several or len(results) > 1 else results[0]

    def stream(self, prompt: str | Sequence[int] | Messages, **options: Any) -> Iterator[str]:
        """Yield text as it is written, after a prompt or a conversation. Leaving early stops it."""
        body: GenerationRequest
        if prompt and isinstance(prompt[0], Mapping):
            body = _request(ChatRequest, options, messages=prompt)
        else:
            body = _request(CompletionRequest, options, prompt=prompt)
        service = self._background.service
        prompts, prepared = self._background.call(body.prepare(service))
        if len(prompts) * prepared.candidates > 1:
            raise RequestError("stream gives one text: use generate for several.", "n")
        return self._relay(offline.stream_text(service, prompts, prepared))

    def _relay(self, pieces: AsyncGenerator[str]) -> Iterator[str]:
        queue = SimpleQueue[str | None]()

        async def forward() -> None:
            async for piece in pieces:
                queue.put(piece)

        forwarding = self._background.submit(forward())
        forwarding.add_done_callback(lambda _: queue.put(None))
        try:
            yield from iter(queue.get, None)
            self._background.wait(forwarding)
        finally:
            forwarding.cancel()

    def _answer(self, bodies: Sequence[GenerationRequest]) -> list[Result]:
        replies = self._background.call(_answer_all(self._background.service, bodies))
        return [_result(choice) for reply in replies for choice in reply["choices"]]


def _log_to_stderr_unless_configured() -> None:
    log = logging.getLogger(__package__)
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler())
        log.setLevel(log.level or logging.INFO)


async def _answer_all(service: Service, bodies: Sequence[GenerationRequest]) -> list[Json]:
    replies: dict[int, Json] = {}
    with ProgressDisplay(quiet_seconds=_QUIET_SECONDS) as display:

        async def answer(index: int) -> None:
            replies[index] = await offline.answer(service, bodies[index])
            if len(bodies) > 1:
                display.show("Generating", len(replies), len(bodies))

        await offline.for_each(service, range(len(bodies)), answer)
    return [replies[index] for index in range(len(bodies))]


def _request(schema: type[R], options: Json, **content: Any) -> R:
    """In Python, unlike over HTTP, an unknown name is a slip of the pen."""
    if unknown := options.keys() - (schema.model_fields.keys() - _SET_HERE):
        name = min(unknown)
        raise RequestError(f"There is no option {excerpt(name)}.", name)
    return validate(options | content | {"return_token_ids": True}, schema)


def _result(choice: Json) -> Result:
    message = choice.get("message") or {"content": choice["text"]}
    return Result(
        text=message["content"] or "",
        token_ids=choice["token_ids"],
        finish_reason=choice["finish_reason"],
        prompt_token_ids=choice["prompt_token_ids"],
        logprobs=choice["logprobs"],
        reasoning=message.get("reasoning"),
        tool_calls=message.get("tool_calls", []),
    )
