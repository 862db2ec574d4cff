"""The key by which Ray's router picks a replica: equal for requests that start alike."""

import hashlib

from ..api.http.body import parse
from ..api.http.dialect import Dialect
from ..errors import RequestError

_CHARACTERS_PER_TOKEN = 4


def affinity_key(body: bytes, characters: int, dialect: Dialect, key_index: int | None) -> str:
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
    start = prompt[: characters if isinstance(prompt, str) else characters // _CHARACTERS_PER_TOKEN]
    if not start:
        return ""
    # Other keys and salts share no cache, so they may spread out.
    cached_as = key_index, request.get("cache_salt") or "", start
    return hashlib.sha256(ascii(cached_as).encode()).hexdigest()[:16]  # it goes into ids
