"""`tailrace serve` as a user meets it: installed from a wheel, and given things that are wrong."""

import http.server
import os
import shutil
import socket
import subprocess
import sys
import threading
import tomllib
import zipfile
from pathlib import Path

import psutil
import pytest
from tokenizers import Tokenizer

from tailrace.config import EngineSettings
from tailrace.errors import StartupError
from tailrace.loading.hub import fetch_model
from tests.support import tiny
from tests.support.offline import Offline
from tests.support.server import GPT2, TAILRACE, Server, fork_server_of, run_cli, suspended

ROOT = Path(__file__).parents[1]


def test_a_wheel_serves_beside_a_users_own_modules(tiny_folder, tmp_path):
    source, site, home = (tmp_path / name for name in ("source", "site", "home"))
    shutil.copytree(ROOT / "app", source / "app", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    files = [path for path in (source / "app").rglob("*") if path.is_file()]
    packed = {f"tailrace/{path.relative_to(source / 'app')}" for path in files}
    assert packed <= set(zipfile.ZipFile(wheel).namelist())

    subprocess.run([*pip, "install", "--no-deps", "--target", site, wheel], check=True)
    home.mkdir()
    for name in ("app.py", "torch.py"):
        (home / name).write_text("raise SystemExit('imported from the working directory')")
    environment = os.environ | {
        "PYTHONPATH": str(site),
        "TAILRACE_PORT": "tcp://127.0.0.1:80",
        "TAILRACE_SERVED_MODEL_NAME": "from-a-variable",
    }
    with Server(tiny_folder, command=[site / "bin/tailrace"], cwd=home, env=environment) as server:
        assert server.complete(prompt="Hello")["model"] == "from-a-variable"
        assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()


def assert_one_sentence(done, words):
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert words in done.stderr.splitlines()[-1]
    assert not done.stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["serve"], "Name a model"),
        (["serve", "./no/such/folder", "--port", 0], "neither a folder nor a hub id"),
        (["serve", ROOT / "tests", "--port", 0], "has no config.json"),
        (["serve", "x", "--max-num-seqs", 0], "--max-num-seqs must be at least 1"),
        (["serve", "x", "--kv-cache-tokens", 2**64], "--kv-cache-tokens must be at most"),
        (["serve", "x", "--drain-timeout", "inf"], "--drain-timeout must be at most"),
        (["serve", "x", "--host", ""], "--host is empty"),
        (["serve", "x", "--port", 0, "--speculate", "./ngram"], "--speculate takes ngram, "),
        (["bench", "127.0.0.1", "--workload", "huge"], "no workload 'huge'"),
    ],
)
def test_mistakes(arguments, words):
    assert_one_sentence(run_cli(*arguments), words)


def test_the_version_is_the_projects():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert run_cli("--version").stdout == project["version"] + "\n"


def test_a_taken_port_and_a_silent_one(tiny_folder):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        port = ours.getsockname()[1]
        assert_one_sentence(run_cli("bench", f"127.0.0.1:{port}"), "is the server running")
        ours.listen()
        assert_one_sentence(run_cli("serve", tiny_folder, "--port", port), "--port")


def test_a_port_is_held_while_loading_and_taken_over_from_a_past_server(tiny_folder):
    with socket.create_server(("127.0.0.1", 0)) as past:
        port = past.getsockname()[1]
        with socket.create_connection(("127.0.0.1", port)):
            past.accept()[0].close()  # whoever closes first keeps the port for a minute
    command = [*TAILRACE, "serve", tiny_folder, "--port", str(port), "--device", "cpu"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as first:
        try:
            with suspended(fork_server_of(first)):
                assert_one_sentence(run_cli("serve", tiny_folder, "--port", port), "--port")
            assert any("Serving" in line for line in first.stderr)
        finally:
            first.kill()


def test_a_workers_refusal_reaches_the_user(tiny_model, tmp_path):
    tiny.edit_json(tiny.save(tiny_model, tmp_path) / "config.json", num_hidden_layers=3)
    done = run_cli(
        "serve", "--model-id", tmp_path, "--port", 0, "--num-shard", 2, "--device", "cpu"
    )
    assert_one_sentence(done, "lacks the tensor")


def test_tables_that_outgrow_the_host_are_a_mistake_too(tiny_model, tmp_path):
    tiny.edit_json(tiny.save(tiny_model, tmp_path) / "config.json", max_position_embeddings=2**17)
    process = psutil.Process()
    limits = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 2**32, limits[1]))
    try:
        with pytest.raises(StartupError, match=r"does not fit.*--max-num-seqs"):
            Offline(tmp_path, max_num_seqs=16_000)  # a token table of 8 GB
    finally:
        process.rlimit(psutil.RLIMIT_AS, limits)


@pytest.mark.parametrize(
    ("status", "code", "words"),
    [
        (403, "GatedRepo", "is gated"),
        (404, "RepoNotFound", "check the spelling"),
        (404, "RevisionNotFound", "--revision"),
    ],
)
def test_what_the_hub_refuses(status, code, words, tmp_path):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        local = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        done = run_cli("serve", "some/model", "--port", 0, env=os.environ | local)
        hub.shutdown()
    assert_one_sentence(done, words)


def test_an_old_tokenizer_format_is_converted(tmp_path):
    fetched = fetch_model(GPT2, EngineSettings())
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(fetched / name)
    assert_one_sentence(run_cli("serve", tmp_path, "--port", 0), "no other usable tokenizer")

    backend = Tokenizer.from_file(str(fetched / "tokenizer.json"))
    backend.model.save(str(tmp_path))  # vocab.json and merges.txt
    with Server(tmp_path) as server:
        reply = server.http.post("/tokenize", json={"prompt": "Héllo world"}).json()
    assert reply["tokens"] == backend.encode("Héllo world").ids


def test_a_cached_model_needs_no_network():
    fetch_model(GPT2, EngineSettings())
    with Server(GPT2, env=os.environ | {"HF_HUB_OFFLINE": "1"}) as server:
        assert (
            server.choice(prompt="One, two, three,", temperature=0, max_tokens=1)["text"] == " four"
        )
