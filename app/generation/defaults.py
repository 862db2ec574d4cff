"""The checkpoint's defaults for what a request leaves open."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import StartupError
from ..loading.files import read_json
from ..protocol import Sampling
from ..text.tokenizer import Tokenizer
from .options import Options

_GREEDY_BELOW = 1e-5
_WIDEST_FACTOR = 1e6  # beyond this, a temperature or a penalty would overflow float32

# The fields that generation_config.json may set: OpenAI's default, the lowest and the highest.
_TUNABLE = {
    "temperature": (1.0, 0, math.inf),
    "top_k": (0, -1, math.inf),
    "top_p": (1.0, 0, 1),
    "min_p": (0.0, 0, 1),
    "typical_p": (1.0, 0, 1),
    "repetition_penalty": (1.0, 1 / _WIDEST_FACTOR, math.inf),
}


@dataclass(frozen=True)
class Defaults:
    sampling: dict[str, Any]
    max_tokens: int | None
    eos_ids: frozenset[int]
    bos_id: int | None

    @classmethod
    def read(cls, folder: Path, tokenizer: Tokenizer) -> "Defaults":
        config = read_json(folder / "config.json")
        generation = read_json(folder / "generation_config.json", optional=True)

        def number(key: str, default: Any, lowest: float, highest: float) -> Any:
            value = generation.get(key)
            if value is None:
                return default
            if type(value) not in (int, float) or not lowest <= value <= highest:
                raise StartupError(f"generation_config.json has an invalid {key}: {value!r}.")
            return value

        sampling = {key: number(key, *bounds) for key, bounds in _TUNABLE.items()}
        if generation.get("do_sample") is False:
            sampling["temperature"] = 0.0
        eos_ids = _ids("eos_token_id", generation, config) or [tokenizer.role_id("eos_token")]
        bos_ids = [tokenizer.role_id("bos_token"), *_ids("bos_token_id", generation, config)]
        return cls(
            sampling,
            int(number("max_new_tokens", 0, 0, 2**31)) or None,
            frozenset(token for token in eos_ids if token is not None),
            next(
                (token for token in bos_ids if token is not None and token < tokenizer.size), None
            ),
        )

    def resolve(self, options: Options, vocab_size: int) -> Sampling:
        """The workers' settings for a request, all but the noise key."""
        given = {key: getattr(options, key) for key in _TUNABLE}
        values = self.sampling | {key: value for key, value in given.items() if value is not None}
        greedy = (
            values["temperature"] < _GREEDY_BELOW or not values["top_p"] or values["top_k"] == 1
        )
        # Under a grammar, the masks put off the end: only they know whether the text can go on.
        free = options.grammar is None
        eos_ids = frozenset() if options.ignore_eos and free else self.eos_ids
        ranked = options.candidates > options.n
        return Sampling(
            temperature=0.0 if greedy else float(min(values["temperature"], _WIDEST_FACTOR)),
            top_k=int(values["top_k"]) if 0 < values["top_k"] < vocab_size else 0,
            top_p=float(values["top_p"]),
            min_p=float(values["min_p"]),
            typical_p=float(values["typical_p"]),
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            repetition_penalty=float(
                min(max(values["repetition_penalty"], 1 / _WIDEST_FACTOR), _WIDEST_FACTOR)
            ),
            logit_bias=dict(options.logit_bias),
            min_tokens=options.min_tokens if free else 0,
            stop_ids=eos_ids | frozenset(options.stop_token_ids),
            logprobs=0 if ranked and options.logprobs is None else options.logprobs,
        )


def _ids(key: str, *files: dict[str, Any]) -> list[int | None]:
    values = [file.get(key) for file in files]
    listed = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return [item for item in listed if type(item) is int and item >= 0]
