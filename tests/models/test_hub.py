"""Downloads from a hub on loopback, and what the cache can stand in for."""

import itertools
import json
import signal
import subprocess
import sys
import threading

import pytest

from tailrace.config import EngineSettings
from tailrace.errors import StartupError
from tailrace.loading.hub import fetch_folder, fetch_model
from tests.support.hub import Hub

INDEX = json.dumps({"weight_map": {"a": "part[1].safetensors", "b": "part2.safetensors"}}).encode()
NEEDED = {
    name: name.encode()
    for name in (
        *("config.json", "hf_quant_config.json", "part[1].safetensors", "part2.safetensors"),
        *("tokenizer.json", "tekken.json", "tokenizer.model.v3", "vocab.json", "merges.txt"),
        "additional_chat_templates/tool_use.jinja",
    )
} | {"model.safetensors.index.json": INDEX}
SPARE = dict.fromkeys(
    ["pytorch_model.bin", "consolidated.safetensors", "original/tokenizer.model", "model.py"], b"x"
)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", f"http://me:s3cret@127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        hub.push(NEEDED | SPARE)
        yield hub


def fetch():
    return fetch_model("some/model", EngineSettings())


def test_an_adapter_comes_with_its_weights_and_then_from_the_cache(hub, monkeypatch):
    files = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"1"}
    hub.push(files | {"adapter_model.bin": b"2", "optimizer.pt": b"3"})
    assert contents(folder := fetch_folder("some/adapter", EngineSettings())) == files
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert fetch_folder("some/adapter", EngineSettings()) == folder


@pytest.mark.parametrize("first", ["model.safetensors", "part1.safetensors"])
def test_shards_beside_the_usual_file_come_only_if_it_is_one_of_them(hub, first):
    index = json.dumps({"weight_map": {"a": first, "b": "model_mtp.safetensors"}}).encode()
    files = dict.fromkeys(
        ["config.json", "model.safetensors", first, "model_mtp.safetensors"], b"1"
    )
    hub.push(files | {"model.safetensors.index.json": index})
    assert ("model_mtp.safetensors" in contents(fetch())) == (first == "model.safetensors")


def contents(folder):
    files = [file for file in folder.rglob("*") if file.is_file()]
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def test_the_needed_files_come_from_one_commit_and_then_from_the_cache(hub, monkeypatch, capfd):
    def move_the_branch(handler):
        if "/resolve/" in handler.path:
            hub.push(dict.fromkeys(NEEDED, b"newer"))

    hub.intercept = move_the_branch
    folder = fetch()
    assert contents(folder) == NEEDED
    assert not capfd.readouterr().err  # progress bars would break a log

    hub.intercept = lambda handler: handler.answer(401)  # as for a private model
    assert fetch() == folder

    hub.intercept = lambda _: False
    hub.commits.popitem()
    hub.requests.clear()
    assert fetch() == folder
    assert sum("some/model" in path for _, path in hub.requests) == 1

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert fetch() == folder


def test_a_download_that_fails_gives_its_cause_or_the_last_whole_commit(hub):
    def refuse_weights(handler):
        return handler.path.endswith(".safetensors") and handler.answer(418)

    first = {"config.json": b"1", "quantize_config.json": b"2", "gptq-4bit.safetensors": b"3"}
    hub.push(first)
    hub.intercept = refuse_weights
    with pytest.raises(StartupError, match=r"could not be downloaded.*418"):
        fetch()
    hub.intercept = lambda _: False
    assert contents(fetch()) == first

    hub.push(first | {"config.json": b"4", "gptq-4bit.safetensors": b"5"})
    hub.intercept = refuse_weights
    assert contents(fetch()) == first


@pytest.mark.parametrize(
    ("password", "token", "words"),
    [
        ("s3cret", "hf_s3cret", "418"),
        ("s3cret/s3cret", "hf_s3cret", "percent-encoded"),
        (None, "hf_s3cret\x0bs3cret", "could not be downloaded"),
    ],
)
def test_no_secret_is_printed(hub, monkeypatch, capfd, caplog, password, token, words):
    login = f"me:{password}@" if password else ""
    monkeypatch.setenv("HF_ENDPOINT", f"http://{login}127.0.0.1:{hub.server_port}")
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.setenv("HF_DEBUG", "1")  # the client then logs every request
    caplog.set_level("DEBUG")
    hub.intercept = lambda handler: handler.answer(418)
    with pytest.raises(StartupError, match=words) as raised:
        fetch()
    assert "s3cret" not in "".join([str(raised.value), caplog.text, *capfd.readouterr()])


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_stalled_download_ends_with_its_process_and_leaves_no_part(hub, tmp_path, ending):
    """Other files begin and end meanwhile. A part that another program is writing stays."""
    shards = {f"{number}.safetensors": b"%017d" % number for number in range(1000)}
    index = json.dumps({"weight_map": {name: name for name in shards}}).encode()
    hub.push(shards | {"config.json": b"{}", "model.safetensors.index.json": index})
    foreign = tmp_path / "hub/models--some--model/blobs/0.incomplete"
    foreign.parent.mkdir(parents=True)
    foreign.touch()
    gets, stalled, over = itertools.count(), threading.Event(), threading.Event()

    def stall(handler):
        if handler.command == "GET" and handler.path.endswith(".safetensors") and next(gets) == 9:
            handler.answer(200, b"part", {"Content-Length": "17"})
            stalled.set()
            return over.wait(120)

    hub.intercept = stall
    script = """
from tailrace.loading.hub import EngineSettings, fetch_model
fetch_model("some/model", EngineSettings())
"""
    process = subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE)
    try:
        assert stalled.wait(60)
        assert len(list(foreign.parent.glob("*.incomplete"))) > 1
        process.send_signal(ending)
        process.communicate(timeout=60)  # until its child, which shares the pipe, has ended too
        assert process.returncode == -ending
        assert list(tmp_path.rglob("*.incomplete")) == [foreign]
    finally:
        over.set()
        process.kill()
