"""Answers a JSON Lines file of requests, in its order."""

import codecs
import sys
from collections import deque
from pathlib import Path
from typing import Self

import msgspec

from ...api.http.body import Json, parse, validate
from ...api.http.errors import error_body
from ...api.openai import offline
from ...api.openai.chat import ChatRequest
from ...api.openai.completions import CompletionRequest
from ...errors import TailraceError
from ...generation.service import Service
from ...progress import ProgressDisplay


class RequestFile:
    """Opens both files at once, so that a wrong path shows before the model loads."""

    def __init__(self, source: Path, target: Path | None, defaults: Json) -> None:
        self._defaults = defaults
        self._failures = 0
        try:
            self._lines = _read_lines(source)
            if target and target.exists() and source.exists() and target.samefile(source):
                raise TailraceError("--output would overwrite --input; choose another file.")
            # Appending, so that an earlier run's results outlive a model that fails to load.
            self._output = target.open("ab") if target else sys.stdout.buffer
        except OSError as error:
            raise TailraceError(f"Cannot open {error.filename}: {error.strerror}.") from None
        self._replaces_file = target is not None and target.is_file()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._output is not sys.stdout.buffer:
            self._output.close()

    async def answer(self, service: Service) -> None:
        if self._replaces_file:
            self._output.truncate(0)
        unwritten, finished = deque(self._lines), dict[int, Json]()
        with ProgressDisplay() as display:

            async def answer_line(number: int) -> None:
                finished[number] = await self._answer_line(service, number)
                while unwritten and unwritten[0] in finished:
                    self._write(finished.pop(unwritten.popleft()))
                total = len(self._lines)
                display.show("Generating", total - len(unwritten) + len(finished), total)

            await offline.for_each(service, self._lines, answer_line)
        if self._failures:
            raise TailraceError(
                f"{self._failures} of {len(self._lines)} lines failed; the others were answered."
            )

    async def _answer_line(self, service: Service, number: int) -> Json:
        try:
            given = {key: v for key, v in parse(self._lines[number]).items() if v is not None}
            fields = self._defaults | given | {"stream": False}
            schema = ChatRequest if "messages" in fields else CompletionRequest
            return {"line": number} | await offline.answer(service, validate(fields, schema))
        except TailraceError as error:
            if service.engine.failure:
                raise
            self._failures += 1
            # The parser counts lines too, and has only ever seen one.
            message = str(error).replace(" at line 1 column ", " at column ")
            print(f"Line {number}: {message}", file=sys.stderr)
            return {"line": number} | error_body(error)

    def _write(self, result: Json) -> None:
        try:
            self._output.write(msgspec.json.encode(result) + b"\n")
            self._output.flush()
        except OSError as error:
            raise TailraceError(f"Cannot write the results: {error.strerror}.") from None


def _read_lines(path: Path) -> dict[int, bytes]:
    """The lines that are not blank, by number. They stay bytes, so a bad one spoils no other."""
    content = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell writes
        content = content.decode("utf-16", "replace").encode()
    lines = enumerate(content.removeprefix(codecs.BOM_UTF8).splitlines(), 1)
    return {number: line for number, line in lines if line.strip()}
