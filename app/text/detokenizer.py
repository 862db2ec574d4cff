"""Turns tokens into text one at a time, without splitting a character."""

from codecs import utf_8_decode

from .tokenizer import Tokenizer


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, skipped: frozenset[int], starts_text: bool) -> None:
        """`starts_text` is false when the tokens continue other text, and so keep a first space."""
        self._pieces = tokenizer.pieces
        self._skipped = skipped
        self._starts_text = starts_text
        self._begun = b""  # the start of a character

    def add(self, token: int) -> str:
        if token in self._skipped:
            return ""
        if self._starts_text:
            self._starts_text = False
            return self._decode(self._pieces.at_start(token))
        return self._decode(self._pieces[token])

    def add_all(self, tokens: list[int]) -> str:
        if self._starts_text or not self._skipped.isdisjoint(tokens):
            return "".join(map(self.add, tokens))
        return self._decode(b"".join(map(self._pieces.__getitem__, tokens)))

    def flush(self) -> str:
        """A character that was cut short becomes U+FFFD."""
        return self._decode(b"", final=True)

    def _decode(self, more: bytes, final: bool = False) -> str:
        data = self._begun + more
        text, used = utf_8_decode(data, "replace", final)
        self._begun = data[used:]
        return text
