"""The key by which Ray's router picks a replica: equal for requests that start alike."""

import hashlib
from dataclasses import dataclass

from ..api.http.body import parse
from ..api.http.dialect import Dialect
from ..errors import RequestError

_CHARACTERS_PER_TOKEN = 4


@dataclass(frozen=True)
class Affinity:
    characters: int  # of a prompt that count
    own_names: tuple[str, ...]  # what a request may call the model that it gets by default

    def key(self, body: bytes, dialect: Dialect, key_index: int | None) -> str:
        """Empty if any replica will do. The body has not been validated, and may hold anything."""
        try:
            request = parse(body)
        except RequestError:
            return ""
        if earlier := dialect.earlier_routing_key(request):
            return earlier
        prompt = dialect.prompt_start(request)
        if not isinstance(prompt, str | list):
            return ""
        per_item = 1 if isinstance(prompt, str) else _CHARACTERS_PER_TOKEN
        if not (start := prompt[: self.characters // per_item]):
            return ""
        # Other keys, salts and adapters share no cache, so they may spread out.
        model, salt = dialect.model_and_salt(request)
        adapter = model if model and model not in self.own_names else ""
        cached_as = key_index, salt or "", adapter, start
        return hashlib.sha256(ascii(cached_as).encode()).hexdigest()[:16]  # it goes into ids
