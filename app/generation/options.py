"""What a request asks for, whichever route it came by."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b

from ..text.stops import StopScanner
from ..text.tokenizer import Tokenizer
from .bans import Bans
from .grammar import Grammar
from .thoughts import AnswerStops, Thoughts

MAX_CHOICES = 1024
MAX_STOP_STRINGS = 64
MAX_BAD_WORDS = 256


@dataclass(frozen=True, kw_only=True)
class Options:
    """A route checks each value's own range. None takes the checkpoint's default."""

    model: str | None = None  # a name that `Service.check_model` has passed
    max_tokens: int | None = None
    fallback_max_tokens: int | None = None  # the route's default; None fills the context
    min_tokens: int = 0
    n: int = 1
    best_of: int | None = None
    seed: int | None = None

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] = ()
    bans: Bans | None = None  # the checkpoint's

    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    markers: Sequence[str] = ()  # special tokens that are kept even so, for the route to parse
    grammar: Grammar | None = None
    thoughts: Thoughts | None = None

    logprobs: int | None = None  # how many alternatives to list beside each token's own
    prompt_logprobs: bool = False
    cache_salt: str = ""

    @property
    def candidates(self) -> int:
        """Sequences to run for each prompt."""
        return self.best_of or self.n

    @property
    def limits_tokens(self) -> bool:
        """In other ways than by a grammar."""
        has_budget = self.thoughts is not None and self.thoughts.budget is not None
        return has_budget or self.allowed_token_ids is not None or bool(self.bad_words or self.bans)

    def stop_scanner(self) -> StopScanner | None:
        """For one choice."""
        if not self.stop:
            return None
        if not self.thoughts:
            return StopScanner(self.stop, self.include_stop_str_in_output)
        return AnswerStops(self.stop, self.include_stop_str_in_output, self.thoughts.new_tracker())

    def skipped_ids(self, tokenizer: Tokenizer) -> frozenset[int]:
        if not self.skip_special_tokens:
            return frozenset()
        kept = tokenizer.ids_of(self.markers) & tokenizer.special_ids
        return tokenizer.special_ids - kept if kept else tokenizer.special_ids


def noise_key(seed: int, sample: int) -> int:
    return int.from_bytes(blake2b(f"{seed}:{sample}".encode(), digest_size=8).digest())
