"""The engine in your own process."""

import atexit
import dataclasses
import logging
import os
import weakref
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar, overload

import numpy as np

from .api.admin import operations
from .api.http.body import Json, S, validate
from .api.http.large_json import listed
from .api.openai import offline
from .api.openai.chat import ChatRequest
from .api.openai.chat_choices import call_body
from .api.openai.completions import ChoiceRenderer, CompletionRequest
from .api.openai.logprobs import prompt_logprobs
from .api.openai.schemas import GenerationRequest
from .api.retrieval.embeddings import EmbeddingRequest
from .api.retrieval.offline import pooled
from .api.retrieval.schemas import PoolingRequest
from .api.retrieval.scores import ScoreRequest
from .chat.events import Call, Text, Thought
from .chat.model import chat_model
from .config import EngineSettings
from .engine.control import PauseMode
from .errors import RequestError, excerpt
from .generation.background import Background
from .generation.choice import Choice
from .generation.pooling import Vectors
from .generation.service import Service
from .progress import ProgressDisplay

R = TypeVar("R", bound=GenerationRequest)
Answer = Callable[[Service, R], Awaitable[list["Result"]]]
Messages = Sequence[Mapping[str, Any]]

_QUIET_SECONDS = 2  # a batch that is over sooner shows no progress
_SET_HERE = {"messages", "prompt", "return_token_ids", "stream", "stream_options"}
_SET_HERE |= {"documents", "encoding_format", "input", "queries"}


@dataclass(frozen=True)
class Result:
    """One choice. The logprobs and `tool_calls` have the shapes that the HTTP API gives them."""

    text: str
    token_ids: list[int]
    finish_reason: str
    prompt_token_ids: list[int] = dataclasses.field(repr=False)
    logprobs: Json | None = dataclasses.field(repr=False)
    reasoning: str | None
    tool_calls: list[Json]
    prompt_logprobs: list[Json | None] | None = dataclasses.field(default=None, repr=False)


class LLM:
    """A model and its worker processes. `settings` are the flags of `tailrace serve`.

    The methods' `options` are the fields of the HTTP API. They may be called from any thread.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        _log_to_stderr_unless_configured()
        self._background = Background(os.fspath(model), EngineSettings.from_options(settings))
        self._close = weakref.finalize(self, self._background.close)
        atexit.register(self._close)  # ahead of Ray's hook, which would end the ranks noisily
        try:
            chat_model(self._background.service.tokenizer, self._background.service.settings)
        except BaseException:
            self.close()
            raise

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
        given = _as_list(prompts)
        batch = [given] if given and isinstance(given[0], int) else given
        bodies = [_request(CompletionRequest, options, prompt=one) for one in batch]
        return self._answer(bodies, _complete)

    @overload
    def chat(self, messages: Messages, **options: Any) -> Result: ...
    @overload
    def chat(self, messages: Sequence[Messages], **options: Any) -> list[Result]: ...
    def chat(self, messages: Sequence[Any], **options: Any) -> Result | list[Result]:
        """Answer a conversation. Given a list of them, or `n` above 1, return a list."""
        several = bool(messages) and isinstance(messages[0], list | tuple)
        batch = messages if several else [messages]
        bodies = [_request(ChatRequest, options, messages=one) for one in batch]
        results = self._answer(bodies, _chat)
        return results if several or len(results) > 1 else results[0]

    def stream(self, prompt: str | Sequence[int] | Messages, **options: Any) -> Iterator[str]:
        """Yield text as it is written, after a prompt or a conversation. Leaving early stops it."""
        service, call, chat = self._background.service, self._background.call, None
        if prompt and isinstance(prompt[0], Mapping):
            chat = call(_request(ChatRequest, options, messages=prompt).chat(service))
            prompts, prepared = [chat.prompt], chat.options
        else:
            body = _request(CompletionRequest, options, prompt=prompt)
            prompts, prepared = call(body.prepare(service))
        if len(prompts) * prepared.candidates > 1:
            raise RequestError("stream gives one text: use generate for several.", "n")
        return self._background.iterate(offline.stream_text(service, prompts, prepared, chat))

    def embed(
        self, texts: str | Sequence[int] | Sequence[str | Sequence[int]], **options: Any
    ) -> Vectors:
        """A NumPy array with a row for each text, or for each list of token ids."""
        service, batch = self._background.service, _as_list(texts)
        body = _request(EmbeddingRequest, options, input=batch)
        if not batch:
            return body.embeddings(service, np.empty((0, service.info.vector_size), np.float32))
        return body.embeddings(service, self._pool(body, "Embedding"))

    def score(
        self, queries: str | Sequence[str], documents: str | Sequence[str], **options: Any
    ) -> list[float]:
        """How well each document answers the query, or its own of as many queries."""
        if not (batch := _as_list(documents)):
            return []
        body = _request(ScoreRequest, options, queries=_as_list(queries), documents=batch)
        return body.scores(self._background.service, self._pool(body, "Scoring"))

    def load_lora_adapter(
        self, lora_name: str, lora_path: str | os.PathLike[str], load_inplace: bool = False
    ) -> None:
        """Needs `enable_lora`. Requests then pick the adapter with `model=lora_name`."""
        adapters = self._background.service.adapters
        self._background.call(adapters.load(lora_name, os.fspath(lora_path), load_inplace))

    def unload_lora_adapter(self, lora_name: str) -> None:
        self._background.call(self._background.service.adapters.unload(lora_name))

    def update_weights_from_disk(self, model_path: str | os.PathLike[str]) -> None:
        """Use this folder's weights from now on. Open requests end on the old ones first."""
        self._operate(operations.UpdateFromDisk, model_path=os.fspath(model_path))

    def init_weight_transfer_engine(self, init_info: Mapping[str, Any]) -> None:
        """Join a trainer's group. It returns once the trainer has joined too."""
        self._operate(operations.InitTransfer, init_info=dict(init_info))

    def start_weight_update(self) -> None:
        self._operate(operations.StartUpdate)

    def update_weights(self, update_info: Mapping[str, Any]) -> None:
        """Receive the tensors that the trainer broadcasts meanwhile."""
        self._operate(operations.UpdateWeights, update_info=dict(update_info))

    def finish_weight_update(self) -> None:
        """Use the tensors received since `start_weight_update`."""
        self._operate(operations.FinishUpdate)

    def pause(self, mode: PauseMode = "wait", clear_cache: bool = False) -> None:
        """Requests wait until `resume`. Open ones run to their end, fail, or stand still."""
        self._operate(operations.Pause, mode=mode, clear_cache=clear_cache)

    def resume(self) -> None:
        self._operate(operations.Resume)

    def is_paused(self) -> bool:
        return self._background.service.engine.control.paused

    def sleep(self, level: int = 1, mode: PauseMode = "wait") -> None:
        """Free the GPU, which needs `enable_admin=True`. Level 2 keeps no copy of the weights."""
        self._operate(operations.Sleep, level=level, mode=mode)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """`tags` may name only "weights" or "kv_cache"."""
        self._operate(operations.WakeUp, tags=tags)

    def is_sleeping(self) -> bool:
        return bool(self._background.service.engine.control.asleep)

    def reset_prefix_cache(self) -> None:
        self._operate(operations.ResetPrefixCache)

    def _operate(self, operation: type[operations.Operation], **fields: Any) -> None:
        self._background.call(validate(fields, operation).run(self._background.service))

    def _pool(self, body: PoolingRequest, task: str) -> Vectors:
        with ProgressDisplay(quiet_seconds=_QUIET_SECONDS) as display:
            work = pooled(self._background.service, body, partial(display.show, task))
            return self._background.call(work)[0]

    def _answer(self, bodies: Sequence[R], answer: Answer[R]) -> list[Result]:
        return self._background.call(_answer_all(self._background.service, bodies, answer))


