"""Compiles constraints against the model's vocabulary, off the event loop."""

import asyncio
import functools
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from ..errors import RequestError
from ..text.constraints import Constraint, check_size
from ..text.tokenizer import Tokenizer

MAX_COMPILE_SECONDS = 10
_CACHED_GRAMMARS = 64
_LIMITS = LLParserLimits(verbose_errors=False)
# Looking ahead for forced text has no bound: /(a{9999}){9999}/ would stall every stream.
_HEADER = '%llguidance {"no_forcing": true}\nstart: '

# A large grammar can overflow the compiler's stack or occupy it for minutes, so it is first tried
# in a process that can be lost. The small stack there leaves a margin here.
_SAFE_BYTES = 2**13
_TRIAL = f"""
import signal, sys, threading, llguidance
signal.signal(signal.SIGINT, signal.SIG_DFL)
signal.alarm({MAX_COMPILE_SECONDS})
threading.stack_size(2**21)
arguments = llguidance.LLTokenizer("byte"), sys.stdin.buffer.read().decode()
threading.Thread(target=llguidance.LLMatcher, args=arguments).start()
"""


@dataclass(frozen=True)
class Grammar:
    start: LLMatcher  # never advanced: each sequence takes a copy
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
        self._matcher = functools.lru_cache(_CACHED_GRAMMARS)(self._build_matcher)

    async def compile(self, constraint: Constraint, starts_text: bool) -> Grammar:
        return await asyncio.get_running_loop().run_in_executor(
            self._threads, self._compile, constraint, starts_text and self._drops_space
        )

    def _compile(self, constraint: Constraint, space: bool) -> Grammar:
        lead = '" " ' if space else ""
        try:
            matcher = self._matcher(f"{_HEADER}{lead}output\noutput: {constraint.write()}")
        except ValueError as error:
            message = f"{constraint.param} cannot be enforced: {error}."
            raise RequestError(message, constraint.param) from None
        return Grammar(matcher, self._vocabulary.eos_token, space, constraint.param)

    def _build_matcher(self, source: str) -> LLMatcher:
        encoded = source.encode()
        check_size(encoded)
        if len(encoded) > _SAFE_BYTES and not _survives_trial(encoded):
            raise ValueError("it is too complex to compile")
        matcher = LLMatcher(self._vocabulary, source, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # finds a grammar that allows nothing, and warms the lexer
        if matcher.is_error():
            raise ValueError(describe_failure(matcher))
        return matcher


def _survives_trial(source: bytes) -> bool:
    command = [sys.executable, "-P", "-c", _TRIAL]
    source = re.sub(rb"<\[\d+\]>", b"<[0]>", source)  # its vocabulary has only bytes
    return subprocess.run(command, input=source, capture_output=True).returncode >= 0


def describe_failure(matcher: LLMatcher) -> str:
    """The cause alone, without the listing of a grammar that the client never saw."""
    first, *rest = matcher.get_error().splitlines()
    if first.startswith("NoExtension"):
        return "none of this model's tokens can continue it"
    if first.startswith("at "):
        first = first.partition(": ")[2]
    causes = [line.removeprefix("error: ") for line in rest if line.startswith("error: ")]
    return (f"invalid regex: {causes[0]}" if causes else first)[:240].rstrip(".")
