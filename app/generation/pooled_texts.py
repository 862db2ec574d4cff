"""Turns texts, or pairs of them, into the ids that sentence-transformers would give the model."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tokenizers import normalizers

from ..errors import RequestError, excerpt
from ..loading.pooling import PoolingConfig
from ..text.tokenizer import Tokenizer
from .prompts import PromptEncoder, Truncation, check_ids, too_long

_INLINE_CHARACTERS = 1024
_BATCH_CHARACTERS = 2**17  # tokenized at once, so that a text that is too long is found soon


class PooledText(NamedTuple):
    token_ids: list[int]
    split: int = 0  # see Admission


@dataclass(frozen=True)
class TextOptions:
    param: str  # the field to blame
    prompt: str = ""
    truncate: int | None = None  # to so many tokens, the special ones included
    side: Literal["left", "right"] = "right"
    add_special_tokens: bool = True
    max_own_tokens: int | None = None  # cuts a text before anything is added to it


class _Frame(NamedTuple):
    """The special tokens around a text, or around two."""

    before: list[int]
    between: list[int]
    after: list[int]
    second_type_at: int | None = None  # counted from the end of the first text

    @classmethod
    def of(cls, tokenizer: Tokenizer, is_pair: bool) -> "_Frame":
        framed = tokenizer.backend.encode("a", "b" if is_pair else None)
        ids, added = framed.ids, framed.special_tokens_mask
        start, end = added.index(0), len(ids) - added[::-1].index(0)
        if not is_pair:
            return cls(ids[:start], [], ids[end:])
        first_end = start + len(tokenizer.encode("a", add_special_tokens=False))
        typed = tokenizer.gives_token_types and 1 in framed.type_ids
        second_type_at = framed.type_ids.index(1) - first_end if typed else None
        return cls(
            ids[:start], ids[first_end : added.index(0, first_end)], ids[end:], second_type_at
        )

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


class PooledTexts:
    def __init__(
        self, config: PoolingConfig, prompts: PromptEncoder, vocab_size: int, max_len: int
    ) -> None:
        self._config, self._prompts, self._tokenizer = config, prompts, prompts.tokenizer
        self._vocab_size, self._max_len = vocab_size, max_len
        if config.lowercase:
            backend = self._tokenizer.backend
            steps = filter(None, [normalizers.Lowercase(), backend.normalizer])
            backend.normalizer = normalizers.Sequence(list(steps))
        self._single = _Frame.of(self._tokenizer, is_pair=False)
        self._pair = _Frame.of(self._tokenizer, is_pair=True) if config.is_cross_encoder else None

    async def texts(self, texts: Sequence[str], options: TextOptions) -> AsyncIterator[PooledText]:
        frame = self._single if options.add_special_tokens else _Frame([], [], [])
        room, skipped = self._room(frame, options), 0
        if options.prompt and not self._config.pools_prompt:
            skipped = len(frame.before + self._tokenizer.encode(options.prompt, False))
        async for index, own in self._tokenize(texts, options):
            kept = own if options.truncate is None else _cut(own, room, options.side)
            ids = self._checked(frame.before + kept + frame.after, index, options)
            yield PooledText(ids, min(skipped, len(ids) - 1))

    async def ids(
        self, texts: Sequence[list[int]], options: TextOptions
    ) -> AsyncIterator[PooledText]:
        """Nothing is added to them."""
        room = self._room(_Frame([], [], []), options)
        for index, ids in enumerate(texts):
            kept = ids if options.truncate is None else _cut(ids, room, options.side)
            yield PooledText(self._checked(kept, index, options))

    async def pairs(
        self, firsts: Sequence[str], seconds: Sequence[str], first: TextOptions, second: TextOptions
    ) -> AsyncIterator[PooledText]:
        """One first text may go with all the second ones."""
        frame, config = self._pair, self._config
        assert frame
        room = self._room(frame, second)
        queries = [ids async for _, ids in self._tokenize(firsts, first)]
        async for index, document in self._tokenize(seconds, second):
            query = queries[index % len(queries)]
            if second.truncate is not None:
                lengths = _share(room, len(query), len(document))
                query = _cut(query, lengths[0], second.side)
                document = _cut(document, lengths[1], second.side)
            ids = frame.before + query + frame.between + document + frame.after
            # A decoder's classifier reads the last token that is not padding.
            while not config.is_encoder and ids[1:] and ids[-1] == config.padding_id:
                ids.pop()
            at = frame.second_type_at
            split = 0 if at is None else len(frame.before) + len(query) + at
            yield PooledText(self._checked(ids, index, second), split)

    def _room(self, frame: _Frame, options: TextOptions) -> int:
        length, param = options.truncate or self._max_len, "truncate_prompt_tokens"
        if length > self._max_len:
            raise too_long(f"{param} is {excerpt(length)}", self._max_len, param)
        if options.truncate and length <= frame.size:
            raise RequestError(f"{param} must exceed the {frame.size} special tokens.", param)
        return length - frame.size

    async def _tokenize(
        self, texts: Sequence[str], options: TextOptions
    ) -> AsyncIterator[tuple[int, list[int]]]:
        """Without special tokens. Of a huge text, only a part that is longer than the context."""
        encode, enough = self._tokenizer.backend.encode_batch_fast, self._max_len
        batch, characters = list[str](), 0
        for index, text in enumerate(texts):
            text = options.prompt + text
            side = "right" if options.max_own_tokens else options.side
            if (needed := await self._prompts.enough_for(Truncation(enough, side), text)) < len(
                text
            ):
                if options.truncate is None and (options.max_own_tokens or enough) >= enough:
                    raise self._too_long(index, f"{len(text):,} characters", options)
                text = text[-needed:] if side == "left" else text[:needed]
            batch.append(text)
            characters += len(text) + 1
            if characters < _BATCH_CHARACTERS and index + 1 < len(texts):
                continue
            if characters > _INLINE_CHARACTERS:
                encoded = await asyncio.to_thread(encode, batch, False, False)
            else:
                encoded = encode(batch, False, False)
            for at, encoding in enumerate(encoded, index + 1 - len(batch)):
                yield at, encoding.ids[: options.max_own_tokens]
            batch, characters = [], 0

    def _checked(self, ids: list[int], index: int, options: TextOptions) -> list[int]:
        if not ids:
            raise RequestError(f"{options.param}[{index}] is empty.", options.param)
        if len(ids) > self._max_len:
            raise self._too_long(index, str(len(ids)), options)
        check_ids(ids, self._vocab_size, options.param)
        return ids

    def _too_long(self, index: int, length: str, options: TextOptions) -> RequestError:
        detail = f"{options.param}[{index}] comes to {length}"
        cure = "shorten it, or set truncate_prompt_tokens to -1"
        return too_long(f"{detail}; {cure}", self._max_len, options.param)


def _cut(ids: list[int], length: int, side: str) -> list[int]:
    return ids[max(len(ids) - length, 0) :] if side == "left" else ids[:length]


def _share(room: int, first: int, second: int) -> tuple[int, int]:
    """The longer text is cut first, as in transformers."""
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)
