"""The checkpoint's tokenizer, read without transformers, which takes seconds to import."""

import subprocess
import sys
import tempfile
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from ..errors import StartupError
from ..loading.files import read_json
from .pieces import Pieces

_SPECIAL_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "mask_token")
_INFILL_MARKERS = (  # before the prefix, before the suffix, before the middle
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
)
_CONVERT = (
    "import sys; from transformers import AutoTokenizer; "
    "AutoTokenizer.from_pretrained(sys.argv[1], trust_remote_code=sys.argv[3] == 'True')"
    ".save_pretrained(sys.argv[2])"
)


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
        backend.no_truncation()
        backend.no_padding()
        if str(config.get("tokenizer_class")).startswith("T5Tokenizer") and backend.pre_tokenizer:
            # As SentencePiece and transformers do. Some files make a token of a trailing space.
            steps = [tokenizers.pre_tokenizers.WhitespaceSplit(), backend.pre_tokenizer]
            backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)
        self.backend, self.config = backend, config
        named = {role: config[role] for role in _SPECIAL_ROLES if config.get(role)}
        self.special_tokens: dict[str, str] = {
            role: token["content"] if isinstance(token, dict) else token
            for role, token in named.items()
        }
        added = backend.get_added_tokens_decoder()
        self.special_ids = self.ids_of(self.special_tokens.values()) | {
            token_id for token_id, token in added.items() if token.special
        }
        vocabulary = backend.get_vocab()
        self.size: int = max(vocabulary.values()) + 1
        self.longest_token: int = max(map(len, vocabulary))
        self.pieces = Pieces(backend)

    @classmethod
    def load(cls, folder: Path, trust_remote_code: bool = False) -> "Tokenizer":
        if (folder / "tokenizer.json").exists():
            return cls._read(folder)
        with tempfile.TemporaryDirectory() as converted:
            command = [
                sys.executable,
                "-P",
                "-c",
                _CONVERT,
                str(folder),
                converted,
                str(trust_remote_code),
            ]
            done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
            if Path(converted, "tokenizer.json").exists():
                tokenizer = cls._read(Path(converted))
                # With no files at all, transformers makes up a tokenizer of special tokens.
                if tokenizer.size > len(tokenizer.special_ids) + 1:
                    return tokenizer
        cause = done.stderr.strip().splitlines()[-1] if done.returncode else "none was found"
        raise StartupError(
            f"{folder} has no tokenizer.json and no other usable tokenizer ({cause}); "
            "copy the model's tokenizer files into it."
        )

    @classmethod
    def _read(cls, folder: Path) -> "Tokenizer":
        path = folder / "tokenizer.json"
        try:
            backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing more specific
            raise StartupError(f"Cannot read {path}: {error}.") from None
        config = read_json(folder / "special_tokens_map.json", optional=True)
        return cls(backend, config | read_json(folder / "tokenizer_config.json", optional=True))

    def role_id(self, role: str) -> int | None:
        """The id of the token in a role such as `eos_token`."""
        token = self.special_tokens.get(role)
        return None if token is None else self.backend.token_to_id(token)

    def ids_of(self, tokens: Iterable[str]) -> frozenset[int]:
        """The ids of those that are in the vocabulary."""
        return frozenset(i for i in map(self.backend.token_to_id, tokens) if i is not None)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # The batch call releases the GIL, so a long text can be encoded on a thread.
        ids: list[int] = self.backend.encode_batch_fast([text], False, add_special_tokens)[0].ids
        lead = self._added_in_front if add_special_tokens else []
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

    def decode(self, ids: list[int], skip_special_tokens: bool = False) -> str:
        kept = (
            [token for token in ids if token not in self.special_ids]
            if skip_special_tokens
            else ids
        )
        text: str = self.backend.decode(kept, skip_special_tokens=False)
        return text

    @cached_property
    def infill_markers(self) -> tuple[str, str, str] | None:
        added = {token.content for token in self.backend.get_added_tokens_decoder().values()}
        return next((markers for markers in _INFILL_MARKERS if added.issuperset(markers)), None)

    @cached_property
    def _added_in_front(self) -> list[int]:
        probe = self.backend.encode("a")
        mask = probe.special_tokens_mask
        return list(probe.ids[: mask.index(0)]) if 0 in mask else []
