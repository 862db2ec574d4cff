"""The checkpoint's tokenizer: the same ids as transformers gives, without importing it."""

import logging
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Literal

import msgspec
import tokenizers

from ..errors import StartupError
from ..loading.files import read_json
from . import tokenizer_cache
from .pieces import Pieces

log = logging.getLogger(__name__)

_INFILL_MARKERS = (  # before the prefix, before the suffix, before the middle
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
)


class Tokenizer:
    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        special_tokens: dict[str, str],
        size: int | None = None,
        truncation_side: Literal["left", "right"] = "right",
        folder: Path | None = None,
        gives_token_types: bool = False,
    ) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.backend, self.truncation_side = backend, truncation_side
        self.gives_token_types = gives_token_types  # which tell a pair's two texts apart
        self.special_tokens = special_tokens  # by role, as templates get them
        self.config = read_json(folder / "tokenizer_config.json", optional=True) if folder else {}
        vocabulary = backend.get_vocab()
        self.size: int = size or max(vocabulary.values()) + 1
        added = backend.get_added_tokens_decoder()
        self.special_ids = self.ids_of(self.special_tokens.values()) | {
            token_id for token_id, token in added.items() if token.special
        }
        self.longest_token: int = max(map(len, vocabulary))
        self.pieces = Pieces(backend)
        self._folder = folder

    @classmethod
    def load(
        cls,
        folder: Path,
        trust_remote_code: bool = False,
        on_wait: Callable[[int], None] | None = None,
    ) -> "Tokenizer":
        """`on_wait` may get the likely `size` first, if the tokenizer has yet to be built."""
        built = tokenizer_cache.build(folder, trust_remote_code, on_wait)
        if built.warning:
            log.warning("%s", built.warning)
        backend = tokenizers.Tokenizer.from_str(built.backend)
        backend.encode_special_tokens = built.split_special_tokens
        tokenizer = cls(
            backend,
            built.special_tokens,
            built.size,
            built.truncation_side,
            folder,
            built.gives_token_types,
        )
        # With no files at all, transformers makes up a tokenizer of special tokens.
        if tokenizer.size <= len(tokenizer.special_ids) + 1:
            raise tokenizer_cache.unusable(folder, "it has no vocabulary")
        return tokenizer

    @cached_property
    def chat_templates(self) -> dict[str, str]:
        """By name. As in transformers, Jinja files come before the configuration."""
        if not (folder := self._folder):
            return {}
        files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
        if (default := folder / "chat_template.jinja").exists():
            files = {"default": default} | files
        try:
            if files:
                return {name: path.read_text("utf-8-sig") for name, path in files.items()}
            found = self.config.get("chat_template")
            if found is None:  # where a processor keeps it
                found = read_json(folder / "chat_template.json", optional=True).get("chat_template")
            if isinstance(found, list):
                found = {entry["name"]: entry["template"] for entry in found}
            named = {"default": found} if isinstance(found, str) else found or {}
            return msgspec.convert(named, dict[str, str])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise StartupError(f"Cannot read the chat template in {folder}: {error}.") from None

    @cached_property
    def processor_template(self) -> str | None:
        """The one that transformers takes for images, if it is not among `chat_templates`."""
        if not self._folder or (self._folder / "chat_template.jinja").exists():
            return None
        found = read_json(self._folder / "chat_template.json", optional=True).get("chat_template")
        return found if isinstance(found, str) else None

    def vocabulary(self) -> dict[str, int]:
        """The tokens that the model knows. The tokenizer's class may have appended others."""
        return {token: i for token, i in self.backend.get_vocab().items() if i < self.size}

    def role_id(self, role: str) -> int | None:
        """The id of the token in a role such as `eos_token`."""
        token = self.special_tokens.get(role)
        token_id = None if token is None else self.backend.token_to_id(token)
        return token_id if token_id is not None and token_id < self.size else None

    def ids_of(self, tokens: Iterable[str]) -> frozenset[int]:
        """The ids of those that are in the vocabulary."""
        return frozenset(i for i in map(self.backend.token_to_id, tokens) if i is not None)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # The batch call releases the GIL, so a long text can be encoded on a thread.
        ids: list[int] = self.backend.encode_batch_fast([text], False, add_special_tokens)[0].ids
        lead = self.frame[0] if add_special_tokens else []
        if lead and ids[len(lead) : 2 * len(lead)] == lead:
            del ids[: len(lead)]  # the text had written its own BOS
        return ids

    def starts(self, text: str, ids: list[int], add_special_tokens: bool) -> list[int] | None:
        """Where in the text each id starts, or None if they are not what `encode` makes of it."""
        (encoding,) = self.backend.encode_batch([text], False, add_special_tokens)
        if encoding.ids[-len(ids) :] != ids:
            return None
        starts, reached = [], 0
        for start, end in encoding.offsets[-len(ids) :]:
            # A token that the tokenizer added has no span, and a span may omit its first spaces.
            starts.append(min(start, reached) if end else reached)
            reached = max(reached, end)
        return starts

    def decode(self, ids: list[int]) -> str:
        """With its special tokens. The batch call releases the GIL."""
        return str(self.backend.decode_batch([ids], skip_special_tokens=False)[0])

    @cached_property
    def infill_markers(self) -> tuple[str, str, str] | None:
        added = {token.content for token in self.backend.get_added_tokens_decoder().values()}
        return next((markers for markers in _INFILL_MARKERS if added.issuperset(markers)), None)

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer adds before a text, and after it."""
        probe = self.backend.encode("a")
        own = [at for at, added in enumerate(probe.special_tokens_mask) if not added]
        return (probe.ids[: own[0]], probe.ids[own[-1] + 1 :]) if own else ([], [])