def _as_list(given: Sequence[Any]) -> list[Any]:
    return [given] if isinstance(given, str) else list(given)


def _log_to_stderr_unless_configured() -> None:
    log = logging.getLogger(__package__)
    if not log.hasHandlers():
        log.addHandler(logging.StreamHandler())
        log.setLevel(log.level or logging.INFO)


async def _answer_all(service: Service, bodies: Sequence[R], answer: Answer[R]) -> list[Result]:
    replies: dict[int, list[Result]] = {}
    with ProgressDisplay(quiet_seconds=_QUIET_SECONDS) as display:

        async def work(index: int) -> None:
            replies[index] = await answer(service, bodies[index])
            if len(bodies) > 1:
                display.show("Generating", len(replies), len(bodies))

        await offline.for_each(service, range(len(bodies)), work)
    return [result for index in range(len(bodies)) for result in replies[index]]


def _request(schema: type[S], options: Json, **content: Any) -> S:
    """In Python, unlike over HTTP, an unknown name is most likely a typo, so it is an error."""
    if unknown := options.keys() - (schema.model_fields.keys() - _SET_HERE):
        name = min(unknown)
        raise RequestError(f"There is no option {excerpt(name)}.", name)
    return validate(options | content, schema)


def _prompt_logprobs(
    service: Service, body: GenerationRequest, choice: Choice
) -> list[Json | None] | None:
    top = body.prompt_logprobs
    return None if top is None else list(prompt_logprobs(choice, service.tokenizer.pieces, top))


async def _complete(service: Service, body: CompletionRequest) -> list[Result]:
    choices = await offline.finished(service, *await body.prepare(service))
    render = ChoiceRenderer(body, service.tokenizer)

    def result(choice: Choice) -> Result:
        delta = choice.take()
        text, logprobs = render.text_and_logprobs(choice, delta)
        finish, prompt = str(delta.finish_reason), choice.prompt.token_ids
        scored = _prompt_logprobs(service, body, choice)
        return Result(text, delta.token_ids, finish, prompt, logprobs, None, [], scored)

    return list(map(result, choices))


async def _chat(service: Service, body: ChatRequest) -> list[Result]:
    chat = await body.chat(service)
    render = body.renderer(service, chat)
    replies = await chat.read_whole(await offline.finished(service, [chat.prompt], chat.options))
    return [
        Result(
            text="".join(event.text for event in reply.events if isinstance(event, Text)),
            token_ids=reply.tokens.token_ids,
            finish_reason=str(reply.finish_reason),
            prompt_token_ids=chat.prompt.token_ids,
            logprobs=listed(render.logprobs(reply.tokens)),
            reasoning="".join(e.text for e in reply.events if isinstance(e, Thought)) or None,
            tool_calls=[call_body(event) for event in reply.events if isinstance(event, Call)],
            prompt_logprobs=_prompt_logprobs(service, body, reply.choice),
        )
        for reply in replies
    ]
