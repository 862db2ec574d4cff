"""Compiles constraints against the model's vocabulary, off the event loop."""

import asyncio
import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from llguidance import LLTokenizer, TokenizerWrapper

from ..errors import RequestError
from ..text import sandbox
from ..text.constraints import Constraint, check_size
from ..text.matchers import NO_FORCING, new_matcher, try_out
from ..text.tokenizer import Tokenizer
from .lexer import SharedLexer

_MAX_COMPILE_SECONDS = 6  # and then the sandbox's last call may still run
_CACHED_GRAMMARS = 64
_CACHED_WEIGHT = 2.0  # see SharedLexer.weight


@dataclass(frozen=True)
class Grammar:
    lexer: SharedLexer
    end_id: int  # allowed wherever the text may end; not one of the model's tokens
    leads_with_space: bool  # the one that SentencePiece puts before a text, and decoding drops
    param: str


class _Vocabulary:
    """What llguidance needs of a tokenizer. Its bytes are the detokenizer's, so the two agree."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, eos_ids: frozenset[int]) -> None:
        self.eos_token_id = tokenizer.size
        self.tokens = [*map(tokenizer.pieces.__getitem__, range(tokenizer.size)), b"<end>"]
        special = tokenizer.special_ids | eos_ids | {self.eos_token_id}
        self.special_token_ids = [token for token in special if token <= tokenizer.size]

    def __call__(self, text: bytes) -> list[int]:
        return []  # only forced text is ever tokenized


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, eos_ids: frozenset[int]) -> None:
        """Takes up to a second and holds the GIL, so make it before serving."""
        self._vocabulary = LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer, eos_ids)))
        first = tokenizer.encode("a", add_special_tokens=False)[:1]
        self._drops_space = any(tokenizer.pieces.at_start(t) != tokenizer.pieces[t] for t in first)
        # Threads of its own, so that slow grammars never keep a prompt from being tokenized.
        self._threads = ThreadPoolExecutor(4, "tailrace-grammar")
        self._lexers: dict[str, SharedLexer] = {}  # by source, the least recently used first
        self._lock = threading.Lock()

    async def compile(self, constraint: Constraint, starts_text: bool) -> Grammar:
        return await asyncio.get_running_loop().run_in_executor(
            self._threads, self._compile, constraint, starts_text and self._drops_space
        )

    def _compile(self, constraint: Constraint, space: bool) -> Grammar:
        lead = '" " ' if space else ""
        try:
            with sandbox.time_limit(_MAX_COMPILE_SECONDS):
                output = constraint.write()
                lexer = self._lexer(f"{NO_FORCING}start: {lead}output\noutput: {output}")
        except ValueError as error:
            message = f"{constraint.param} cannot be enforced: {error}."
            raise RequestError(message, constraint.param) from None
        return Grammar(lexer, self._vocabulary.eos_token, space, constraint.param)

    def _lexer(self, source: str) -> SharedLexer:
        lexer = self._lexers.get(source)
        if lexer is None or not lexer.is_usable:
            check_size(source.encode())
            sandbox.call(try_out, source)
            build = functools.partial(new_matcher, self._vocabulary, source)
            lexer = SharedLexer(build, self._threads)
        with self._lock:
            lexers = self._lexers
            lexers.pop(source, None)
            while len(lexers) >= _CACHED_GRAMMARS or (
                sum(other.weight for other in lexers.values()) > _CACHED_WEIGHT
            ):
                del lexers[next(iter(lexers))]
            lexers[source] = lexer
        return lexer
