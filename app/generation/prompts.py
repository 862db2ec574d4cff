"""Turns a client's text or ids into a checked prompt."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass

from ..errors import RequestError, excerpt
from ..text.tokenizer import Tokenizer

_INLINE_CHARACTERS = 1024  # encoding less than this is quicker than handing it to a thread
_MAX_CHARACTERS = 2**20  # the tokenizer needs hundreds of bytes for each


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    text: str | None = None  # as the client wrote it, if the ids are just that


def check_ids(ids: Collection[int], vocab_size: int, param: str) -> None:
    for extreme in (min(ids), max(ids)) if ids else ():
        if not 0 <= extreme < vocab_size:
            raise RequestError(
                f"{param} holds the token id {excerpt(extreme)}, "
                f"but the vocabulary runs from 0 to {vocab_size - 1}.",
                param,
            )


def too_long(detail: str, max_len: int, param: str) -> RequestError:
    return RequestError(
        f"This model's maximum context length is {max_len} tokens, but {detail}.",
        param,
        "context_length_exceeded",
    )


@dataclass(frozen=True)
class PromptEncoder:
    tokenizer: Tokenizer
    vocab_size: int
    max_len: int
    bos_id: int | None

    @property
    def _most_characters(self) -> int:
        """No longer text can fit the context, so a huge one need never be tokenized."""
        return (self.max_len + 8) * self.tokenizer.longest_token

    async def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if len(text) <= _INLINE_CHARACTERS:
            return self.tokenizer.encode(text, add_special_tokens)
        if len(text) > (limit := max(_MAX_CHARACTERS, self._most_characters)):
            raise RequestError(
                f"A text may have {limit:,} characters, not {len(text):,}.", "prompt"
            )
        return await asyncio.to_thread(self.tokenizer.encode, text, add_special_tokens)

    async def encode(
        self,
        prompt: str | list[int],
        *,
        add_special_tokens: bool = True,
        truncate: int | None = None,
        suffix: str | None = None,
        param: str = "prompt",
    ) -> Prompt:
        """`truncate` keeps that many tokens from the end."""
        if isinstance(prompt, str):
            text = self._frame_infill(prompt, suffix)
            ids = await self._encode_text(text, add_special_tokens, truncate, param)
        elif suffix:
            raise RequestError("suffix needs a text prompt, not token ids.", "suffix")
        else:
            ids = prompt
        if not ids:
            raise RequestError(f"{param} is empty.", param)
        whole = not truncate or len(ids) <= truncate
        ids = ids if whole else ids[-(truncate or 0) :]
        if len(ids) > self.max_len:
            raise too_long(f"the prompt has {len(ids)}", self.max_len, param)
        check_ids(ids, self.vocab_size, param)
        return Prompt(ids, prompt if whole and isinstance(prompt, str) else None)

    async def _encode_text(
        self, text: str, add_special_tokens: bool, truncate: int | None, param: str
    ) -> list[int]:
        most_characters = self._most_characters
        if len(text) > most_characters and not truncate:
            raise too_long(f"the prompt has {len(text)} characters", self.max_len, param)
        ids = await self.tokenize(text[-most_characters:], add_special_tokens)
        return ids if ids or self.bos_id is None else [self.bos_id]

    def _frame_infill(self, prefix: str, suffix: str | None) -> str:
        markers = self.tokenizer.infill_markers
        if suffix and not markers:
            raise RequestError(
                "suffix needs a model with fill-in-the-middle tokens, and this one has none.",
                "suffix",
            )
        if suffix is None or not markers:
            return prefix
        return markers[0] + prefix + markers[1] + suffix + markers[2]
