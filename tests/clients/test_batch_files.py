"""A batch's input and output files, with no model."""

import itertools
import json
import os
import random
import shutil
import sys
from pathlib import Path

import pytest

from tailrace import TailraceError
from tailrace.cli.batch.input_file import read_input
from tailrace.cli.batch.job import Job
from tailrace.cli.batch.lines import classify
from tailrace.cli.batch.output import open_output
from tailrace.cli.batch.run import answer_file
from tailrace.config import EngineSettings

JOB = Job("a", "b", "c")
PLAIN = '{"prompt": "é\u2028"}'
NUMBERS = range(1, 7)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").write_text(f"{PLAIN}\n" * len(NUMBERS))


def run(order=NUMBERS, failing=(), job=JOB, overwrite=False, target="out", finished=None):
    """Answers what is open, in this order, and returns each line's new answer."""
    source, finished = read_input(Path("in")), {} if finished is None else finished
    lines = classify(source.lines, False)
    with open_output(Path(target), source, overwrite) as output:
        unanswered = output.unanswered(job)
        output.begin()
        for number in (n for n in order if n in unanswered):
            result = TailraceError("No.") if number in failing else {"id": os.urandom(8).hex()}
            output.write(number, line := lines[number].output(job, result))
            if number not in failing:
                assert finished.setdefault(number, line) == line, "an answer was lost"
    return finished


class Killed(BaseException):
    pass


