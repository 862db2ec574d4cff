"""`tailrace generate`."""

import codecs
import json

import pytest

from tests.support.server import run_cli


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
    done = run_cli("generate", tiny_folder, "--input", source, "--output", target, *flags)

    results = {r["line"]: r for r in map(json.loads, target.read_bytes().splitlines())}
    assert list(results) == [1, 3, 4, 5, 6, 7]
    for number, body in good.items():
        assert results[number]["choices"] == [tiny_server.choice(**{"seed": 2} | body)]
    assert results[7]["choices"][0]["message"]["content"] == results[5]["choices"][0]["text"]
    for number in (3, 4, 6):
        assert "error" in results[number]
        assert f"Line {number}: " in done.stderr
    assert (done.returncode, done.stdout) == (1, "")
    assert "Generating: 6/6" in done.stderr
    assert "3 of 6 lines failed" in done.stderr


def test_utf16_is_read_and_answers_go_to_stdout(tiny_folder, tmp_path):
    (tmp_path / "in").write_text('{"prompt": "é", "echo": true, "max_tokens": 0}\r\n', "utf-16")
    done = run_cli("generate", tiny_folder, "--device", "cpu", "--input", tmp_path / "in")
    assert (done.returncode, json.loads(done.stdout)["choices"][0]["text"]) == (0, "é")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "either PROMPT"),
        (["--input", "missing"], "Cannot open missing"),
        (["--input", "in", "--output", "./in"], "overwrite"),
        (["x", "--temperature", "-1"], "temperature"),
    ],
    ids=range(4),
)
def test_mistakes_get_one_sentence_before_the_model_loads(tmp_path, arguments, cause):
    (tmp_path / "in").write_text("{}")
    done = run_cli("generate", "./no-model", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert cause in done.stderr
    assert (tmp_path / "in").read_text() == "{}"
