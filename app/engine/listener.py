"""What the engine needs of whoever waits for a sequence."""

from abc import ABC, abstractmethod

from ..errors import TailraceError
from ..protocol import Logprobs
from ..scheduler.scheduler import FinishReason


class Listener(ABC):
    """Receives one sequence's output. Called on the event loop, so each call must be quick."""

    def __init__(self) -> None:
        # Up to this length of the sequence, it need not be told of a token that ends nothing.
        # It sets this itself, and then reads such tokens from the sequence.
        self.quiet_until = 0
        # Set by the engine, on the monotonic clock, and 0 until they happen.
        self.arrived_at = self.admitted_at = self.first_token_at = self.last_token_at = 0.0

    @abstractmethod
    def on_token(self, token: int, logprobs: Logprobs | None, finish: FinishReason | None) -> bool:
        """Return true to stop the sequence here."""

    @abstractmethod
    def on_error(self, error: TailraceError) -> None: ...

    def allowed_tokens(self) -> bytes:
        """The mask for the next token of a constrained sequence. May be asked for twice."""
        raise NotImplementedError

    def allowed_after(self, drafts: list[int]) -> list[bytes]:
        """The mask that would follow each draft, for as long as the drafts are allowed."""
        raise NotImplementedError
