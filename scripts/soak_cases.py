"""The requests of a soak, on every API that the server's model can serve."""

import base64
import contextlib
import io
import json
import random
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import PIL.Image

Json = dict[str, Any]

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
EMBEDDINGS, RERANK = "/v1/embeddings", "/rerank"

FEATURES = [
    {"temperature": 0},
    {"top_p": 0.9, "logprobs": 3},
    {"top_k": 20, "repetition_penalty": 1.3, "stop": ["the", "\n\n"]},
    {"echo": True, "logprobs": 1},
    {"structured_outputs": {"regex": "[a-z]{20,40}[.]"}},
]
_HELLO = [{"role": "user", "content": "x"}]
_BROKEN_IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
BAD_REQUESTS = [
    (COMPLETIONS, "{"),
    (COMPLETIONS, "[" * 5000),
    (COMPLETIONS, '{"prompt": [-1]}'),
    (COMPLETIONS, '{"prompt": "x", "temperature": NaN}'),
    (COMPLETIONS, '{"prompt": "x", "max_tokens": 99999999}'),
    (COMPLETIONS, '{"prompt": "x", "structured_outputs": {"regex": "("}}'),
    (CHAT, json.dumps({"messages": [{"role": "user", "content": [_BROKEN_IMAGE]}]})),
    (RESPONSES, '{"input": "x", "tool_choice": "required"}'),
    (MESSAGES, json.dumps({"messages": _HELLO})),
    (EMBEDDINGS, '{"input": [[5], []]}'),
    (RERANK, '{"query": "x", "documents": []}'),
]


@dataclass
class Case:
    path: str
    body: Json
    kinds: list[str]  # what it counts as in the report
    wanted: list[Any] = field(default_factory=list)

    async def answer(self, session: aiohttp.ClientSession) -> AsyncIterator[Any]:
        """The parts that no load may change. Raises on an error, or a stream that breaks off."""
        async with session.post(self.path, json=self.body) as response:
            if response.status != 200:
                raise RuntimeError(f"{self.path}: {response.status} {await response.text()}")
            if not self.body.get("stream"):
                reply = await response.json()
                yield reply.get("data") or reply["results"]
                return
            async for line in response.content:
                if line.startswith(b"data: [DONE]"):
                    return
                if line.startswith(b"data: "):
                    event = json.loads(line.removeprefix(b"data: "))
                    for part in _parts(event):
                        yield part
                    if event.get("type") in ("response.completed", "response.incomplete"):
                        return
                    if event.get("type") == "message_stop":
                        return
        raise RuntimeError(f"A stream from {self.path} broke off.")


def _parts(event: Json) -> list[Any]:
    """Tokens, or characters where an API has none, since load changes how they are grouped."""
    match event:
        case {"error": error}:
            raise RuntimeError(error)
        case {"choices": [{"logprobs": {"content": entries}}]}:
            return entries
        case {"choices": [{"token_ids": tokens}]}:
            return tokens
        case {"delta": str(text) | {"text": text} | {"thinking": text}}:
            return list(text)
        case {"response": {"usage": {"output_tokens": count}}}:
            return [count]
        case {"type": "message_delta", "usage": {"output_tokens": count}}:
            return [count]
    return []


async def make_cases(session: aiohttp.ClientSession, rng: random.Random, count: int) -> list[Case]:
    """Each with the answer that it gets alone."""

    async def takes(path: str, **body: Any) -> bool:
        async with session.post(path, json=body) as response:
            return response.status == 200

    async with session.get("/v1/models") as response:
        cards = (await response.json())["data"]
    adapters = [card["id"] for card in cards if card["parent"]]
    paths, takes_images = [COMPLETIONS], False
    if await takes(RERANK, query="x", documents=["y"]):
        paths = [RERANK, *[EMBEDDINGS] * await takes(EMBEDDINGS, input="x")]
    elif await takes(CHAT, messages=_HELLO, max_tokens=1):
        paths += CHAT, RESPONSES, MESSAGES
        takes_images = await takes("/tokenize", messages=_turn(CHAT, "x", [_picture(rng)]))
    pictures = [_picture(rng) for _ in range(6)] * takes_images  # few, so that prefixes are shared

    cases = []
    for index in range(count):
        path = paths[index % len(paths)]
        shown = rng.sample(pictures, rng.randrange(3)) if pictures and path != COMPLETIONS else []
        case = Case(path, _body(path, rng, shown), [path.rpartition("/v1")[2].strip("/")])
        case.kinds += ["images"] * bool(shown)
        if adapter := rng.choice([None, *adapters]):
            case.body["model"] = adapter
            case.kinds.append("adapters")
        if path == RESPONSES and rng.random() < 0.5:
            await _make_second_turn(session, case)
        async with contextlib.aclosing(case.answer(session)) as parts:
            case.wanted = [part async for part in parts]
        cases.append(case)
    return cases


def _body(path: str, rng: random.Random, pictures: list[str]) -> Json:
    if path in (EMBEDDINGS, RERANK):
        texts = [_text(rng) for _ in range(rng.randint(1, 20))]
        given = {"input": texts} if path == EMBEDDINGS else {"query": "x", "documents": texts}
        return given | {"truncate_prompt_tokens": -1}
    body, length = {"seed": rng.getrandbits(32), "stream": True}, rng.randint(1, 80)
    if path == COMPLETIONS:
        body |= {"prompt": list(_text(rng).encode()), "return_token_ids": True}
        return body | {"max_tokens": length} | rng.choice(FEATURES)
    turn = _turn(path, _text(rng), pictures)
    if path == RESPONSES:  # a growing store would look like a leak
        return body | {"input": turn, "max_output_tokens": length, "store": False}
    return (
        body
        | {"messages": turn, "max_tokens": length}
        | ({"logprobs": True} if path == CHAT else {})
    )


async def _make_second_turn(session: aiohttp.ClientSession, case: Case) -> None:
    first = case.body | {"stream": False, "store": True}
    async with session.post(RESPONSES, json=first, raise_for_status=True) as response:
        case.body |= {"input": "And then?", "previous_response_id": (await response.json())["id"]}


def _text(rng: random.Random) -> str:
    shared = rng.choice("abcd") * rng.choice([0, 70])
    return shared + "".join(chr(rng.randrange(33, 127)) for _ in range(rng.randint(1, 100)))


def _turn(path: str, text: str, pictures: list[str]) -> list[Json]:
    def image(data: str) -> Json:
        if path == MESSAGES:
            return {"type": "image", "source": {"type": "base64", "data": data}}
        kind = "image_url" if path == CHAT else "input_image"
        return {"type": kind, "image_url": f"data:image/png;base64,{data}"}

    return [{"role": "user", "content": [*map(image, pictures), {"type": "text", "text": text}]}]


def _picture(rng: random.Random) -> str:
    width, height, file = rng.randint(20, 100), rng.randint(20, 100), io.BytesIO()
    PIL.Image.frombytes("RGB", (width, height), rng.randbytes(3 * width * height)).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
