"""The request and the choices of /v1/completions."""

import asyncio
from typing import Annotated

from pydantic import Field

from ...errors import RequestError
from ...generation.choice import Choice, Delta
from ...generation.generation import Generation
from ...generation.options import Options
from ...generation.prompts import Prompt
from ...generation.service import Service
from ...protocol import MAX_TOP_LOGPROBS, Logprobs
from ...text.detokenizer import Detokenizer
from ...text.tokenizer import Tokenizer
from ..http.body import Json, expecting
from .envelope import Envelope
from .logprobs import prompt_logprobs, token_label
from .schemas import GenerationRequest, TokenIds

_MAX_PROMPT_TOKENS = 2**22


class CompletionRequest(GenerationRequest):
    prompt: Annotated[
        str | TokenIds | list[str] | list[TokenIds],
        expecting("a string, a list of strings, a list of token ids, or a list of such lists"),
    ]
    suffix: str | None = None
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    add_special_tokens: bool = True

    unsupported = (*GenerationRequest.unsupported, "tool_choice", "tools", "top_logprobs")

    async def prepare(self, service: Service) -> tuple[list[Prompt], Options]:
        service.check_model(self.model)
        if self.echo and self.suffix:
            raise RequestError("echo cannot be combined with suffix.", "echo")
        options = self.options(
            fallback_max_tokens=16,
            logprobs=self.logprobs,
            prompt_logprobs=self.echo and self.logprobs is not None,
        )
        given = self._prompts()
        service.check_options(options, len(given))
        prompts, total = list[Prompt](), 0
        for each in given:
            if prompts:
                await asyncio.sleep(0)  # short texts are tokenized on the event loop
            prompt = await service.prompts.encode(
                each,
                add_special_tokens=self.add_special_tokens,
                truncate=self.truncation(service, options),
                suffix=self.suffix,
            )
            prompts.append(prompt)
            if (total := total + len(prompt.token_ids)) > _MAX_PROMPT_TOKENS:
                raise RequestError(
                    f"A request's prompts may have {_MAX_PROMPT_TOKENS:,} tokens in all.", "prompt"
                )
        return prompts, await service.constrain(options, self.constraint())

    def envelope(self, service: Service, generation: Generation) -> Envelope:
        render = ChoiceRenderer(self, service.tokenizer)
        return Envelope(generation, "cmpl", "text_completion", service.name_of(self.model), render)

    def _prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return [self.prompt]  # type: ignore[list-item]
        return self.prompt  # type: ignore[return-value]


class ChoiceRenderer:
    """Renders what a choice has produced since the last call: a chunk of it, or all of it."""

    def __init__(self, body: CompletionRequest, tokenizer: Tokenizer) -> None:
        self._echo, self._return_ids = body.echo, body.return_token_ids
        self._with_logprobs, self._top_count = body.logprobs is not None, body.logprobs
        self._prompt_logprobs = body.prompt_logprobs
        self._label = token_label(tokenizer.pieces, body.return_tokens_as_token_ids)
        self._tokenizer, self._add_special_tokens = tokenizer, body.add_special_tokens
        self._echo_lengths: dict[Choice, int] = {}
        self._last_echo: tuple[Prompt, tuple[str, list[int]]] | None = None

    def __call__(self, choice: Choice) -> Json:
        delta = choice.take()
        text, logprobs = self.text_and_logprobs(choice, delta)
        entry: Json = {
            "index": choice.index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason,
        }
        if (top := self._prompt_logprobs) is not None:
            entry["prompt_logprobs"] = prompt_logprobs(choice, self._tokenizer.pieces, top)
        if self._return_ids:
            entry["token_ids"] = delta.token_ids
            entry["prompt_token_ids"] = choice.prompt.token_ids if delta.first else None
        return entry

    def text_and_logprobs(self, choice: Choice, delta: Delta) -> tuple[str, Json | None]:
        echoes = self._echo and delta.first
        echo, echo_offsets = self._echo_of(choice.prompt) if echoes else ("", [])
        if not self._with_logprobs:
            return echo + delta.text, None
        shift = self._echo_lengths.setdefault(choice, len(echo))
        return echo + delta.text, self._logprobs(choice, delta, echo_offsets, shift)

    def _echo_of(self, prompt: Prompt) -> tuple[str, list[int]]:
        if not self._last_echo or self._last_echo[0] is not prompt:  # siblings come in a row
            self._last_echo = prompt, self._spell(prompt)
        return self._last_echo[1]

    def _spell(self, prompt: Prompt) -> tuple[str, list[int]]:
        """The prompt's text, and where each of its tokens starts."""
        written, tokenizer = prompt.text, self._tokenizer
        if written is not None and not self._with_logprobs:
            return written, []
        detokenizer = Detokenizer(tokenizer, skipped=frozenset(), starts_text=True)
        text, offsets = "", []
        for token in prompt.token_ids:
            offsets.append(len(text))
            special = written is not None and token in tokenizer.special_ids
            # A BOS that the tokenizer added is a token, but no part of the text.
            if not special or tokenizer.pieces.label(token).strip() in (written or ""):
                text += detokenizer.add(token)
        text += detokenizer.flush()
        if written is None or text == written:
            return text, offsets
        # Tokens need not spell their text: SentencePiece drops a first space, and Qwen normalizes.
        starts = tokenizer.starts(written, prompt.token_ids, self._add_special_tokens)
        return (written, starts) if starts else (text, offsets)

    def _logprobs(self, choice: Choice, delta: Delta, echo_offsets: list[int], shift: int) -> Json:
        tokens, entries = delta.token_ids, list[Logprobs | None](delta.logprobs)
        if echo_offsets:
            tokens = choice.prompt.token_ids + tokens
            entries = [None, *(choice.seq.prompt_logprobs or ()), *entries]
        return {
            "tokens": list(map(self._label, tokens)),
            "token_logprobs": [entry and entry.chosen for entry in entries],
            "top_logprobs": [e and self._top(t, e) for t, e in zip(tokens, entries, strict=True)],
            "text_offset": echo_offsets + [shift + offset for offset in delta.offsets],
        }

    def _top(self, token: int, entry: Logprobs) -> dict[str, float]:
        """The likeliest tokens, and the chosen one. Of two that print alike, one shows its id."""
        label = self._label
        own, top = label(token), dict[str, float]()
        for other, value in zip(entry.top_ids[: self._top_count], entry.top_values, strict=False):
            name = label(other)
            taken = other != token and (name == own or name in top)
            top[f"token_id:{other}" if taken else name] = value
        top[own] = entry.chosen
        return top
