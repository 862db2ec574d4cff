"""The checkpoint's defaults for what a request leaves open."""

import logging
import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec

from ..config import EngineSettings
from ..errors import RequestError, StartupError
from ..loading.files import read_json
from ..protocol import Sampling
from ..text.tokenizer import Tokenizer
from .bans import Bans
from .options import Options

log = logging.getLogger(__name__)

_BAN = -1e9  # finite, so that a grammar that leaves nothing else still has a token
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
# transformers' ways to decode that Tailrace lacks, each with the value that turns it off.
_UNSUPPORTED = {
    "begin_suppress_tokens": [],
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "top_h": None,
    "watermarking_config": None,
}


@dataclass(frozen=True)
class Defaults:
    sampling: dict[str, Any]
    max_tokens: int | None
    eos_ids: frozenset[int]
    bos_id: int | None
    min_tokens: int = 0
    stop: tuple[str, ...] = ()
    logit_bias: dict[int, float] = field(default_factory=dict)
    bans: Bans | None = None
    unsupported: tuple[str, ...] = ()  # keys that ask for a way to decode that Tailrace lacks

    @classmethod
    def read(cls, folder: Path, tokenizer: Tokenizer, settings: EngineSettings) -> "Defaults":
        config = read_json(folder / "config.json")
        own = read_json(folder / "generation_config.json", optional=True)
        generation = _choose(own, settings)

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
        files = generation, own, config, config.get("text_config") or {}
        eos_ids = [tokenizer.role_id("eos_token"), *_ids("eos_token_id", *files)]
        bos_ids = [tokenizer.role_id("bos_token"), *_ids("bos_token_id", *files)]
        stop = _typed(generation, "stop_strings", str | list[str])
        biases = _biases(generation, eos_ids)
        logit_bias = {ids[0]: bias for ids, bias in biases.items() if len(ids) == 1}
        longer = {ids: bias for ids, bias in biases.items() if len(ids) > 1}
        phrases = [ids for ids, bias in longer.items() if bias == _BAN]
        ngram_size = int(number("no_repeat_ngram_size", 0, 0, 2**31))
        unsupported = (
            *(key for key, off in _UNSUPPORTED.items() if generation.get(key) not in (None, off)),
            *(["sequence_bias over several tokens"] if len(phrases) < len(longer) else []),
        )
        if unsupported:
            log.warning("%s", _needs_temperature(unsupported))
        return cls(
            sampling,
            int(number("max_new_tokens", 0, 0, 2**31)) or None,
            frozenset(token for token in eos_ids if token is not None),
            next(
                (token for token in bos_ids if token is not None and token < tokenizer.size), None
            ),
            int(number("min_new_tokens", 0, 0, 2**31)),
            tuple(filter(None, [stop] if isinstance(stop, str) else stop)),
            logit_bias,
            Bans(phrases, ngram_size) if phrases or ngram_size else None,
            unsupported,
        )

    def fill(self, options: Options) -> Options:
        """Add the checkpoint's bans, and its stop strings and least length if there are none."""
        if self.unsupported and options.temperature is None:
            raise RequestError(_needs_temperature(self.unsupported), "temperature")
        if not (self.stop or self.min_tokens or self.bans):
            return options
        min_tokens = options.min_tokens or self.min_tokens
        if not options.min_tokens and options.max_tokens is not None:
            min_tokens = min(min_tokens, options.max_tokens)
        # A stop string would cut a structured output short.
        stop = options.stop or (() if options.grammar else self.stop)
        return replace(options, stop=stop, min_tokens=min_tokens, bans=self.bans)

    def resolve(self, options: Options, vocab_size: int) -> Sampling:
        """The workers' settings for a request, all but the noise key."""
        given = {key: getattr(options, key) for key in _TUNABLE}
        values = self.sampling | {key: value for key, value in given.items() if value is not None}
        cold = values["temperature"] < _GREEDY_BELOW
        greedy = cold or not values["top_p"] or values["top_k"] == 1
        if greedy:  # the filters then show only in processed logprobs
            values |= {"top_k": 0 if cold else 1, "top_p": 1, "min_p": 0, "typical_p": 1}
        # Under a grammar, the masks put off the end: only they know whether the text can go on.
        free = options.grammar is None
        eos_ids = frozenset() if options.ignore_eos and free else self.eos_ids
        logit_bias = {token: bias for token, bias in self.logit_bias.items() if token < vocab_size}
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
            logit_bias=logit_bias | dict(options.logit_bias),
            min_tokens=options.min_tokens if free else 0,
            stop_ids=frozenset(token for token in eos_ids if token < vocab_size)
            | frozenset(options.stop_token_ids),
            logprobs=0 if ranked and options.logprobs is None else options.logprobs,
        )


def _needs_temperature(keys: tuple[str, ...]) -> str:
    """Refusing to start would stop a model that serves well once a request says how to decode."""
    return (
        f"This model's generation_config.json asks for {', '.join(keys)}, which Tailrace lacks; "
        "give each request a temperature (0 is greedy), or start with --generation-config vllm."
    )


def _choose(own: dict[str, Any], settings: EngineSettings) -> dict[str, Any]:
    """The checkpoint's generation_config.json, or what the flags put in its place."""
    source = settings.generation_config
    if source in ("auto", "vllm"):
        chosen = own if source == "auto" else {}
    elif (path := Path(source).expanduser() / "generation_config.json").is_file():
        chosen = read_json(path)
    else:
        raise StartupError(
            "--generation-config takes auto, vllm or a folder with a generation_config.json, "
            f"and {source} is none of them."
        )
    try:
        overrides = msgspec.json.decode(settings.override_generation_config or "{}", type=dict)
    except msgspec.DecodeError as error:
        raise StartupError(f"--override-generation-config takes a JSON object: {error}.") from None
    return chosen | ({"do_sample": True} if "temperature" in overrides else {}) | overrides


def _typed(generation: dict[str, Any], key: str, kind: Any) -> Any:
    try:
        return msgspec.convert(generation.get(key) or [], kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"generation_config.json has an invalid {key}: {error}.") from None


def _biases(generation: dict[str, Any], eos_ids: list[int | None]) -> dict[tuple[int, ...], float]:
    """Each applies to the last of its tokens, after the others."""
    token = Annotated[int, msgspec.Meta(ge=0)]
    bad_words = _typed(generation, "bad_words_ids", list[list[token]])
    pairs = [
        *_typed(generation, "sequence_bias", list[tuple[list[token], float]]),
        *((ids, _BAN) for ids in bad_words if ids not in ([eos] for eos in eos_ids)),
        *(([one], _BAN) for one in _typed(generation, "suppress_tokens", list[token])),
    ]
    return {tuple(ids): min(max(bias, _BAN), -_BAN) for ids, bias in pairs}


def _ids(key: str, *files: dict[str, Any]) -> list[int | None]:
    values = [file.get(key) for file in files]
    listed = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return [item for item in listed if type(item) is int and item >= 0]
