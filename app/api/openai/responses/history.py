"""A request's whole input: with what it names in the store, and cut to fit if it asks."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from ....chat.conversation import MAX_MESSAGES, Conversation
from ....errors import RequestError, excerpt
from ....generation.service import Service
from ...agents import count_tokens
from ...http.body import Schema, parse, validate
from ...http.upload import MAX_BODY_BYTES
from .items import Item, Items, Reference
from .request import ResponseRequest
from .store import Owner, Store, Stored, index_of, response_of


class NotStoredError(RequestError):
    status = 404

    def __init__(self, name: str, param: str | None = None, code: str = "not_found") -> None:
        super().__init__(
            f"{excerpt(name)} was not found. Responses are kept in memory for the key that made "
            "them, until newer ones need the room or the server stops; send the whole "
            "conversation as input.",
            param,
            code,
        )


class _Input(Schema):
    input: Items


async def whole_input(
    body: ResponseRequest, store: Store, owner: Owner
) -> tuple[Sequence[Item], list[bytes]]:
    """The items, and each one's JSON."""
    written, fetched = list[bytes](), dict[str, Stored | None]()
    if (previous := body.previous_response_id) is not None:
        if not (stored := await store.get(owner, previous)):
            raise NotStoredError(previous, "previous_response_id", "previous_response_not_found")
        written = stored.input + stored.output
    for item, text in zip(body.input, body.written_input, strict=True):
        if isinstance(item, Reference):
            response_id, index = response_of(item.id), index_of(item.id)
            if response_id not in fetched:
                fetched[response_id] = await store.get(owner, response_id)
            if not (stored := fetched[response_id]) or index is None or index >= len(stored.output):
                raise NotStoredError(item.id, "input")
            text = stored.output[index]
        written.append(text)
    if previous is None and not fetched:
        return body.input, written
    if len(written) > MAX_MESSAGES or sum(map(len, written)) > MAX_BODY_BYTES:
        raise RequestError(
            f"With its stored items, the input is over {MAX_MESSAGES:,} items or "
            f"{MAX_BODY_BYTES // 2**20} MiB.",
            "input",
            "context_length_exceeded",
        )
    return await asyncio.to_thread(_read, written), written


def _read(written: list[bytes]) -> Sequence[Item]:
    return validate(parse(b'{"input":[%b]}' % b",".join(written)), _Input).input


async def truncated(service: Service, conversation: Conversation, limit: int) -> Conversation:
    """Drops the fewest old turns that leave `limit` tokens. Instructions and the last turn stay."""
    messages = conversation.messages
    starts = [at for at, message in enumerate(messages) if message.role == "user"]

    def without(turns: int) -> Conversation:
        first = starts[turns] if turns else 0
        rules = [m for m in messages[:first] if m.role in ("system", "developer")]
        return replace(conversation, messages=[*rules, *messages[first:]])

    low, high = 0, len(starts) - 1
    while low < high:
        middle = (low + high) // 2
        if await count_tokens(service, without(middle)) <= limit:
            high = middle
        else:
            low = middle + 1
    return without(low)
