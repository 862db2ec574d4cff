"""Images in a message. Its text holds a mark for each, so joining messages keeps their places."""

import itertools
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import SupportsBytes

_MARK = re.compile(r"tailrace0image[0-9a-f]{32}")
# No text can forge a mark. A secret for each would cost a system call, on the event loop.
_SECRET, _numbers = secrets.token_hex(10), itertools.count()


@dataclass(eq=False, slots=True)
class Image:
    url: str = field(repr=False)
    param: str = "messages"  # the request's field that holds it
    # An agent sends its history again with every turn, so a model that reads only text gets a
    # note in place of such an image. A refusal would never end.
    may_be_left_out: bool = False
    mark: str = field(default_factory=lambda: f"tailrace0image{_SECRET}{next(_numbers):012x}")

    # Kept once known, since a request may be counted several times before it runs.
    file: SupportsBytes | None = field(default=None, repr=False)
    placeholders: str | None = field(default=None, repr=False)


Part = str | Image


def join_parts(parts: Iterable[Part]) -> tuple[str, list[Image]]:
    """A line break parts two texts. What stands around an image is the template's to say."""
    pieces, images, after_text = [], [], False
    for part in parts:
        if isinstance(part, Image):
            pieces.append(part.mark)
            images.append(part)
        else:
            pieces.append(f"\n{part}" if after_text else part)
        after_text = isinstance(part, str)
    return "".join(pieces), images


def split_parts(content: str, by_mark: dict[str, Image]) -> list[Part]:
    parts, at = list[Part](), 0
    for found in _MARK.finditer(content):
        if image := by_mark.get(found[0]):
            parts += content[at : found.start()], image
            at = found.end()
    return [part for part in (*parts, content[at:]) if part]
