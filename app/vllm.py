"""vLLM's offline API over `tailrace.LLM`. Unknown arguments raise, as do those it cannot honour."""

import argparse
import copy
import dataclasses
import itertools
import operator
import os
import random
import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, NamedTuple, Self, TypedDict

from . import llm
from .api.http.body import Json, validate
from .api.openai import offline
from .api.openai.chat import ChatRequest
from .api.openai.completions import CompletionRequest
from .cli.peer_flags import engine_options
from .config import EngineSettings, flag_name
from .errors import RequestError, excerpt
from .generation.choice import Choice
from .progress import ProgressDisplay
from .protocol import Logprobs

FlexibleArgumentParser = argparse.ArgumentParser
Prompt = str | Sequence[int] | Mapping[str, Any]
_OTHER_FLAGS = {"tensor_parallel_size": ["-tp"], "enable_admin": ["--enable-sleep-mode"]}
_TOKENIZATION = {"add_special_tokens", "truncate_prompt_tokens", "truncation_side"}


class TextPrompt(TypedDict):
    prompt: str


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]


@dataclass(kw_only=True)
class StructuredOutputsParams:
    json: str | Json | None = None
    regex: str | None = None
    choice: list[str] | None = None
    json_object: bool | None = None


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """As in vLLM, these defaults win over the checkpoint's."""

    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16  # None fills the context
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None

    def __post_init__(self) -> None:
        validate(self._fields() | {"prompt": ""}, CompletionRequest)

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def _fields(self) -> Json:
        fields = {k: v for k, v in dataclasses.asdict(self).items() if v is not None}
        if fields.get("structured_outputs", {}).pop("json_object", None):
            fields["response_format"] = {"type": "json_object"}
            if not any(fields["structured_outputs"].values()):
                del fields["structured_outputs"]
        if self.seed == -1:
            del fields["seed"]
        return fields | {"typical_p": 1}


@dataclass(frozen=True)
class LoRARequest:
    lora_name: str
    lora_int_id: int
    lora_path: str
    load_inplace: bool = field(default=False, kw_only=True, compare=False)


@dataclass
class Logprob:
    logprob: float
    rank: int
    decoded_token: str | None


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    stop_reason: int | str | None

    def finished(self) -> bool:
        return True


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    lora_request: LoRARequest | None
    finished: bool = True


@dataclass
class EmbeddingOutput:
    embedding: list[float]


@dataclass
class ScoringOutput:
    score: float


@dataclass
class PoolingRequestOutput:
    outputs: EmbeddingOutput | ScoringOutput


