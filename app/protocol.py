"""The messages between the front process and its workers, and their framing."""

import struct
from enum import Enum
from typing import Any, Literal

import msgspec

from .config import EngineSettings

MAX_TOP_LOGPROBS = 20
MAX_LISTED_TOKENS = 1024  # in a logit bias, and in stop ids
NO_TOKEN = -1  # sampled when the logits are not finite, or every token is banned
MAX_DRAFTS = 4  # for one sequence in one step
MAX_STEPS_IN_FLIGHT = 3  # one fewer unless steps are brief
NO_ADAPTER = -1
NCCL_ID_BYTES = 128
SLEEPING_PARTS = "weights", "kv_cache"
NGRAM, MTP = "ngram", "mtp"  # any other value of `speculate` names a draft model or a head


class ForkRequest(Enum):
    """The one byte of a message to the fork server."""

    WORKER = b"w"
    PRELOAD_KERNELS = b"k"


class Sampling(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a sequence picks its tokens. Every default switches its feature off."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    noise_key: int = 0  # 64 bits, from the seed and the sample index
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()  # end the sequence; banned until `min_tokens`
    logprobs: int | None = None  # how many alternatives to report beside each token's own


class Logprobs(msgspec.Struct, array_like=True, gc=False):
    """A token's logprob, and the likeliest tokens at its position."""

    chosen: float
    top_ids: list[int]
    top_values: list[float]
    rank: int = 0  # 1 for the likeliest token


class CacheGroup(msgspec.Struct, frozen=True):
    """Layers that keep the same thing: all tokens, the last `window`, an encoder's, or a state."""

    kind: Literal["full", "window", "cross", "state"]
    window: int = 0
    blocks: int = 0  # of a recurrent state, however long its sequence is


FULL_CACHE = (CacheGroup("full"),)

# A PPM file of RGB, resized for the tower. The front process may hold it on disk, as an object
# that has `len` and `bytes`. A worker gets bytes.
Pixels = Any


class Image(msgspec.Struct, array_like=True, frozen=True):
    """An image, or a tile of one, whose embeddings replace rows of a prompt's tokens."""

    start: int
    rows: int
    columns: int
    gap: int  # tokens of text between two rows
    digest: bytes  # of its size and pixels
    width: int
    height: int
    pixels: Pixels  # empty in an admission; see StepPlan
    bidirectional: bool = False  # its tokens see each other, so no chunk may end among them

    @property
    def end(self) -> int:
        return self.start + self.rows * (self.columns + self.gap) - self.gap


class Admission(msgspec.Struct, array_like=True):
    """A sequence's constants, sent once when it takes a place in the workers' tables."""

    seq_index: int
    tokens: list[int]
    prompt_len: int
    sampling: Sampling
    source: list[int] = []  # an encoder's input
    state: list[int] = []  # the blocks of its recurrent state
    split: int = 0  # of a pooled text: where a pair's second text starts, or a prefix ends
    adapter: int = NO_ADAPTER  # its number: those of `Start` count from 0
    adapter_index: int = NO_ADAPTER  # its place on the device, where it replaces any other
    images: list[Image] = []


class Drafts(msgspec.Struct, array_like=True):
    """Asks for up to `count` tokens to be drafted after a chunk, and verified with it."""

    count: int
    guess: list[int] = []  # how the text may go on from `guess_start`; empty for a draft model
    guess_start: int = 0

    def guessed(self, length: int) -> list[int]:
        """The drafts for a sequence that turns out to have `length` tokens."""
        return self.guess[length - self.guess_start :][: self.count]


class Verdict(msgspec.Struct, array_like=True):
    """Each accepted draft earns one more token, after the chunk's own."""

    drafted: int
    tokens: list[int]
    logprobs: list[Logprobs | None]


class Drafter(msgspec.Struct, frozen=True):
    """Where drafts come from, and what they cost, in plain steps."""

    is_model: bool  # otherwise the front process guesses
    max_tokens: int  # a step has drafts only within this many tokens
    max_position: int  # drafts lie below this position
    token_cost: float  # of verifying one
    wait_cost: float  # of the next step's wait for the verdict
    pass_cost: float  # of the draft model's pass, which gives every sequence one draft
    prefill_cost: float  # of each token that the draft model has to catch up on
    lookahead: int = 0  # a head's cache at a position depends on this many later tokens


class Start(msgspec.Struct, tag=True):
    folder: str
    settings: EngineSettings
    tokenizer_size: int
    rank: int
    rendezvous: str  # a file through which the ranks find each other
    adapters: dict[str, str] = {}  # their folders, by name
    findings: dict[str, list[int]] | None = (
        None  # those of the first workers, if these replace them
    )


class StepPlan(msgspec.Struct, tag=True):
    """Chunk i computes `counts[i]` tokens of sequence `seq_indices[i]`, from `starts[i]` on."""

    admissions: list[Admission] = []
    new_blocks: list[tuple[int, int, int, list[int]]] = []  # seq_index, group, table index, ids
    seq_indices: list[int] = []
    starts: list[int] = []
    counts: list[int] = []
    sampled: list[int] = []  # the chunks that end in a new token
    scored: list[int] = []  # the chunks whose prompt logprobs are wanted
    awaits_masks: bool = False  # sampling waits for a Masks message; the forward pass does not
    drafts: dict[int, Drafts] = {}  # by index into `sampled`
    after_drafts: list[int] = []  # the chunks that start later by the last step's accepted drafts
    reports_drafts: bool = False  # its masks depend on a model's drafts, and so wait for Proposed
    state_copies: list[tuple[list[int], list[int]]] = []  # blocks from and to; first, and in order
    pixels: dict[bytes, Pixels] = {}  # by digest, of the images that its chunks are first to reach


class Masks(msgspec.Struct, tag=True):
    """A bit for each allowed token, little-endian, by index into the plan's `sampled`.

    The mask that follows a chunk's nth draft is at its index plus n times the number sampled.
    """

    allowed: dict[int, bytes]


class Progress(msgspec.Struct, tag=True):
    task: str
    done: int
    total: int


class Ready(msgspec.Struct, tag=True):
    device: str
    dtype: str
    vocab_size: int
    max_model_len: int
    token_budget: int
    block_size: int
    num_blocks: int  # for each layer
    weight_bytes: int
    cache_bytes: int
    reuses_prefixes: bool
    cache_groups: tuple[CacheGroup, ...] = FULL_CACHE
    token_tile: int = 1  # a large step costs least if its tokens are a multiple of this
    decoder_start: int | None = None  # an encoder-decoder's first token; None for other models
    drafter: Drafter | None = None
    vector_size: int = 0  # of a model that pools instead of sampling
    image_refusal: str = "it has no vision tower"  # empty if the model takes images
    findings: dict[str, list[int]] = {}  # what start-up found by trial


class Failed(msgspec.Struct, tag=True):
    message: str


class Proposed(msgspec.Struct, tag=True):
    """A model's drafts, sent while they are verified, so that a grammar can mask their draws."""

    drafts: dict[int, list[int]]  # by index into the plan's `sampled`


class StepResult(msgspec.Struct, tag=True):
    tokens: list[int]  # one for each of the plan's `sampled`
    logprobs: dict[int, Logprobs] = {}  # by index into `tokens`
    prompt_logprobs: list[list[Logprobs]] = []  # for each of `scored`: the tokens after its start
    verdicts: dict[int, Verdict] = {}  # by index into `tokens`, where anything was drafted
    vectors: list[bytes] = []  # a pooling model's, in float32; its `tokens` mean nothing


class ReplaceWeights(msgspec.Struct, tag=True):
    folder: str


class JoinTrainer(msgspec.Struct, tag=True):
    """The trainer is rank 0 of a group. It listens at an address, or has made an NCCL id."""

    backend: Literal["nccl", "gloo"]
    rank_offset: int
    world_size: int
    host: str
    port: int
    nccl_id: bytes
    chunk_bytes: int  # tensors are packed into broadcasts of this size; 0 for one each


class ReceiveTensors(msgspec.Struct, tag=True):
    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]
    group_bytes: int  # if set, a broadcast has whole tensors, until they exceed this size
    continues: bool = False  # an update; otherwise what an earlier one left unapplied is dropped


