"""Cuts a file or a hub data set into pieces to calibrate on, and others to judge by."""

import io
import json
import logging
import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

from ..chat.template import ChatTemplate
from ..errors import RequestError, StartupError, first_line
from ..text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

Pieces = list[list[int]]

_JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"
_HUB_NAME = re.compile(r"\w[\w-]*(/\w[\w.-]*)?(:[\w.-]+)?")
_HELD_OUT_SHARE = 8  # one piece for every so many samples
_SPREAD = 8  # the samples are taken evenly from up to this many times as much text
_CHARACTERS_AT_ONCE = 2**16


def read_pieces(
    dataset: str, tokenizer: Tokenizer, template: ChatTemplate | None, samples: int, length: int
) -> tuple[Pieces, Pieces]:
    """The held-out pieces come after all of the others."""
    bos, eos = tokenizer.role_id("bos_token"), tokenizer.role_id("eos_token")
    lead = [bos] if bos is not None and tokenizer.encode("a")[0] == bos else []
    size, tokens = length - len(lead), list[int]()
    for text, ends in _texts(dataset, template):
        tokens += tokenizer.encode(text, add_special_tokens=False)
        tokens += [eos] if ends and eos is not None else []
        if len(tokens) >= _SPREAD * samples * length:
            break
    pieces = [lead + tokens[at : at + size] for at in range(0, len(tokens) - size + 1, size)]
    if len(pieces) < 2:
        raise StartupError(
            f"{dataset} has {len(tokens)} tokens, too few for two pieces of {length}; "
            "give more text, or lower --sample-length."
        )
    held = max(min(samples, len(pieces)) // _HELD_OUT_SHARE, 1)
    pool = pieces[:-held]
    if len(pool) < samples:
        log.warning("%s has text for only %d of the %d samples.", dataset, len(pool), samples)
        return pool, pieces[-held:]
    return [pool[index * len(pool) // samples] for index in range(samples)], pieces[-held:]


def _texts(dataset: str, template: ChatTemplate | None) -> Iterator[tuple[str, bool]]:
    """Each text, and whether a document ends with it."""
    path = Path(dataset).expanduser()
    if not path.exists() and _HUB_NAME.fullmatch(dataset) and not path.suffix[1:].isalpha():
        for number, record in enumerate(_hub_records(dataset), 1):
            yield _text_of(record, f"Row {number} of {dataset}", template), True
        return
    try:
        with (
            path.open("rb") as raw,
            io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4))) as file,
        ):
            if path.suffix.lower() not in _JSON_SUFFIXES:
                while text := file.read(_CHARACTERS_AT_ONCE):
                    yield text + file.readline(_CHARACTERS_AT_ONCE), False
            for number, line in enumerate(file, 1):
                if line.strip():
                    place = f"Line {number} of {dataset}"
                    yield _text_of(_parse(line, place), place, template), True
    except OSError as error:
        raise StartupError(f"Cannot read {dataset} ({error.strerror}); check --dataset.") from None
    except UnicodeError:
        raise StartupError(
            f"{dataset} is not UTF-8 or UTF-16 text; give a text or .jsonl file."
        ) from None


def _parse(line: str, place: str) -> object:
    try:
        return json.loads(line)
    except ValueError:
        raise StartupError(f"{place} is not JSON; write one object on each line.") from None


def _text_of(record: object, place: str, template: ChatTemplate | None) -> str:
    match record:
        case str(text) | {"text": str(text)}:
            return text
        case {"prompt": str(prompt), "completion": str(completion)}:
            return prompt + completion
        case {"messages": [{"role": str()}, *_] as messages}:
            if not template:
                raise StartupError(f"{place} is a chat, but the model has no template; give text.")
            try:
                return template.plain.render(list(messages), {})
            except RequestError as error:
                raise StartupError(f"{place}: {error}") from None
        case {"prompt": str(text)} | {"content": str(text)}:
            return text
    raise StartupError(f'{place} has no text; give it a "text", "prompt" or "messages" field.')


def _hub_records(dataset: str) -> Iterator[object]:
    try:
        datasets = import_module("datasets")
    except ImportError:
        raise StartupError(
            f"{dataset} is not a file; to read it from the hub, run pip install datasets."
        ) from None
    try:
        yield from datasets.load_dataset(*dataset.split(":"), split="train", streaming=True)
    except Exception as error:  # offline, refused or unknown: the library raises many types
        cause = first_line(error)
        raise StartupError(
            f"{dataset} is not a file, and could not be read from the hub ({cause}); "
            "check --dataset."
        ) from None