class EngineArgs:
    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Flags for `LLM(**vars(parser.parse_args()))`."""
        parser.add_argument("--model")
        parser.add_argument("--seed", type=int)
        for own in dataclasses.fields(EngineSettings):
            kinds = getattr(own.type, "__args__", [own.type])
            how: Json = {"type": kinds[0]} if kinds[0] in (int, float) else {}
            how |= {"nargs": "+"} if list[str] in kinds else {}
            how |= {"action": argparse.BooleanOptionalAction} if own.type is bool else {}
            flags = [flag_name(own.name), *own.metadata["aliases"], *_OTHER_FLAGS.get(own.name, [])]
            flags += [f"--{flag[2:].replace('-', '_')}" for flag in flags if "-" in flag[2:]]
            parser.add_argument(*flags, **how)
        return parser


class _Request(NamedTuple):
    id: str
    body: CompletionRequest | ChatRequest
    params: SamplingParams
    lora: LoRARequest | None


Params = SamplingParams | Sequence[SamplingParams] | None
Loras = LoRARequest | Sequence[LoRARequest | None] | None


class _Adapters:
    """Those used last stay loaded, as in vLLM: a trainer may name a new one at every step."""

    def __init__(self, inner: llm.LLM, room: int) -> None:
        self._llm, self._room = inner, room
        self._names: dict[LoRARequest, str] = {}  # the one used last comes last
        self._users = Counter[LoRARequest]()
        self._numbers, self._lock = itertools.count(), threading.Lock()

    @contextmanager
    def loaded(self, loras: list[LoRARequest]) -> Iterator[dict[LoRARequest, str]]:
        with self._lock:
            names = {lora: self._load(lora) for lora in loras}
            self._users += Counter(loras)
            idle = [lora for lora in self._names if not self._users[lora]]
            for lora in idle[: max(0, len(self._names) - self._room)]:
                self._llm.unload_lora_adapter(self._names.pop(lora))
        try:
            yield names
        finally:
            with self._lock:
                self._users -= Counter(loras)

    def _load(self, lora: LoRARequest) -> str:
        name = self._names.get(lora) or f"{lora.lora_name} ({next(self._numbers)})"
        if lora.load_inplace or lora not in self._names:
            self._llm.load_lora_adapter(name, lora.lora_path, load_inplace=True)
        self._names.pop(lora, None)
        self._names[lora] = name
        return name


class LLM:
    """`settings` are vLLM's engine arguments, and Tailrace's own."""

    def __init__(
        self, model: str | os.PathLike[str], *, seed: int | None = 0, **settings: Any
    ) -> None:
        if settings.get("tokenizer") == model:
            del settings["tokenizer"]
        self._llm = inner = llm.LLM(model, **engine_options(os.fspath(model), settings))
        self._service, self._call = inner._background.service, inner._background.call
        self._seeds, self._ids = random.Random(seed or 0), itertools.count()
        room = max(settings.get("max_cpu_loras") or 0, self._service.settings.max_loras)
        self._adapters = _Adapters(inner, room)
        self.close, self.sleep, self.wake_up = inner.close, inner.sleep, inner.wake_up
        self.update_weights_from_disk = inner.update_weights_from_disk

    def reset_prefix_cache(self) -> bool:
        self._llm.reset_prefix_cache()
        return True

    def get_tokenizer(self) -> Any:
        from transformers import AutoTokenizer  # takes seconds

        folder, settings = self._service.served.tokenizer_folder, self._service.settings
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)

    def get_default_sampling_params(self) -> SamplingParams:
        defaults = self._service.defaults
        sampling = {key: value for key, value in defaults.sampling.items() if key != "typical_p"}
        return SamplingParams(**sampling, max_tokens=defaults.max_tokens or 16)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: object = True,
        lora_request: Loras = None,
        tokenization_kwargs: Json | None = None,
    ) -> list[RequestOutput]:
        shared, batch = _tokenization(tokenization_kwargs), _batch(prompts)
        contents = [shared | _content(prompt) for prompt in batch]
        outputs = self._run(CompletionRequest, contents, sampling_params, lora_request, use_tqdm)
        for output, prompt in zip(outputs, batch, strict=True):
            text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
            output.prompt = text if isinstance(text, str) else None
        return outputs

    def chat(
        self,
        messages: llm.Messages | Sequence[llm.Messages],
        sampling_params: Params = None,
        use_tqdm: object = True,
        lora_request: Loras = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[Json] | None = None,
        chat_template_kwargs: Json | None = None,
        tokenization_kwargs: Json | None = None,
        chat_template: str | None = None,
    ) -> list[RequestOutput]:
        """The text is as the model wrote it, with its thoughts and calls."""
        if chat_template not in (None, self._service.settings.chat_template):
            raise RequestError("Give chat_template to LLM, and not to chat.", "chat_template")
        shared = _tokenization(tokenization_kwargs) | {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools or [],
            "chat_template_kwargs": chat_template_kwargs or {},
        }
        batch = [messages] if messages and isinstance(messages[0], Mapping) else messages
        contents = [shared | {"messages": one} for one in batch]
        return self._run(ChatRequest, contents, sampling_params, lora_request, use_tqdm)

    def embed(
        self, prompts: Prompt | Sequence[Prompt], *, use_tqdm: object = True, **options: Any
    ) -> list[PoolingRequestOutput]:
        vectors = self._llm.embed([_content(each)["prompt"] for each in _batch(prompts)], **options)
        return [PoolingRequestOutput(EmbeddingOutput(vector)) for vector in vectors.tolist()]

    def score(
        self, data_1: Any, data_2: Any, /, *, use_tqdm: object = True, **options: Any
    ) -> list[PoolingRequestOutput]:
        scores = self._llm.score(data_1, data_2, **options)
        return [PoolingRequestOutput(ScoringOutput(score)) for score in scores]

    def _run(
        self,
        schema: type[CompletionRequest | ChatRequest],
        contents: list[Json],
        given: Params,
        loras: Loras,
        shows_progress: object,
    ) -> list[RequestOutput]:
        all_params = _each(
            self.get_default_sampling_params() if given is None else given,
            contents,
            "sampling_params",
        )
        all_loras, requests = _each(loras, contents, "lora_request"), []
        with self._adapters.loaded(list(dict.fromkeys(filter(None, all_loras)))) as names:
            for content, params, lora in zip(contents, all_params, all_loras, strict=True):
                fields = {"seed": self._seeds.getrandbits(63), "model": lora and names[lora]}
                fields |= params._fields() | content
                if schema is ChatRequest and params.logprobs is not None:
                    fields |= {"logprobs": True, "top_logprobs": params.logprobs}
                body = validate(fields, schema)
                requests.append(_Request(str(next(self._ids)), body, params, lora))
            return self._answer_all(requests, shows_progress)

    def _answer_all(self, requests: list[_Request], shows_progress: object) -> list[RequestOutput]:
        outputs: dict[str, RequestOutput] = {}
        with ProgressDisplay(quiet_seconds=2) as display:

            async def work(request: _Request) -> None:
                outputs[request.id] = await self._answer(request)
                if shows_progress:
                    display.show("Generating", len(outputs), len(requests))

            self._call(offline.for_each(self._service, requests, work))
        return [outputs[request.id] for request in requests]

    async def _answer(self, request: _Request) -> RequestOutput:
        service, params = self._service, request.params
        (prompt,), options = await request.body.prepare(service)
        used = len(prompt.token_ids) if service.info.decoder_start is None else 1
        room = max(1, service.info.max_model_len - used)  # vLLM stops there, and does not refuse
        most = room if params.max_tokens is None else min(params.max_tokens, room)
        least = min(options.min_tokens, room)
        options = dataclasses.replace(options, max_tokens=most, min_tokens=least, markers=())
        choices = await offline.finished(service, [prompt], options)
        seq, text, scored = choices[0].seq, None, None
        if isinstance(request.body, ChatRequest):
            text = service.tokenizer.decode(prompt.token_ids)
        if (top := params.prompt_logprobs) is not None:
            rest = self._logprobs(prompt.token_ids[1:], seq.prompt_logprobs or [], top, params)
            scored = [None, *rest]
        outputs = [self._completion(choice, params) for choice in choices]
        cached = seq.cached_tokens or 0
        return RequestOutput(
            request.id, text, prompt.token_ids, scored, outputs, cached, request.lora
        )

    def _completion(self, choice: Choice, params: SamplingParams) -> CompletionOutput:
        delta, top, reason = choice.take(), params.logprobs, choice.stop_reason
        tokens = delta.token_ids
        return CompletionOutput(
            choice.index,
            delta.text if params.detokenize else "",
            tokens,
            None if top is None else choice.total_logprob,
            None if top is None else self._logprobs(tokens, delta.logprobs, top, params),
            delta.finish_reason,
            None if reason in self._service.defaults.eos_ids else reason,
        )

    def _logprobs(
        self, tokens: list[int], entries: list[Logprobs], top: int, params: SamplingParams
    ) -> list[dict[int, Logprob]]:
        label = self._service.tokenizer.pieces.label if params.detokenize else lambda _: None
        result = []
        for token, entry in zip(tokens, entries, strict=True):
            ranked = zip(entry.top_ids, entry.top_values, range(1, top + 1), strict=False)
            listed = [(token, entry.chosen, entry.rank), *ranked]
            result.append({one: Logprob(value, rank, label(one)) for one, value, rank in listed})
        return result


def _batch(prompts: Any) -> list[Prompt]:
    listed: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    return [listed] if listed and isinstance(listed[0], Integral) else listed


def _content(prompt: Prompt) -> Json:
    given = dict(prompt) if isinstance(prompt, Mapping) else {"prompt": prompt}
    if unknown := given.keys() - {"prompt", "prompt_token_ids", "cache_salt"}:
        raise RequestError(f"A prompt cannot have {excerpt(min(unknown))}; images go to chat.")
    content = given.pop("prompt_token_ids", given.get("prompt"))
    if not isinstance(content, str | None):
        content = list(map(operator.index, content))  # which takes NumPy's integers too
    return given | {"prompt": content}


def _tokenization(given: Json | None) -> Json:
    if unknown := (given or {}).keys() - _TOKENIZATION:
        raise RequestError(f"tokenization_kwargs cannot have {excerpt(min(unknown))}.")
    return given or {}


def _each(given: Any, prompts: list[Json], name: str) -> Sequence[Any]:
    if not isinstance(given, Sequence):
        return [given] * len(prompts)
    if len(given) != len(prompts):
        raise RequestError(f"There are {len(prompts)} prompts, but {len(given)} {name}.", name)
    return given
