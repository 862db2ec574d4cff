"""A loaded model: checks requests against it, and starts them."""

import dataclasses
import random
import time
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from ..config import EngineSettings
from ..engine.engine import Engine
from ..errors import RequestError, UnknownModelError, excerpt
from ..kv_cache.manager import BlockTable
from ..loading.pooling import PoolingConfig
from ..loading.served import Served
from ..protocol import Ready
from ..scheduler.sequence import Sequence
from ..text.constraints import Constraint
from ..text.detokenizer import Detokenizer
from ..text.tokenizer import Tokenizer
from .adapters import AdapterRegistry
from .choice import Choice
from .defaults import Defaults
from .generation import Generation
from .grammar import GrammarCompiler
from .guide import Endings, Guide
from .masks import LimitedMasks, Limits
from .options import MAX_CHOICES, Options, noise_key
from .pooled_texts import PooledText, PooledTexts
from .pooling import Pooling
from .prompts import Prompt, PromptEncoder, check_ids, too_long
from .wakeups import Wakeups

if TYPE_CHECKING:
    from ..vision.processor import ImageProcessor


class Service:
    def __init__(
        self,
        *,
        model: str,
        settings: EngineSettings,
        served: Served,
        tokenizer: Tokenizer,
        defaults: Defaults,
        grammars: GrammarCompiler,
        pooling: PoolingConfig | None,
        info: Ready,
        engine: Engine,
    ) -> None:
        self.model, self.settings, self.folder = model, settings, served.folder
        self.name = settings.served_model_name or model
        self.served, self._grammars = served, grammars
        self._own_names = self.name, *(settings.model_alias or ())
        base = [served.base] if self.name in served.adapters else []  # MODEL is an adapter
        self._model_names = *self._own_names, *base
        self.adapters = AdapterRegistry(served, self._own_names, settings, engine)
        self.tokenizer, self.defaults, self.info, self.engine = tokenizer, defaults, info, engine
        self.image_processor: ImageProcessor | None = None
        image_ids = frozenset[int]()
        if not info.image_refusal:
            from ..vision.families import read_processor  # Pillow would slow every other start

            self.image_processor = processor = read_processor(self.folder)
            image_ids = tokenizer.ids_of([processor.marker]) | {processor.token_id}
            tokenizer.special_ids |= image_ids  # not every tokenizer calls them special
        self.prompts = PromptEncoder(
            tokenizer, info.vocab_size, info.max_model_len, defaults.bos_id, image_ids
        )
        self.pooling = pooling
        self._texts = pooling and PooledTexts(
            pooling, self.prompts, info.vocab_size, info.max_model_len
        )
        self.seeds = random.Random()  # for requests that bring none
        self.wakeups = Wakeups()
        self.created = int(time.time())

    @property
    def names(self) -> dict[str, None]:
        return dict.fromkeys([*self._model_names, *self.adapters.folders])

    def check_model(self, name: str | None) -> None:
        if name and name not in self.names:
            others = ", and those that /v1/models lists" * bool(self.adapters.folders)
            raise UnknownModelError(
                f"The model {excerpt(name)} does not exist; this server has {self.name!r}{others}.",
                "model",
                "model_not_found",
            )

    def name_of(self, model: str | None) -> str:
        """The name that a reply gives, to a request that asked for this one."""
        return model if model and model not in self._own_names else self.name

    def check_options(self, options: Options, prompt_count: int) -> None:
        """Cheap, so a route can call it before it tokenizes."""
        if self.pooling:
            routes = "/rerank or /score" if self.pooling.is_cross_encoder else "/v1/embeddings"
            kind = "a cross-encoder" if self.pooling.is_cross_encoder else "an embedding model"
            raise RequestError(
                f"{self.name} is {kind}, which writes no text; use {routes}.",
                "model",
                "unsupported_model",
            )
        if options.candidates < options.n:
            raise RequestError("best_of must be at least n.", "best_of")
        if (choices := prompt_count * options.candidates) > MAX_CHOICES:
            raise RequestError(
                f"A request may have {MAX_CHOICES} choices (prompts times n), not {choices}.", "n"
            )
        if options.prompt_logprobs and self.info.decoder_start is not None:
            raise RequestError("An encoder-decoder model has no logprobs for its prompt.", "echo")
        check_ids(options.stop_token_ids, self.info.vocab_size, "stop_token_ids")
        check_ids(options.logit_bias, self.info.vocab_size, "logit_bias")
        known = min(self.info.vocab_size, self.tokenizer.size)
        check_ids(options.allowed_token_ids or (), known, "allowed_token_ids")

    async def constrain(self, options: Options, constraint: Constraint | None) -> Options:
        if constraint is None:
            return options
        grammar = await self._grammars.compile(constraint, self.info.decoder_start is not None)
        return dataclasses.replace(options, grammar=grammar)

    def generate(self, prompts: list[Prompt], options: Options) -> Generation:
        """Start every choice, or raise and start none."""
        self.check_model(options.model)  # an adapter may have gone while the prompt was read
        options = self.defaults.fill(options)
        self.check_options(options, len(prompts))
        sampling = self.defaults.resolve(options, self.info.vocab_size)
        if options.min_tokens and len(sampling.stop_ids) >= self.info.vocab_size:
            raise RequestError("stop_token_ids leaves no token for min_tokens.", "stop_token_ids")
        limits = None
        if options.limits_tokens:
            limits = Limits(options, self.tokenizer, self.info.vocab_size)
            if not limits.allows_any_but(sampling.stop_ids if options.min_tokens else ()):
                raise RequestError(
                    "allowed_token_ids and bad_words leave no token to write.", "allowed_token_ids"
                )
        generation = Generation(self.engine, self.wakeups, options, prompts)
        skipped, grammar = options.skipped_ids(self.tokenizer), options.grammar
        endings = grammar and Endings.of(options, self.defaults.eos_ids)
        adapter = self.adapters.number(self.name_of(options.model))
        for prompt in prompts:
            start = self.info.decoder_start
            source, tokens = (
                ([], prompt.token_ids) if start is None else (prompt.token_ids, [start])
            )
            max_tokens = self._max_tokens(len(tokens), options)
            seed = self.seeds.getrandbits(63) if options.seed is None else options.seed
            starts_text = (
                grammar.leads_with_space
                if grammar
                else start is not None or self.tokenizer.special_ids.issuperset(tokens)
            )
            as_array = np.array(tokens, np.int32) if options.bans else None
            for sample in range(options.candidates):
                seq = Sequence(
                    tokens,
                    max_tokens,
                    msgspec.structs.replace(sampling, noise_key=noise_key(seed, sample)),
                    BlockTable(options.cache_salt.encode()),
                    prompt_logprobs=[] if options.prompt_logprobs else None,
                    constrained=bool(grammar or limits),
                    source=source,
                    adapter=adapter,
                    images=prompt.images,
                )
                detokenizer = Detokenizer(self.tokenizer, skipped, starts_text)
                index = len(generation.choices)
                guide = Guide(grammar, endings) if grammar and endings else None
                masks = LimitedMasks(limits, guide, as_array) if limits else guide
                choice = Choice(index, prompt, seq, options, detokenizer, generation.notify, masks)
                generation.choices.append(choice)
        self.engine.submit([(choice.seq, choice) for choice in generation.choices])
        return generation

    def for_pooling(self, name: str | None) -> tuple[PoolingConfig, PooledTexts]:
        """Checks that the named model is this one, and that it embeds or scores."""
        self.check_model(name)
        if not (self.pooling and self._texts):
            raise RequestError(
                f"{self.name} writes text, and gives no embeddings or scores; "
                "serve an embedding model or a cross-encoder for those.",
                "model",
                "unsupported_model",
            )
        return self.pooling, self._texts

    def pool(self, texts: list[PooledText], cache_salt: str) -> Pooling:
        assert self.pooling
        return Pooling(self.engine, texts, self.pooling.needs_whole_texts, cache_salt)

    def _max_tokens(self, length: int, options: Options) -> int:
        max_len = self.info.max_model_len
        room, max_tokens = max_len - length, options.max_tokens
        if max_tokens is None:
            default = self.defaults.max_tokens or options.fallback_max_tokens or room
            max_tokens = max(min(default, room), options.min_tokens, 1)
        if max_tokens > room:
            detail = f"the prompt has {length} and {excerpt(max_tokens)} more were asked for"
            if self.info.decoder_start is not None:
                detail = f"the output may have {room}, not {max_tokens}"
            raise too_long(detail, max_len, "max_tokens")
        if options.min_tokens > max_tokens:
            raise RequestError("min_tokens must be at most max_tokens.", "min_tokens")
        return max_tokens
