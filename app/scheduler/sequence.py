"""One stream of tokens, with everything needed to compute it again from nothing."""

from dataclasses import dataclass, field

from ..kv_cache.manager import BlockTable
from ..protocol import NO_ADAPTER, Image, Logprobs, Sampling
from .acceptance import Acceptance
from .ngram import NgramIndex

NOT_RUNNING = -1


@dataclass(slots=True, eq=False)
class Sequence:
    tokens: list[int]  # the prompt (copied on admission), then the confirmed output
    max_tokens: int  # with 0, the prompt runs and the token it samples is thrown away
    sampling: Sampling = field(default_factory=Sampling)
    table: BlockTable = field(default_factory=BlockTable)
    prompt_logprobs: list[Logprobs] | None = None  # from the second token on; None if unwanted
    constrained: bool = False  # each token needs a mask
    source: list[int] = field(default_factory=list)  # an encoder's input; `tokens` is the decoder's
    whole: bool = False  # its prompt is never cut into chunks
    split: int = 0  # see Admission
    adapter: int = NO_ADAPTER
    images: list[Image] = field(default_factory=list)  # in the order of the prompt

    prompt_len: int = field(init=False)
    final_len: int = field(init=False)
    priority: tuple[int, int] = 0, 0  # the lowest is served first
    seq_index: int = NOT_RUNNING  # its place in the workers' tables
    computed: int = 0  # tokens in the cache once the steps in flight have run
    next_image: int = 0  # the first whose tokens are not all cached, and whose pixels are unsent
    pending: int = 0  # tokens that steps in flight will sample
    fast_decode_until: int = 0  # below this length, a step has only to decode one token of it
    unverified_drafts: int = 0  # in flight; each that is accepted adds to `computed` and `pending`
    acceptance: Acceptance | None = None  # from its first drafts on
    ngrams: NgramIndex | None = None
    cached_tokens: int | None = None  # of the prompt, at the first admission
    vector: bytes = b""  # from a pooling model
    finished: bool = False

    def __post_init__(self) -> None:
        self.prompt_len = len(self.tokens)
        self.final_len = self.prompt_len + max(self.max_tokens, 1)
        self.table.images = self.images
        if self.adapter != NO_ADAPTER:  # a request's own salt is UTF-8, which has no such byte
            self.table.salt = b"\xff%d:%b" % (self.adapter, self.table.salt)

    @property
    def lacks_prompt_logprobs(self) -> bool:
        known = self.prompt_logprobs
        return known is not None and len(known) < self.prompt_len - 1

    @property
    def reusable(self) -> int:
        """How many tokens may come from the cache: those whose logits nobody needs."""
        if self.prompt_logprobs is not None and self.lacks_prompt_logprobs:
            return len(self.prompt_logprobs)
        return len(self.tokens) - 1
