"""vLLM's and TGI's launch lines mean here what they mean there, or are refused."""

import dataclasses
import json
import os
import shlex

import pytest
from typer.testing import CliRunner

from tailrace import logs
from tailrace.cli import serve
from tailrace.config import EngineSettings, ServerSettings
from tailrace.errors import StartupError
from tailrace.main import cli
from tests.support.server import Server, suspended, wait_until

DEFAULTS = dataclasses.asdict(EngineSettings()) | dataclasses.asdict(ServerSettings())


@pytest.fixture
def launch(monkeypatch):
    """Runs the command up to the loading, and gives the settings that differ from the defaults."""
    started = {}

    async def record(model, engine, server, _listener):
        values = dataclasses.asdict(engine) | dataclasses.asdict(server)
        started.update({k: v for k, v in values.items() if v != DEFAULTS[k]}, model=model)

    def launch(line):
        started.clear()
        result = CliRunner().invoke(cli, ["serve", *shlex.split(line)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return dict(started)

    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(serve, "_run", record)
    monkeypatch.setattr(serve, "_bind", lambda _: open(os.devnull))  # noqa: SIM115
    monkeypatch.setattr(serve.signal, "signal", lambda *_: None)
    monkeypatch.setattr(logs, "configure", lambda _: None)
    return launch


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("--model a/b -tp 2 --dtype half", {"tensor_parallel_size": 2, "dtype": "float16"}),
        (
            "a/b --enable-lora --lora-modules x=c/d y=e --max-loras 2 --max-lora-rank 64",
            {"lora_modules": ["x=c/d", "y=e"], "max_loras": 2, "max_lora_rank": 64},
        ),
        ("a/b --enable-lora --enable-admin", {"enable_lora": True, "enable_admin": True}),
        ("a/b --lora-adapters c/d@v2,y=e", {"lora_modules": ["c/d=c/d@v2", "y=e"]}),
        ("a/b --max_model_len=32k --seed -1", {"max_model_len": 32000, "seed": -1}),
        (
            "a/b --max-model-len 1.5K --enforce-eager",
            {"max_model_len": 1536, "enforce_eager": True},
        ),
        ("a/b --max-model-len auto", {}),
        ("a/b -sc.method qwen3_next_mtp", {"speculate": "mtp"}),
        ("a/b -sc.method ernie_mtp -sc.model a/b", {"speculate": "mtp"}),
        ("a/b --reasoning-config {} --mamba-ssu-algorithm simple", {}),
        ("a/b -sc.method eagle3 -sc.model c/d", {"speculate": "c/d"}),
        ("a/b --spec-method eagle3 --spec-model c/d --spec-tokens 2", {"speculate": "c/d"}),
        ("a/b --kv-cache-dtype fp8_e4m3fn", {"kv_cache_dtype": "fp8"}),
        ("a/b --enable-sleep-mode --enable-admin", {"enable_admin": True}),
        ("a/b --weight-transfer-config.backend nccl --enable-admin", {"enable_admin": True}),
        ("a/b --logprobs-mode processed_logprobs", {"logprobs_mode": "processed_logprobs"}),
        ("a/b --max-model-len -1 --distributed-executor-backend ray", {"executor": "ray"}),
        ("a/b --served-model-name x y z", {"served_model_name": "x", "model_alias": ["y", "z"]}),
        ("--served-model-name x a/b", {"served_model_name": "x"}),
        ("--api-key k a/b", {"api_key": ["k"]}),
        ("a/b --api-key k l/m --api-key=n o", {"api_key": ["k", "l/m", "n", "o"]}),
        ("--async-scheduling a/b --no-enable_prefix_caching", {"enable_prefix_caching": False}),
        ("a/b -q awq_marlin --disable-log-requests", {"quantize": "awq", "log_requests": False}),
        ("""a/b --speculative-config '{"method": "ngram", "x": 1}'""", {"speculate": "ngram"}),
        (
            "a/b --speculative_config.model c/d --speculative-config.num_speculative_tokens 3",
            {"speculate": "c/d"},
        ),
        (
            """a/b --override-generation-config '{"top_k": 2}' """
            "--override-generation-config.top_p 0.5 --generation-config vllm",
            {
                "override_generation_config": '{"top_k": 2, "top_p": 0.5}',
                "generation_config": "vllm",
            },
        ),
        (
            "--model-id a/b --sharded true --num-shard 2 --json-output --speculate 3 -p 80",
            {"tensor_parallel_size": 2, "log_format": "json", "speculate": "ngram", "port": 80},
        ),
        (
            "--model-id a/b --max-total-tokens 99 --max-input-length 50 --max-batch-size 3 "
            "--sharded false --num-shard 2",
            {"max_model_len": 99, "max_input_tokens": 50, "max_num_seqs": 3},
        ),
        (
            "a/b --limit-mm-per-prompt.image 2 --allowed-media-domains a.test b.test "
            "--language-model-only",
            {
                "limit_mm_per_prompt": '{"image": 2}',
                "allowed_media_domains": ["a.test", "b.test"],
                "language_model_only": True,
            },
        ),
    ],
)
def test_a_line_sets_what_it_says(launch, line, settings):
    assert launch(line) == settings | {"model": "a/b"}


