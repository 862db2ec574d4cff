"""Writes answers in the input's order. A file keeps every finished answer through a kill."""

import contextlib
import fcntl
import os
import stat
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ...errors import TailraceError
from .input_file import InputFile
from .job import Job
from .lines import OUTPUT_STARTS, read_stamp

# Names such as /dev/stdout stand for a stream even when the shell has sent it to a file.
_STREAM_FOLDERS = Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd")
_WRITE = os.O_CREAT | os.O_APPEND


@contextlib.contextmanager
def open_output(
    path: Path | None, source: InputFile, overwrite: bool
) -> Iterator["StreamOutput | FileOutput"]:
    """Changes no answer yet, so that an earlier run's outlive a model that fails to load."""
    with contextlib.ExitStack() as stack:
        output: StreamOutput | FileOutput
        if path is None or str(path) == "-":
            _protect(source, os.fstat(sys.stdout.fileno()))
            output = StreamOutput(sys.stdout.fileno(), source.lines)
        else:
            with _reporting(f"open {path}"):
                if exists := path.exists():
                    _protect(source, path.stat())
                if exists and (not path.is_file() or path.absolute().parent in _STREAM_FOLDERS):
                    fd = os.open(path, os.O_WRONLY | _WRITE)
                    stack.callback(os.close, fd)
                    output = StreamOutput(fd, source.lines)
                else:
                    output = FileOutput(path, source.lines, overwrite, stack)
        yield output


class StreamOutput:
    """A pipe or a device, which is only written."""

    def __init__(self, fd: int, numbers: Iterable[int]) -> None:
        self._fd, self._unwritten, self._early = fd, deque(numbers), dict[int, bytes]()

    def unanswered(self, job: Job) -> list[int]:
        return list(self._unwritten)

    def begin(self) -> None:
        """A stream holds no earlier run."""

    def write(self, number: int, line: bytes) -> None:
        self._early[number] = line
        with _reporting("write the results"):
            while self._unwritten and self._unwritten[0] in self._early:
                _write_all(self._fd, self._early.pop(self._unwritten.popleft()))


class _Span(NamedTuple):
    fd: int
    offset: int
    size: int

    def read(self) -> bytes:
        return os.pread(self.fd, self.size, self.offset).rstrip() + b"\n"


