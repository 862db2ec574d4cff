"""Keeps a special token's spelling as text, in the parts of a prompt that users wrote."""

import re
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import msgspec
import tokenizers

from ..errors import RequestError
from .tokenizer import Tokenizer

MAX_SPELLINGS = 2**18
_CHARACTERS_AT_ONCE = 2**18  # a search holds the GIL


@dataclass(frozen=True)
class MarkedText:
    text: str
    plain: tuple[tuple[int, int], ...] = ()  # the spans in which no special token may be found

    def cut(self, start: int, end: int) -> "MarkedText":
        spans = ((a - start, b - start) for a, b in self.plain if start <= a and b <= end)
        return MarkedText(self.text[start:end], tuple(spans))


class Spellings:
    """A tokenizer's special tokens, as text."""

    def __init__(self, tokenizer: Tokenizer, reserved: Iterable[int] = ()) -> None:
        """No message's text may become a `reserved` special token, whoever wrote it."""
        self._tokenizer = tokenizer
        self.reserved = {self.spell(token): token for token in reserved}
        self._ids = {self.spell(token): token for token in tokenizer.special_ids}
        self._longest = max(map(len, self._ids), default=0)
        self._pattern = re.compile(_alternatives(self._ids) or "(?!)")
        self._nonce = secrets.token_hex(8)

    def replace(self, text: str, stand_in: str) -> tuple[str, int]:
        """Put `stand_in`, filled with the token's id, for each spelling. Also counts them."""
        parts, at = list[str](), 0
        for found in self._find(text):
            parts += text[at : found.start()], stand_in.format(self._ids[found[0]])
            at = found.end()
            if len(parts) > 2 * MAX_SPELLINGS:
                raise _too_many()
        return "".join([*parts, text[at:]]), len(parts) // 2

    def occur_in(self, text: str) -> bool:
        short = len(text) <= _CHARACTERS_AT_ONCE
        return bool(self._pattern.search(text)) if short else any(self._find(text))

    def spell(self, token: int) -> str:
        return str(self._tokenizer.backend.id_to_token(token))

    def encode(self, marked: MarkedText, add_special_tokens: bool) -> list[int]:
        """The whole text is encoded at once, so that merges and first spaces come out as usual."""
        if not marked.plain:
            return self._tokenizer.encode(marked.text, add_special_tokens)
        parts, at = list[str](), 0
        for start, end in (*marked.plain, (len(marked.text), len(marked.text))):
            parts += self.replace(marked.text[at:start], self._alias)[0], marked.text[start:end]
            at = end
        text, (backend, real_ids) = "".join(parts), self._aliased
        (encoding,) = backend.encode_batch([text], False, False)
        ids: list[int] = []
        for index, token in enumerate(encoding.ids):
            # SentencePiece's vocabularies hold special tokens as ordinary pieces too.
            if token not in real_ids and token in self._tokenizer.special_ids:
                start, end = encoding.token_to_chars(index) or (0, 0)
                if len(spelling := self.spell(token)) > 1 and spelling in text[start:end]:
                    ids += (
                        t.id for character in spelling for t in backend.model.tokenize(character)
                    )
                    continue
            ids.append(real_ids.get(token, token))
        return self._framed(ids) if add_special_tokens else ids

    @property
    def _alias(self) -> str:
        return f"<{self._nonce}x{{}}>"

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A tokenizer that knows special tokens only by secret names, and their real ids."""
        real = self._tokenizer.backend
        backend = tokenizers.Tokenizer(real.model)  # shared, not copied
        backend.normalizer, backend.pre_tokenizer = real.normalizer, real.pre_tokenizer
        added = real.get_added_tokens_decoder()
        for token in self._tokenizer.special_ids:
            renamed = added.setdefault(token, tokenizers.AddedToken(normalized=False))
            renamed.content, renamed.special = self._alias.format(token), False
        backend.add_tokens(list(added.values()))
        new_ids = {new.content: token for token, new in backend.get_added_tokens_decoder().items()}
        return backend, {new_ids[new.content]: token for token, new in added.items()}

    def _framed(self, ids: list[int]) -> list[int]:
        """With the tokens that the tokenizer adds around a text, but no second BOS."""
        lead, trail = self._tokenizer.frame
        return [*([] if ids[: len(lead)] == lead else lead), *ids, *trail]

    def _find(self, text: str) -> Iterator[re.Match[str]]:
        at = 0
        while at < len(text):
            end = at + _CHARACTERS_AT_ONCE
            found = self._pattern.search(text, at, end + self._longest)
            if found and found.start() < end:
                yield found
                end = found.end()
            at = end


class Shield:
    """Carries spellings through a template as plain words, to learn where they end up."""

    def __init__(self, spellings: Spellings) -> None:
        self._spellings, self._count = spellings, 0
        self._nonce = f"x{secrets.token_hex(8)}x"

    def hide(self, text: str) -> str:
        if not self._spellings.occur_in(text):
            return text
        hidden, count = self._spellings.replace(text, self._nonce + "{}x")
        self._add(count)
        return hidden

    def hide_reserved(self, text: str) -> str:
        for spelling, token in self._spellings.reserved.items():
            if count := text.count(spelling):
                self._add(count)
                text = text.replace(spelling, f"{self._nonce}{token}x")
        return text

    def _add(self, count: int) -> None:
        self._count += count
        if self._count > MAX_SPELLINGS:
            raise _too_many()

    def hide_in(self, value: Any) -> Any:
        """In every string and key of a JSON value. Most have none, which one search shows."""
        written = msgspec.json.encode(value).decode()
        if "\\" in written:  # Gemma has a special token with a quote in it
            written = written.replace('\\"', '"')
        return self._hide_all(value) if self._spellings.occur_in(written) else value

    def _hide_all(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.hide(key): self._hide_all(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._hide_all, value))
        return self.hide(value) if isinstance(value, str) else value

    def reveal(self, text: str) -> MarkedText:
        if not self._count:
            return MarkedText(text)
        first, *others = text.split(self._nonce)
        parts, spans, at = [first], [], len(first)
        for other in others:
            token, _, rest = other.partition("x")
            spelling = self._spellings.spell(int(token))
            parts += spelling, rest
            spans.append((at, at + len(spelling)))
            at += len(spelling) + len(rest)
        return MarkedText("".join(parts), tuple(spans))


def _alternatives(words: Iterable[str]) -> str:
    """A pattern shaped as a trie, since some models have thousands of special tokens."""
    branches = []
    for first, group in groupby(sorted(words, reverse=True), lambda word: word[:1]):
        rests = [word[1:] for word in group]
        rest = re.escape(rests[0]) if len(rests) == 1 else f"(?:{_alternatives(rests)})"
        branches.append(re.escape(first) + rest)
    return "|".join(branches)


def _too_many() -> RequestError:
    return RequestError(
        f"A conversation may spell out special tokens {MAX_SPELLINGS:,} times.", "messages"
    )