class ApplyTensors(msgspec.Struct, tag=True):
    """Lay all that have been received over the folder's."""


class Sleep(msgspec.Struct, tag=True):
    level: int  # 1 moves the weights to host memory, and 2 drops them


class Wake(msgspec.Struct, tag=True):
    parts: list[str]  # of SLEEPING_PARTS


class LoadAdapter(msgspec.Struct, tag=True):
    number: int
    name: str
    folder: str  # where the files were, for messages
    files: dict[str, bytes]
    vetted: bool = False  # earlier workers have taken it


class DropAdapter(msgspec.Struct, tag=True):
    number: int


class Done(msgspec.Struct, tag=True):
    """Every rank's answer to a command."""

    refusal: str = ""  # if set, the command changed nothing
    needs_restart: bool = False  # it was refused only because the weights need new workers


Update = ReplaceWeights | JoinTrainer | ReceiveTensors | ApplyTensors | Sleep | Wake
Command = Update | LoadAdapter | DropAdapter  # every rank runs it, between two steps
ToWorker = Start | StepPlan | Masks | Command
FromWorker = Progress | Ready | Failed | Proposed | StepResult | Done

HEADER = struct.Struct("<I")
_encoder = msgspec.msgpack.Encoder(enc_hook=lambda pixels: pixels.__bytes__())
to_worker = msgspec.msgpack.Decoder(ToWorker)
from_worker = msgspec.msgpack.Decoder(FromWorker)


def frame(message: ToWorker | FromWorker) -> bytearray:
    framed = bytearray(HEADER.size)
    _encoder.encode_into(message, framed, HEADER.size)
    HEADER.pack_into(framed, 0, len(framed) - HEADER.size)
    return framed