class FileOutput:
    """The file is always in order. An answer that is ready before its turn waits in a journal.

    At every moment, each finished answer is whole in the file or in the journal. To replace a
    failed line, the answers after it are copied to the journal before the file is cut there.
    """

    def __init__(
        self, path: Path, numbers: Iterable[int], overwrite: bool, stack: contextlib.ExitStack
    ) -> None:
        self._path, self._overwrite = path, overwrite
        self._unwritten = deque(numbers)
        self._waiting: dict[int, _Span] = {}  # answers that are not yet in their place
        self._jobs: set[str] = set()
        self._cut: int | None = 0  # where the file must be cut before it grows; None once it is
        self._gaps: set[int] = set()  # the lines to redo before that

        is_new = not path.exists()
        self._file = os.open(path, os.O_RDWR | _WRITE, 0o666)
        stack.callback(os.close, self._file)
        self._lock()
        real, mode = path.resolve(), stat.S_IMODE(os.fstat(self._file).st_mode)
        self._journal_path = real.with_name(f".{real.name}.tailrace-journal")
        with _reporting(f"open {self._journal_path}"):
            # Whoever deleted the output wants a fresh start.
            flags = os.O_RDWR | os.O_NOFOLLOW | _WRITE | (os.O_TRUNC if is_new else 0)
            self._journal = os.open(self._journal_path, flags, mode)
        stack.callback(self._close_journal)
        if not overwrite:
            self._read_file()
            self._read_journal()

    def unanswered(self, job: Job) -> list[int]:
        for other in self._jobs - {str(job)}:
            raise self._refusal(f"holds the answers for {job.difference(other)}")
        return [number for number in self._unwritten if number not in self._waiting]

    def begin(self) -> None:
        last = max((n for n, span in self._waiting.items() if span.fd == self._file), default=0)
        self._gaps = {n for n in self._unwritten if n < last and n not in self._waiting}
        with _reporting(f"write {self._path}"):
            if self._overwrite:
                os.ftruncate(self._journal, 0)
            self._catch_up()

    def write(self, number: int, line: bytes) -> None:
        with _reporting(f"write {self._path}"):
            if self._cut is None and number == self._unwritten[0]:
                _write_all(self._file, line)
                self._unwritten.popleft()
            else:
                self._set_aside(number, line)
            self._gaps.discard(number)
            self._catch_up()

    def _catch_up(self) -> None:
        if self._gaps:
            return
        if self._cut is not None:
            for number, span in list(self._waiting.items()):
                if span.fd == self._file:
                    self._set_aside(number, span.read())
            os.fsync(self._journal)
            os.ftruncate(self._file, self._cut)
            self._cut = None
        while self._unwritten and (ready := self._waiting.get(self._unwritten[0])):
            _write_all(self._file, ready.read())
            del self._waiting[self._unwritten.popleft()]

    def _set_aside(self, number: int, line: bytes) -> None:
        offset = os.fstat(self._journal).st_size
        _write_all(self._journal, line)
        self._waiting[number] = _Span(self._journal, offset, len(line))

    def _read_file(self) -> None:
        in_place, looks_ours = 0, True
        for span, line in _lines_of(self._file):
            job, number, failed = read_stamp(line)
            if job:
                self._jobs.add(job)
            elif not failed:
                raise self._refusal("holds something else")
            elif not line.isspace() and not _is_first_part(line):
                looks_ours = False
            if failed or not self._unwritten or number < self._unwritten[0]:
                continue
            is_next = span.offset == in_place and number == self._unwritten[0]
            if is_next and line.endswith(b"\n"):
                in_place += span.size
                self._unwritten.popleft()
            else:
                self._waiting[number] = span
        if not self._jobs and not looks_ours:
            raise self._refusal("holds something else")
        self._cut = in_place

    def _read_journal(self) -> None:
        unwritten = set(self._unwritten)
        for span, line in _lines_of(self._journal):
            if not line.endswith(b"\n"):
                os.ftruncate(self._journal, span.offset)
                break
            job, number, failed = read_stamp(line)
            if job and not failed:
                self._jobs.add(job)
                if number in unwritten:
                    self._waiting.setdefault(number, span)

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TailraceError(
                f"Another run is writing {self._path}; wait for it, or name another file."
            ) from None
        except OSError:  # some cluster file systems have no locks
            pass

    def _close_journal(self) -> None:
        is_empty = not os.fstat(self._journal).st_size
        os.close(self._journal)
        if is_empty or (self._cut is None and not self._waiting):
            with _reporting(f"write {self._path}"):
                os.fsync(self._file)
                self._journal_path.unlink(missing_ok=True)

    def _refusal(self, problem: str) -> TailraceError:
        return TailraceError(
            f"{self._path} {problem}; name another file, or replace it with --overwrite."
        )


def _protect(source: InputFile, target: os.stat_result) -> None:
    if stat.S_ISREG(target.st_mode) and os.path.samestat(source.stat, target):
        raise TailraceError("The output would overwrite the input; name another file.")


def _is_first_part(line: bytes) -> bool:
    """Whether it is all that a run wrote before it was cut short in its first line."""
    starts_alike = any(line[: len(start)] == start[: len(line)] for start in OUTPUT_STARTS)
    return starts_alike and not line.endswith(b"\n")


def _lines_of(fd: int) -> Iterator[tuple[_Span, bytes]]:
    offset = 0
    with open(fd, "rb", closefd=False) as file:
        for line in file:
            yield _Span(fd, offset, len(line)), line
            offset += len(line)


def _write_all(fd: int, data: bytes) -> None:
    """Unbuffered: a kill then loses nothing, and a full disk fails once, not again on closing."""
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(fd, rest) :]


@contextlib.contextmanager
def _reporting(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TailraceError(f"Cannot {action}: {error.strerror}.") from None
