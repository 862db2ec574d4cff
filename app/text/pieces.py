"""The bytes that each token stands for, in the middle of a text."""

import json
import re

import tokenizers

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell a printable byte as itself, and the others from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(0x100)) - set(printable))
    return {chr(byte): byte for byte in printable} | {
        chr(0x100 + index): byte for index, byte in enumerate(others)
    }


_BYTE_OF = _byte_alphabet()


class Pieces(dict[int, bytes]):
    """Filled on first use, so that detokenizing is one lookup a token."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend, self._decoder = backend, backend.decoder
        decoder = json.loads(self._decoder.__getstate__()) if self._decoder else {}
        kinds = {step.get("type") for step in decoder.get("decoders", [decoder])}
        self._byte_level, self._byte_fallback = "ByteLevel" in kinds, "ByteFallback" in kinds

    def __missing__(self, token_id: int) -> bytes:
        self[token_id] = piece = self._spell(self._backend.id_to_token(token_id) or "")
        return piece

    def at_start(self, token_id: int) -> bytes:
        """As the first token of a text, where SentencePiece drops the space that it put there."""
        piece = self[token_id]
        if piece.startswith(b" ") and not self._backend.decode([token_id], False).startswith(" "):
            return piece[1:]
        return piece

    def label(self, token_id: int) -> str:
        """For logprobs. Part of a character is shown as OpenAI shows it."""
        try:
            return self[token_id].decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self[token_id])

    def _spell(self, token: str) -> bytes:
        if self._byte_level:
            try:
                return bytes(map(_BYTE_OF.__getitem__, token))
            except KeyError:
                return token.encode()
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        # Between two letters, none of the decoder's rules for a text's edges apply.
        join = self._decoder.decode if self._decoder else " ".join
        separator = join(["a", "a"])[1:-1]
        return str(join(["a", token, "a"]))[1:-1].removesuffix(separator).encode()
