"""The key by which Ray's router picks a replica: equal for requests that start alike."""

import hashlib
from typing import Any

from ..api.http.body import parse
from ..errors import RequestError

_CHARACTERS_PER_TOKEN = 4


def affinity_key(body: bytes, characters: int) -> str:
    """Empty if any replica will do. The body has not been validated, and may hold anything."""
    try:
        request = parse(body)
    except RequestError:
        return ""
    prompt = request.get("prompt") or request.get("inputs") or _opening(request.get("messages"))
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        prompt = prompt[0]  # the first of a batch
    if not isinstance(prompt, str | list):
        return ""
    start = prompt[: characters if isinstance(prompt, str) else characters // _CHARACTERS_PER_TOKEN]
    if not start:
        return ""
    salt = request.get("cache_salt") or ""  # other salts share no cache, so they may spread out
    return hashlib.sha256(ascii((salt, start)).encode()).hexdigest()


def _opening(messages: Any) -> str:
    """Up to the user's first message, which every later turn of the conversation repeats."""
    texts = []
    for message in messages if isinstance(messages, list) else ():
        if isinstance(message, dict):
            content = message.get("content")
            for part in content if isinstance(content, list) else [content]:
                texts.append(part.get("text") if isinstance(part, dict) else part)
            if message.get("role") == "user":
                break
    return "\n".join(text for text in texts if isinstance(text, str))
