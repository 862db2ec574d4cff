"""Turns tokens into text one at a time, without splitting a character."""

import codecs

from .tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, skipped: frozenset[int], starts_text: bool) -> None:
        """`starts_text` is false when the tokens continue other text, and so keep a first space."""
        self._pieces = tokenizer.pieces
        self._skipped = skipped
        self._starts_text = starts_text
        self._utf8 = _Utf8Decoder(errors="replace")

    def add(self, token: int) -> str:
        if token in self._skipped:
            return ""
        if self._starts_text:
            self._starts_text = False
            return self._utf8.decode(self._pieces.at_start(token))
        return self._utf8.decode(self._pieces[token])

    def add_all(self, tokens: list[int]) -> str:
        if self._starts_text or not self._skipped.isdisjoint(tokens):
            return "".join(map(self.add, tokens))
        return self._utf8.decode(b"".join(map(self._pieces.__getitem__, tokens)))

    def flush(self) -> str:
        """A character that was cut short becomes U+FFFD."""
        return self._utf8.decode(b"", final=True)
