"""One stream of tokens, with everything needed to compute it again from nothing."""

from dataclasses import dataclass, field

from ..kv_cache.manager import BlockTable
from ..protocol import Logprobs, Sampling
from .acceptance import Acceptance
from .ngram import NgramIndex

NO_ROW = -1


@dataclass(slots=True, eq=False)
class Sequence:
    tokens: list[int]  # the prompt (copied on admission), then the confirmed output
    max_tokens: int  # with 0, the prompt runs and the token it samples is thrown away
    sampling: Sampling = field(default_factory=Sampling)
    table: BlockTable = field(default_factory=BlockTable)
    prompt_logprobs: list[Logprobs] | None = None  # from the second token on; None if unwanted
    constrained: bool = False  # each token needs a mask
    source: list[int] = field(default_factory=list)  # an encoder's input; `tokens` is the decoder's
    source_table: BlockTable = field(default_factory=BlockTable)

    prompt_len: int = field(init=False)
    final_len: int = field(init=False)
    row: int = NO_ROW
    computed: int = 0  # tokens in the cache once the steps in flight have run
    pending: int = 0  # tokens that steps in flight will sample
    routine_until: int = 0  # below this length, a step has only to decode one token of it
    unsettled: int = 0  # drafts in flight; each that is accepted adds to `computed` and `pending`
    acceptance: Acceptance | None = None  # from its first drafts on
    ngrams: NgramIndex | None = None
    cached_tokens: int | None = None  # of the prompt, at the first admission
    admitted_at: float = 0.0  # the monotonic clock at the first admission; set by the engine
    last_token_at: float = 0.0  # likewise, at the latest token
    # Up to this length, which is below the final one, the listener need not be told of a token
    # that ends nothing. It sets this itself, and then reads such tokens from `tokens`.
    quiet_until: int = 0
    finished: bool = False

    def __post_init__(self) -> None:
        self.prompt_len = len(self.tokens)
        self.final_len = self.prompt_len + max(self.max_tokens, 1)

    @property
    def needs_scoring(self) -> bool:
        scored = self.prompt_logprobs
        return scored is not None and len(scored) < self.prompt_len - 1

    @property
    def reusable(self) -> int:
        """How many tokens may come from the cache: those whose logits nobody needs."""
        if self.prompt_logprobs is not None and self.needs_scoring:
            return len(self.prompt_logprobs)
        return len(self.tokens) - 1

    def add_prompt_logprobs(self, start: int, entries: list[Logprobs]) -> None:
        """Keep those not yet known; a preempted sequence scores some tokens twice."""
        assert self.prompt_logprobs is not None
        self.prompt_logprobs += entries[len(self.prompt_logprobs) - start :]
