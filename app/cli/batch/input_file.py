"""Reads a JSON Lines file of requests."""

import contextlib
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from ...errors import TailraceError


@dataclass(frozen=True)
class InputFile:
    lines: dict[int, bytes]  # by line number, in UTF-8. As bytes, a bad one spoils no other
    stat: os.stat_result


def read_input(path: Path) -> InputFile:
    piped = str(path) == "-"
    name = "The input" if piped else str(path)
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if piped else path.open("rb") as file:
            content, stat = file.read(), os.fstat(file.fileno())
        text = content.decode(json.detect_encoding(content), "surrogateescape")
    except OSError as error:
        raise TailraceError(f"Cannot open {path}: {error.strerror}.") from None
    except UnicodeError as error:
        raise TailraceError(f"{name} is neither UTF-8 nor UTF-16 text ({error}).") from None

    numbered = enumerate(text.encode(errors="surrogateescape").splitlines(), 1)
    lines = {number: line.rstrip() for number, line in numbered if line.strip()}
    if not lines:
        raise TailraceError(f"{name} is empty; write one JSON request on each line.")
    if _is_array(text):
        raise TailraceError(
            f"{name} is a JSON array; write one request on each line, as jq -c '.[]' does."
        )
    if next(iter(lines.values())).strip() == b"{":
        raise TailraceError(
            f"{name} spreads a request over several lines; write each on one, as jq -c . does."
        )
    return InputFile(lines, stat)


def _is_array(text: str) -> bool:
    try:
        return isinstance(json.loads(text), list)
    except (ValueError, RecursionError):
        return False
