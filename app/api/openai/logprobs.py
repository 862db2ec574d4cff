"""Logprobs, in the shapes of OpenAI's chat and of vLLM. Long lists are lazy: see large_json.py."""

from collections.abc import Callable, Iterator
from itertools import chain

from ...generation.choice import Choice, Delta
from ...protocol import Logprobs
from ...text.pieces import Pieces
from ..http.body import Json


def token_label(pieces: Pieces, as_ids: bool) -> Callable[[int], str]:
    return "token_id:{}".format if as_ids else pieces.label


def token_logprobs(tokens: Delta, pieces: Pieces, top: int, as_ids: bool) -> Iterator[Json]:
    label = token_label(pieces, as_ids)

    def described(token: int, logprob: float) -> Json:
        return {"token": label(token), "logprob": logprob, "bytes": list(pieces[token])}

    def entry(token: int, logprobs: Logprobs) -> Json:
        others = list(map(described, logprobs.top_ids[:top], logprobs.top_values))
        return described(token, logprobs.chosen) | {"top_logprobs": others}

    return map(entry, tokens.token_ids, tokens.logprobs)


def prompt_logprobs(choice: Choice, pieces: Pieces, top: int) -> Iterator[Json | None]:
    """For each token but the first: itself and the likeliest others, by id."""

    def ranked(token: int, scored: Logprobs) -> Iterator[tuple[int, float, int]]:
        yield token, scored.chosen, scored.rank
        yield from zip(scored.top_ids, scored.top_values, range(1, top + 1), strict=False)

    entries = (
        {
            str(one): {"logprob": value, "rank": rank, "decoded_token": pieces.label(one)}
            for one, value, rank in ranked(token, scored)
        }
        for token, scored in zip(
            choice.prompt.token_ids[1:], choice.seq.prompt_logprobs or (), strict=True
        )
    )
    return chain([None], entries)
