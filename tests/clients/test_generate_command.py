"""`tailrace generate` and `tailrace run-batch`."""

import codecs
import json
import os
import signal
import subprocess
import sys

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from tests.support.server import run_cli

KILLED_AFTER_FIVE_LINES = """
import itertools, signal, tailrace.main
from tailrace.cli.batch.output import FileOutput

def write(*arguments, real=FileOutput.write, written=itertools.count(1)):
    real(*arguments)
    if next(written) == 5:
        signal.raise_signal(signal.SIGKILL)

FileOutput.write = write
tailrace.main.main()
"""


def test_a_prompt_streams_to_stdout(tiny_folder, tiny_server):
    flags = "--device", "cpu", "--seed", 4, "--max-tokens", 12
    done = run_cli("generate", tiny_folder, "Héllo", *flags)
    wanted = tiny_server.choice(prompt="Héllo", seed=4, max_tokens=12)["text"]
    assert (done.returncode, done.stdout) == (0, wanted.replace("\r", "\n") + "\n")


def test_a_file_is_answered_in_order_around_its_bad_lines(tiny_folder, tiny_server, tmp_path):
    good = {
        1: {"prompt": "slow\u2028é", "max_tokens": 40, "ignore_eos": True},
        5: {"prompt": "quick", "max_tokens": 1, "seed": 9},
    }
    first, last = (json.dumps(body, ensure_ascii=False).encode() for body in good.values())
    chat = b'{"messages": [{"role": "user", "content": "quick"}], "max_tokens": 1, "seed": 9}'
    lines = [first, b" ", b'{"prompt": "x",', b'{"prompt": "\xe9"}', last, b'{"n": 0}', chat, b""]
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes(codecs.BOM_UTF8 + b"\r\n".join(lines))
    target.write_text("an earlier run\n")
    flags = "--device", "cpu", "--seed", 2, "--chat-template", "<s>{{ messages[0].content }}"
    files = "--input", source, "--output", target, "--overwrite"
    done = run_cli("generate", tiny_folder, *files, *flags)

    results = {r["line"]: r for r in map(json.loads, target.read_bytes().splitlines())}
    assert list(results) == [1, 3, 4, 5, 6, 7]
    for number, body in good.items():
        assert results[number]["choices"] == [tiny_server.choice(**{"seed": 2} | body)]
    assert results[7]["choices"][0]["message"]["content"] == results[5]["choices"][0]["text"]
    for number in (3, 4, 6):
        assert "error" in results[number]
        assert f"Line {number}: " in done.stderr
    assert "not UTF-8" in results[4]["error"]["message"]
    assert (done.returncode, done.stdout) == (1, "")
    assert "Generating: 6/6" in done.stderr
    assert "3 of 6 lines failed" in done.stderr


def test_a_killed_job_resumes_and_redoes_what_failed(tiny_folder, tiny_server, tmp_path):
    bodies = [
        {"prompt": f"é{n}", "max_tokens": 12, "seed": n, "ignore_eos": True} for n in range(12)
    ]
    bodies[1]["prompt"] = "too long for the first run " * 3
    source, target = tmp_path / "in", tmp_path / "out"
    source.write_text("".join(json.dumps(body) + "\r\n" for body in bodies), "utf-16")
    command = ["generate", tiny_folder, "--device", "cpu", "--input", source, "--output", target]
    narrow = "--max-model-len", "64", "--max-num-seqs", "1"
    first = subprocess.run([sys.executable, "-c", KILLED_AFTER_FIVE_LINES, *command, *narrow])
    assert first.returncode == -signal.SIGKILL
    before = target.read_bytes().split(b"\n")[:-1]
    assert len(before) == 5
    assert "error" in json.loads(before.pop(1))

    done = run_cli(*command)
    assert done.returncode == 0, done.stderr
    after = target.read_bytes().splitlines()
    assert set(before) < set(after)  # with their random ids, so they were not computed again
    assert [json.loads(line)["choices"] for line in after] == [
        [tiny_server.choice(**body)] for body in bodies
    ]
    assert sorted(os.listdir(tmp_path)) == ["in", "out"]


def test_run_batch_reads_and_writes_openai_lines(tiny_folder, tiny_server):
    body = {"model": "m", "max_tokens": 5, "seed": 1}
    text = {"method": "POST", "url": "/v1/completions", "body": body | {"prompt": "Hi"}}
    chat = body | {"messages": [{"role": "user", "content": "Hi"}]}
    lines = [
        text | {"custom_id": "text"},
        text | {"custom_id": "chat", "url": "/v1/chat/completions", "body": chat},
        text | {"custom_id": "url", "url": "/v1/images"},
        text | {"custom_id": "method", "method": "GET"},
        text | {"custom_id": "body", "body": []},
        text | {"custom_id": "model", "body": {"prompt": "Hi", "model": "other"}},
        text | {"custom_id": "text"},
        {"prompt": "Hi"},
    ]
    flags = "--served-model-name", "m", "--chat-template", "<s>{{ messages[0].content }}"
    files = "-i", "-", "-o", "/dev/stdout", "--model", tiny_folder, "--device", "cpu"
    done = run_cli("run-batch", *files, *flags, input="\n".join(map(json.dumps, lines)))

    results = [json.loads(line) for line in done.stdout.split("\n")[:-1]]
    assert [r["custom_id"] for r in results] == [line.get("custom_id") for line in lines]
    assert all(r.keys() == {"id", "custom_id", "response", "error"} for r in results)
    assert len({r["id"] for r in results}) == len(lines)
    assert [r["response"]["status_code"] for r in results] == [
        200,
        200,
        400,
        400,
        400,
        404,
        400,
        400,
    ]
    causes = [r["error"] and r["error"]["param"] for r in results]
    assert causes == [None, None, "url", "method", "body", "model", "custom_id", "custom_id"]
    wanted = tiny_server.choice(prompt="Hi", max_tokens=5, seed=1)["text"]
    assert Completion(**results[0]["response"]["body"]).choices[0].text == wanted
    assert ChatCompletion(**results[1]["response"]["body"]).choices[0].message.content == wanted


def test_a_full_disk_gets_one_sentence(tiny_folder):
    files = "--input", "-", "--output", "/dev/full"
    done = run_cli("generate", tiny_folder, "--device", "cpu", *files, input='{"prompt": "x"}')
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert done.stderr.endswith("Error: Cannot write the results: No space left on device.\n")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "either PROMPT"),
        (["--input", "in", "--output", "./in", "--overwrite"], "overwrite the input"),
        (["x", "--temperature", "-1"], "temperature"),
    ],
    ids=range(3),
)
def test_mistakes_get_one_sentence_before_the_model_loads(tmp_path, arguments, cause):
    (tmp_path / "in").write_text("{}")
    done = run_cli("generate", "./no-model", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert cause in done.stderr
    assert (tmp_path / "in").read_text() == "{}"