def kill_at(step, patch):
    """That change to a file happens by half, and no later one happens at all."""
    steps = itertools.count()

    def mortal(real):
        def call(*arguments):
            if (now := next(steps)) < step:
                return real(*arguments)
            if now == step and real.__name__ == "write":
                real(arguments[0], arguments[1][: len(arguments[1]) // 2])
            raise Killed

        return call

    for name in ("write", "ftruncate", "fsync", "unlink"):
        patch.setattr(os, name, mortal(getattr(os, name)))


@pytest.mark.parametrize("line", [PLAIN, '{"custom_id": "x", "body": {}}'], ids=["plain", "openai"])
def test_no_answer_is_lost_wherever_runs_are_killed(line, monkeypatch):
    Path("in").write_text(f"{line}\n" * len(NUMBERS))
    monkeypatch.setattr(os, "fsync", lambda _: None)  # slow, and only a power cut could tell
    shuffler = random.Random(0)
    for steps in itertools.product(range(14), range(18)):
        Path("out").unlink(missing_ok=True)
        finished = {}
        for step, failing in zip(steps, [(2, 5), (5,)], strict=True):
            with monkeypatch.context() as patch:
                kill_at(step, patch)
                try:
                    run(shuffler.sample(NUMBERS, len(NUMBERS)), failing, finished=finished)
                except Killed:
                    continue
        run(finished=finished)
        written = Path("out").read_bytes().splitlines(keepends=True)
        assert len(written) == len(NUMBERS)
        assert all(written[number - 1] == answer for number, answer in finished.items())
        assert not any(json.loads(answer).get("error") for answer in written)
        assert sorted(os.listdir()) == ["in", "out"]


@pytest.mark.parametrize(
    ("damage", "redone"),
    [
        (lambda lines: lines, []),
        (lambda lines: [*lines[:5], lines[5][:-1]], []),
        (lambda lines: [*lines[::-1], b"\n", *lines], []),
        (lambda lines: [lines[0], *lines[2:]], [2]),
        (lambda lines: [*lines[:4], lines[4][:20] + b"\n", lines[5]], [5]),
        (lambda lines: [*lines[:4], b"\0" * 50], [5, 6]),
    ],
)
def test_only_what_is_missing_is_redone(damage, redone):
    first = run()
    Path("out").write_bytes(b"".join(damage(list(first.values()))))
    second = run()
    assert list(second) == redone
    assert Path("out").read_bytes() == b"".join((first | second).values())
    assert sorted(os.listdir()) == ["in", "out"]


@pytest.mark.parametrize(
    "content", ["notes", '{"line": 1, "choices": []}\n', '{"error": "log"}\n', '{\n"a": 1\n}', "{x"]
)
def test_another_file_is_replaced_only_with_overwrite(content):
    Path("out").write_text(content)
    with pytest.raises(TailraceError, match=r"something else.*--overwrite"):
        run()
    assert (Path("out").read_text(), sorted(os.listdir())) == (content, ["in", "out"])
    assert b"".join(run(overwrite=True).values()) == Path("out").read_bytes()


def test_a_fresh_start_forgets_the_answers_that_were_waiting():
    other = Job("x", "b", "c")
    run(order=[3, 4])
    with pytest.raises(TailraceError, match="another input"):
        run(job=other)
    run(order=[5], job=other, overwrite=True)
    assert list(run(order=[3, 5], job=other)) == [3]
    Path("out").unlink()
    assert list(run()) == list(NUMBERS)


def test_a_second_run_on_one_output_is_refused():
    first = run(order=[1, 3])
    Path("link").symlink_to("out")
    with open_output(Path("out"), read_input(Path("in")), False):
        for options in ({}, {"overwrite": True}, {"target": "link"}):
            with pytest.raises(TailraceError, match="Another run is writing"):
                run(**options)
    assert b"".join(dict(sorted((first | run()).items())).values()) == Path("out").read_bytes()


def test_a_full_disk_is_named_and_loses_nothing(monkeypatch):
    first, write = run(failing=[2]), os.write
    with monkeypatch.context() as patch, open("/dev/full", "wb") as full:
        patch.setattr(os, "write", lambda _, data: write(full.fileno(), data))
        with pytest.raises(TailraceError, match=r"^Cannot write out: No space left on device\.$"):
            run()
    assert list(run()) == [2]
    assert all(line in Path("out").read_bytes() for line in first.values())


def test_a_pipe_is_only_written_and_in_order():
    os.mkfifo("out")
    with open(os.open("out", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        answers = run(order=NUMBERS[::-1])
        assert pipe.read() == b"".join(answers[number] for number in NUMBERS)


def test_the_input_is_never_written_under_any_name(monkeypatch):
    os.link("in", "hard")
    os.symlink("in", "soft")
    with open("in", "a") as appending, open("in") as reading:
        monkeypatch.setattr(sys, "stdout", appending)
        monkeypatch.setattr(sys, "stdin", reading)
        for source, target in [("in", "hard"), ("in", "soft"), ("in", "-"), ("-", "in")]:
            with pytest.raises(TailraceError, match="overwrite the input"):
                answer_file(
                    "./no", EngineSettings(), Path(source), Path(target), {}, overwrite=True
                )
    assert Path("in").read_text() == f"{PLAIN}\n" * len(NUMBERS)


def test_a_job_is_its_input_its_model_and_the_flags_that_change_answers(tiny_folder):
    def rerun(model="model", sampling=None, **settings):
        settings = EngineSettings(**{"chat_template": "template"} | settings)
        answer_file(model, settings, Path("in"), Path("out"), sampling or {}, overwrite=False)

    def refused(cause, **changes):
        with pytest.raises(TailraceError, match=f"answers for {cause};.*--overwrite"):
            rerun(**changes)

    shutil.copytree(tiny_folder, "model")
    Path("template").write_text("a")
    lines = read_input(Path("in")).lines
    answers = run(job=Job.of(lines, "model", EngineSettings(chat_template="template"), {}))
    os.utime("model/model.safetensors", (0, 0))
    Path("in").write_text(f"{PLAIN}\r\n" * len(NUMBERS), "utf-16")
    rerun(os.path.abspath("model"), {"seed": None}, max_num_seqs=3, max_model_len=99)

    refused("other flags", sampling={"seed": 0})
    refused("other flags", quantize="int8")
    Path("template").write_text("b")
    refused("other flags")
    Path("template").write_text("a")
    with open("model/model.safetensors", "r+b") as weights:
        weights.seek(-4, os.SEEK_END)
        weights.write(b"\0\0\0\0")
    refused("another model")
    Path("in").write_text('{"prompt": "x"}\n' * len(NUMBERS))
    refused("another input and another model")
    assert Path("out").read_bytes() == b"".join(answers.values())


def test_overwrite_waits_until_the_model_has_loaded():
    answers = run()
    with pytest.raises(TailraceError, match="no-model"):
        answer_file("./no-model", EngineSettings(), Path("in"), Path("out"), {}, overwrite=True)
    assert Path("out").read_bytes() == b"".join(answers.values())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_input_as_people_save_it(encoding, newline):
    Path("in").write_bytes(newline.join([PLAIN, " ", PLAIN + " "]).encode(encoding))
    assert read_input(Path("in")).lines == {1: PLAIN.encode(), 3: PLAIN.encode()}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf\r\n", "is empty"),
        (b'[{"prompt": "a"}]', "JSON array"),
        (b'[\n{"prompt": "a"},\n{"prompt": "b"}\n]\n', "JSON array"),
        (b'{\n  "prompt": "a"\n}\n', "several lines"),
        (b"\xff\xfe{", "neither UTF-8 nor UTF-16"),
        (None, "No such file"),
    ],
)
def test_input_that_is_not_json_lines(content, cause):
    if content is not None:
        Path("bad").write_bytes(content)
    with pytest.raises(TailraceError, match=cause):
        read_input(Path("bad"))
