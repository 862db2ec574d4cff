"""Turns a client's text or ids into a checked prompt."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from ..errors import RequestError, excerpt
from ..protocol import Image
from ..text.plain import MarkedText, Spellings
from ..text.tokenizer import Tokenizer

_INLINE_CHARACTERS = 1024  # encoding less than this is quicker than handing it to a thread
_MAX_CHARACTERS = 2**20
_CHUNK_CHARACTERS = 2**17  # the tokenizer needs hundreds of bytes for each token


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    text: str | None = None  # as the client wrote it, if the ids are just that
    images: list[Image] = field(default_factory=list)


@dataclass(frozen=True)
class Truncation:
    tokens: int  # how many to keep
    side: Literal["left", "right"] = "left"  # where the others are cut off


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


class PromptEncoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        max_len: int,
        bos_id: int | None,
        image_ids: Collection[int] = (),
    ) -> None:
        self.tokenizer, self.spellings = tokenizer, Spellings(tokenizer, image_ids)
        self._vocab_size, self._max_len, self._bos_id = vocab_size, max_len, bos_id
        # No longer text can fit the context, so a huge one need never be tokenized.
        self._most_characters = (max_len + 8) * tokenizer.longest_token

    async def check_length(self, text: str) -> None:
        """For a text that is only tokenized, and so need not fit the context."""
        length, limit = len(text), max(_MAX_CHARACTERS, self._most_characters)
        if length > limit:
            raise RequestError(f"A text may have {limit:,} characters, not {length:,}.", "prompt")
        most = max(_MAX_CHARACTERS, self._max_len)
        if await self.enough_for(Truncation(most), text) < length:
            raise RequestError(f"A text may have {most:,} tokens, and this has more.", "prompt")

    async def tokenize(self, marked: MarkedText, add_special_tokens: bool) -> list[int]:
        await self.check_length(marked.text)
        return await self._ids(marked, add_special_tokens)

    async def encode(
        self,
        prompt: str | MarkedText | list[int],
        *,
        add_special_tokens: bool = True,
        truncate: Truncation | None = None,
        suffix: str | None = None,
        param: str = "prompt",
    ) -> Prompt:
        if not isinstance(prompt, list):
            text = prompt
            if isinstance(text, str):
                text = MarkedText(self._frame_infill(text, suffix))
            ids = await self._encode_text(text, add_special_tokens, truncate, param)
        elif suffix:
            raise RequestError("suffix needs a text prompt, not token ids.", "suffix")
        else:
            ids = prompt
        if not ids:
            raise RequestError(f"{param} is empty.", param)
        written = prompt if isinstance(prompt, str) else None
        if truncate and len(ids) > (kept := truncate.tokens):
            ids, written = ids[-kept:] if truncate.side == "left" else ids[:kept], None
        if len(ids) > self._max_len:
            raise too_long(f"the prompt has {len(ids)}", self._max_len, param)
        check_ids(ids, self._vocab_size, param)
        return Prompt(ids, written)

    async def _encode_text(
        self, marked: MarkedText, add_special_tokens: bool, truncate: Truncation | None, param: str
    ) -> list[int]:
        length, side = len(marked.text), truncate.side if truncate else "left"
        needed = await self.enough_for(Truncation(self._max_len, side), marked.text)
        if needed < length:
            if not truncate or truncate.tokens > self._max_len:
                raise too_long(f"the prompt has {length} characters", self._max_len, param)
            start = length - needed if side == "left" else 0
            marked = marked.cut(start, start + needed)
        ids = await self._ids(marked, add_special_tokens)
        return ids if ids or self._bos_id is None else [self._bos_id]

    async def enough_for(self, kept: Truncation, text: str) -> int:
        """How many characters hold more than the kept tokens, or else the text's length."""
        if len(text) <= _CHUNK_CHARACTERS:
            return len(text)
        length = tokens = 0
        slack = 64 + self.tokenizer.longest_token  # a cut may turn one token into its characters
        while length < len(text) and tokens <= kept.tokens + slack:
            start = len(text) - length - _CHUNK_CHARACTERS if kept.side == "left" else length
            chunk = text[max(start, 0) : start + _CHUNK_CHARACTERS]
            tokens += len(await self._ids(MarkedText(chunk), False)) - slack
            length += len(chunk)
            if length > (kept.tokens + 8) * self.tokenizer.longest_token:
                break
        return length

    async def _ids(self, marked: MarkedText, add_special_tokens: bool) -> list[int]:
        if len(marked.text) > _INLINE_CHARACTERS or marked.plain:
            return await asyncio.to_thread(self.spellings.encode, marked, add_special_tokens)
        return self.tokenizer.encode(marked.text, add_special_tokens)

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
