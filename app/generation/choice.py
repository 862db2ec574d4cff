"""One sequence's output: its tokens, made into text and cut at stop strings."""

from collections.abc import Callable
from dataclasses import dataclass

from ..engine.listener import Listener
from ..errors import TailraceError
from ..protocol import Logprobs
from ..scheduler.scheduler import FinishReason
from ..scheduler.sequence import Sequence
from ..text.detokenizer import Detokenizer
from .masks import Masks
from .options import Options
from .prompts import Prompt

_QUIET_TOKENS = 64  # at most this many arrive unreported, so the request can bound its backlog


@dataclass(slots=True)
class Delta:
    """What a choice has produced since it was last asked."""

    text: str
    token_ids: list[int]
    logprobs: list[Logprobs]  # for each token, if they were asked for
    offsets: list[int]  # where each token starts in the choice's text
    first: bool
    finish_reason: FinishReason | None


class Choice(Listener):
    """The engine's listener for one sequence."""

    def __init__(
        self,
        index: int,
        prompt: Prompt,
        seq: Sequence,
        options: Options,
        detokenizer: Detokenizer,
        notify: Callable[["Choice"], None],
        guide: Masks | None = None,
    ) -> None:
        super().__init__()
        self.index, self.prompt, self.seq = index, prompt, seq
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None  # the stop string or token that ended it
        self.error: TailraceError | None = None
        self.reported = 0
        self.total_logprob = 0.0
        self._options, self._detokenizer, self._notify = options, detokenizer, notify
        self._guide = guide
        self._stops = options.stop_scanner()
        self._seen = 0  # tokens of the output that it has decoded
        self._is_plain = not (self._stops or guide) and seq.sampling.logprobs is None
        self._decoded = 0  # characters so far, held back or not
        self._unsent = Delta("", [], [], [], True, None)
        self._aside: Delta | None = None

    def take(self) -> Delta:
        if delta := self._aside:
            self._aside = None
            return delta
        if self.quiet_until:
            self._catch_up(len(self.seq.tokens))
        delta, self._unsent = self._unsent, Delta("", [], [], [], False, None)
        delta.finish_reason = self.finish_reason
        return delta

    def set_aside(self) -> None:
        """Freeze what the next `take` returns, so a thread may call it while tokens arrive."""
        self._aside = self.take()

    @property
    def unread_logprobs(self) -> int:
        """How many logprobs wait for `take`, counting each token's alternatives."""
        of_prompt = self.seq.prompt_logprobs if self._unsent.first else None
        count = len(self._unsent.logprobs) + len(of_prompt or ())
        return count * (1 + (self._options.logprobs or 0))

    @property
    def produced(self) -> int:
        seq = self.seq
        return len(seq.tokens) - seq.prompt_len if self.quiet_until else self._seen

    @property
    def mean_logprob(self) -> float:
        return self.total_logprob / max(self.produced, 1)

    def on_token(self, token: int, logprobs: Logprobs | None, finish: FinishReason | None) -> bool:
        seq = self.seq
        if self.quiet_until:
            self._catch_up(len(seq.tokens) - 1)
        self.finish_reason = finish
        if seq.max_tokens:
            self._add(token, logprobs)
        if self._guide and self.finish_reason:
            self._guide.close()
        self._notify(self)
        if self._is_plain and not finish:
            # The reader has been woken. Until it reads, skip the per-token calls: `take`
            # decodes those tokens in one go.
            self.quiet_until = min(len(seq.tokens) + _QUIET_TOKENS, seq.final_len) - 1
        return self.finish_reason == "stop"

    def on_error(self, error: TailraceError) -> None:
        self.error = error
        self._notify(self)

    def detach(self) -> None:
        """Break the reference cycle with the request, so that its memory is freed at once."""
        self._notify = _ignore
        if self._guide:
            self._guide.close()

    def release_tokens(self) -> None:
        """Free a finished choice's copy of the prompt while the other choices still run."""
        self.seq.tokens = self.prompt.token_ids

    def allowed_tokens(self) -> bytes:
        assert self._guide
        return self._guide.mask(self.produced)

    def allowed_after(self, drafts: list[int]) -> list[bytes]:
        assert self._guide
        return self._guide.masks_after(drafts, self.produced)

    def _catch_up(self, end: int) -> None:
        """Decode the tokens that arrived without `on_token`, and turn its calls back on."""
        seq, self.quiet_until = self.seq, 0
        if tokens := seq.tokens[seq.prompt_len + self._seen : end]:
            self._seen += len(tokens)
            self._unsent.token_ids += tokens
            self._unsent.text += self._detokenizer.add_all(tokens)

    def _add(self, token: int, logprobs: Logprobs | None) -> None:
        unsent, finish = self._unsent, self.finish_reason
        self._seen += 1
        unsent.token_ids.append(token)
        if logprobs:
            self.total_logprob += logprobs.chosen
            unsent.logprobs.append(logprobs)
            unsent.offsets.append(self._decoded)
        if finish == "stop":
            self.stop_reason = token
        hidden = finish == "stop" and not self._options.include_stop_str_in_output
        text = "" if hidden else self._detokenizer.add(token)
        if self._guide and finish != "stop" and self._guide.completes(token):
            finish = self.finish_reason = "stop"
        if finish:
            text += self._detokenizer.flush()
        self._decoded += len(text)
        if self._stops:
            text = self._stops.add(text, armed=self._seen > self._options.min_tokens)
            if self._stops.matched is not None:
                self.finish_reason, self.stop_reason = "stop", self._stops.matched
            elif finish:
                text += self._stops.flush()
        unsent.text += text


def _ignore(_: Choice) -> None:
    pass
