"""The limits that a server's flags put on a request, below those that always hold."""

from collections.abc import Sequence

from ...config import ServerSettings
from ...errors import OverloadedError, RequestError
from ...generation.options import Options
from ...generation.pooled_texts import PooledText
from ...generation.prompts import Prompt


def check_limits(
    settings: ServerSettings, prompts: list[Prompt], options: Options, open_requests: int
) -> None:
    counts = (
        (settings.max_client_batch_size, len(prompts), "prompts"),
        (settings.max_best_of, options.candidates, "choices for a prompt"),
        (settings.max_stop_sequences, len(options.stop), "stop strings"),
        (settings.max_logprobs, options.logprobs or 0, "alternatives for a token"),
    )
    _check(settings, prompts, counts, open_requests)


def check_pooling_limits(
    settings: ServerSettings, texts: list[PooledText], count: int, open_requests: int
) -> None:
    _check(settings, texts, [(settings.max_client_batch_size, count, "inputs")], open_requests)


def _check(
    settings: ServerSettings,
    prompts: Sequence[Prompt | PooledText],
    counts: Sequence[tuple[int | None, int, str]],
    open_requests: int,
) -> None:
    if limit := settings.max_input_tokens:
        longest = max(len(prompt.token_ids) for prompt in prompts)
        if longest > limit:
            raise RequestError(
                f"A prompt may have {limit} tokens on this server, not {longest}.",
                code="context_length_exceeded",
            )
    for limit, asked, what in counts:
        if limit is not None and asked > limit:
            raise RequestError(f"A request may have {limit} {what} on this server, not {asked}.")
    if (limit := settings.max_concurrent_requests) and open_requests >= limit:
        raise OverloadedError(f"The server is at its limit of {limit} requests; retry shortly.")