def test_flags_with_no_effect_are_logged_once(launch, caplog):
    line = """--block-size 16 --swap-space 4 --enable-auto-tool-choice --tool-call-parser hermes
    --pipeline-parallel-size 1 --distributed-executor-backend mp
    --sharded false --enable-expert-parallel --cpu-offload-gb 0 --max-cpu-loras 64
    --compilation-config {}"""
    with caplog.at_level("INFO"):
        assert launch("m " + shlex.join(line.split()) + " -O3 -cc.a.b=1") == {"model": "m"}
    (message,) = caplog.messages
    assert all(
        message.count(word) == 1 for word in line.split() if "--" in word and "comp" not in word
    )


def test_missing_features_are_refused_together(launch):
    flags = {
        "--cpu-offload-gb": "9",
        "-dp": "2",
        "--kv-cache-dtype": "fp8_e5m2",
        "--logprobs-mode": "raw_logits",
        "--enable-sleep-mode": "",
        "--speculative-config.method": "medusa",
        "--allowed-local-media-path": "/",
        "--lora-target-modules": "q_proj v_proj",
        "--enable-expert-parallel": "-tp 2",
        "--limit-mm-per-prompt.audio": "1",
        "--max-logprobs": "21",
        "--quantization": "gguf",
    }
    with pytest.raises(StartupError) as raised:
        launch("m --block-size 8 " + " ".join(map(" ".join, flags.items())))
    assert all(flag.partition(".")[0] in str(raised.value) for flag in flags)
    assert "--block-size" not in str(raised.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_yields_to_the_command_line(launch, tmp_path, encoding):
    text = """
model: a/b
port: 1
kv-cache-dtype: fp8
tensor_parallel_size: 2
no-enable-prefix-caching: true
trust-remote-code: false
api-key: [one, two]
served-model-name: x
speculative-config: {method: ngram}
compilation-config: '{"a": 1}'
"""
    (tmp_path / "a.yaml").write_text(text, encoding, newline="\r\n")
    rest = f"--config {tmp_path / 'a.yaml'} --kv-cache-dtype auto"
    settings = {"tensor_parallel_size": 2, "enable_prefix_caching": False, "speculate": "ngram"}
    settings |= {"model": "a/b", "port": 1, "api_key": ["one", "two"], "served_model_name": "x"}
    assert launch(rest) == settings
    changed = {"model": "m", "port": 2, "api_key": ["k"]}
    assert launch(f"m --port 2 --api-key k {rest}") == settings | changed


@pytest.mark.parametrize(
    ("line", "file", "words"),
    [
        ("--api-key k secret", "", "Name a model"),
        ("m --apikey secret", "", "did you mean --api-key"),
        ("m --api-key k -secret", "", "no flag -s;"),
        ("m --api-key k --port 1 secret", "", "belong to no flag"),
        ("m --api-key --port 1", "", "--api-key needs a value"),
        ("m --speculative-config secret", "", "--speculative-config"),
        ("m -sc.method mtp -sc.model other", "", "from another checkpoint"),
        ("m --config none.yaml", "", "No such file"),
        ("m --config a.yaml", "port: 1\napi-key: secret: [", "line 2"),
        ("m --config a.yaml", "- secret", "maps flags to values"),
        ("m --config a.yaml", "api-key: 0123", "in quotes"),
        ("m --config a.yaml", "prot: 1", "no flag --prot in a.yaml"),
    ],
)
def test_mistakes_name_no_secret(launch, tmp_path, monkeypatch, line, file, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.yaml").write_text(file)
    with pytest.raises(StartupError, match=words) as raised:
        launch(line)
    assert "secret" not in str(raised.value)


def test_variables_in_and_out(launch):
    os.environ["VLLM_API_KEY"] = "k"
    assert launch("m --hf-token t --otlp-endpoint host:4317") == {"model": "m", "api_key": ["k"]}
    assert os.environ["HF_TOKEN"] == "t"
    assert os.environ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] == "http://host:4317"
    assert launch("m --api-key own")["api_key"] == ["own"]


def test_help_shows_only_our_flags():
    text = CliRunner().invoke(cli, ["serve", "-h"], env={"COLUMNS": "200"}).output
    assert "--enforce-eager" in text
    assert not any(flag in text for flag in ("--block-size", "--max-best-of", "--swap-space"))


@pytest.fixture(scope="module")
def server(tiny_folder):
    line = """--served-model-name first second --disable-log-requests --enforce-eager
    --max-input-tokens 8 --max-best-of 2 --max-stop-sequences 1 --max-top-n-tokens 3
    --max-client-batch-size 2 --max-concurrent-requests 1 --payload-limit 999 --json-output
    --swap-space 4"""
    with Server(tiny_folder, *line.split()) as server:
        yield server


def test_tgis_limits_hold(server):
    def status(**fields):
        body = {"prompt": "x", "max_tokens": 1, "seed": 1} | fields
        return server.http.post("/v1/completions", json=body).status_code

    assert status(prompt=[[1] * 8] * 2, n=2, stop=["a"], logprobs=3) == 200
    for fields in ({"prompt": [1] * 9}, {"prompt": ["a"] * 3}, {"n": 3}, {"stop": ["a", "b"]}):
        assert status(**fields) == 400
    assert (status(logprobs=4), status(user="x" * 999)) == (400, 413)
    with suspended(*server.workers), server.send("/generate_stream", inputs="x"):
        wait_until(lambda: server.metric("num_requests_open"))
        assert status() == 429
    wait_until(lambda: not server.metric("num_requests_open"))
    messages = [json.loads(line)["message"] for line in server.log.splitlines()]
    assert "Request" not in messages
    assert sum("--swap-space" in message for message in messages) == 1


def test_every_name_is_served(server):
    assert [model.id for model in server.openai.models.list()] == ["first", "second"]
    assert server.complete(prompt="x", model="second", seed=1)["model"] == "first"


def test_a_servers_seed_repeats_its_unseeded_requests(tiny_folder):
    def answers():
        sampled = {"inputs": "x", "parameters": {"do_sample": True, "max_new_tokens": 16}}
        with Server(tiny_folder, "--seed", 7) as server:
            texts = [server.choice(prompt="x", ignore_eos=True)["text"] for _ in range(2)]
            return [*texts, server.http.post("/generate", json=sampled).json()["generated_text"]]

    first = answers()
    assert len(set(first)) == 3
    assert answers() == first
