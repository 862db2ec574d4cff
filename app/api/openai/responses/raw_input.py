"""Takes a custom tool's raw input out of the arguments that the model writes for it."""

import asyncio
import json
import re

from ....chat.events import Call
from ....errors import RequestError, excerpt
from ....text import lark
from ...agents import arguments_object
from .tools import RAW_INPUT

_HEAD = re.compile(rf'\s*\{{\s*"{RAW_INPUT}"\s*:\s*"')
_LONGEST_HEAD = 256
# A run of characters, an escape (a surrogate pair is one), or a backslash that escapes nothing.
_PIECE = re.compile(
    r'[^"\\]+'
    r'|(?P<escape>\\["\\/bfnrt]|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})'
    r"|\\u(?i:(?!d[89a-f])[0-9a-f]{4}))"
    r"|(?P<stray>\\)"
)
_LONGEST_ESCAPE = len(r"\ud83c\udf0a")


class RawInput:
    """It streams if the arguments begin as the schema says, and else comes at their end."""

    def __init__(self) -> None:
        self._unread = ""
        self._begun = self._ended = False

    def feed(self, text: str, last: bool = False) -> str:
        if self._ended:
            return ""
        self._unread += text
        if not self._begun:
            if not (head := _HEAD.match(self._unread, 0, _LONGEST_HEAD)):
                self._ended = len(self._unread) > _LONGEST_HEAD
                return ""
            self._begun, self._unread = True, self._unread[head.end() :]
        unread, at, pieces = self._unread, 0, []
        while piece := _PIECE.match(unread, at):
            if piece["stray"] and not last and len(unread) - at < _LONGEST_ESCAPE:
                break  # the rest of an escape may follow
            pieces.append(json.loads(f'"{piece[0]}"') if piece["escape"] else piece[0])
            at = piece.end()
        self._unread = unread[at:]
        self._ended = self._unread.startswith('"')
        return "".join(pieces)

    def finish(self, arguments: str) -> str:
        """What `feed` has not yet given."""
        if self._begun:
            return self.feed("", last=True)
        given = arguments_object(arguments)
        values = [given[RAW_INPUT]] if RAW_INPUT in given else list(given.values())
        if len(values) == 1 and isinstance(values[0], str):  # models rename a lone parameter
            return values[0]
        return arguments if values else ""


async def check_input(call: Call, grammar: str) -> None:
    """Checks the finished call, since no mask can follow a grammar inside a JSON string."""
    reader, name = RawInput(), excerpt(call.name)
    text = reader.feed(call.arguments) + reader.finish(call.arguments)
    try:
        fits = await asyncio.to_thread(lark.fits, text, grammar)
    except ValueError as error:
        raise RequestError(f"The grammar of {name} cannot be used: {error}.", "tools") from None
    if not fits:
        raise RequestError(f"The model's input for {name} does not fit its grammar.", "tools")
