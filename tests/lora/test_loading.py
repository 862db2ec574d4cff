"""Adapters that come and go while the model runs."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tailrace.errors import StartupError
from tailrace.protocol import DropAdapter, LoadAdapter
from tests.lora.support import STYLES, crowd, save_adapter
from tests.lora.test_engine import TARGETS
from tests.lora.test_server import TEXT, peft_tokens, streamed_logprobs
from tests.speculation.heads import Eagle
from tests.speculation.support import generate
from tests.support import tiny
from tests.support.hybrids import save_hybrid
from tests.support.offline import Offline
from tests.support.server import Server
from tests.support.variants import VARIANTS
from tests.training.support import pause_during

PROMPT = list(TEXT.encode())


@torch.inference_mode()
def load(engine, number, folder):
    files = {file.name: file.read_bytes() for file in folder.glob("adapter_*")}
    engine.runner.adapters.run(LoadAdapter(number, "new", str(folder), files))


@pytest.mark.parametrize(
    "name", ["llama-tied-pickled", "gemma4", "qwen3-moe", "deepseek-v3", "flan-t5", "qwen3_5"]
)
def test_the_same_bits_as_from_the_start(name, tmp_path):
    model = VARIANTS[name].save(tmp_path) if name in TARGETS else save_hybrid(name, tmp_path)
    folder = tmp_path / "adapter"
    save_adapter(model, folder, r=5, target_modules=TARGETS.get(name, "all-linear"))
    wanted = Offline(tmp_path, adapters=[folder]).run_each(crowd(1), 4)
    engine = Offline(tmp_path, enable_lora=True, max_lora_rank=5)
    assert engine.run_each(crowd(0), 4) == wanted[1:] != wanted[:1]
    load(engine, 0, folder)
    assert engine.run_each(crowd(1), 4) == wanted


def test_the_rank_is_bounded(tiny_folder, adapters):
    engine = Offline(tiny_folder, enable_lora=True, max_lora_rank=32)
    with pytest.raises(StartupError, match=r"rank is 33.*--max-lora-rank"):
        load(engine, 0, list(adapters)[1])
    engine.runner.adapters.run(DropAdapter(0))
    with pytest.raises(StartupError, match="--max-lora-rank"):
        Offline(tiny_folder, adapters=adapters, max_lora_rank=32)


@pytest.fixture(scope="module")
def server(tiny_folder):
    flags = "--served-model-name tiny --enable-admin --enable-lora --max-loras 2 -tp 2"
    with Server(tiny_folder, *flags.split()) as server:
        yield server


def post(server, verb, name, path=None, **fields):
    body = {"lora_name": name} | ({} if path is None else {"lora_path": str(path)}) | fields
    return server.http.post(f"/v1/{verb}_lora_adapter", json=body)


def answer(server, name):
    """The tokens, and how many of the prompt's came from the cache."""
    body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 6, "return_token_ids": True}
    reply = server.complete(model=name, **body)
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply["choices"][0]["token_ids"], cached


def listed(server):
    return [card.id for card in server.openai.models.list()]


def test_new_weights_under_an_old_name(server, adapters):
    for number, (folder, model) in enumerate(adapters.items()):
        if number == 1:
            assert post(server, "load", "x", folder).status_code == 400
        if number == 2:
            assert "removed" in post(server, "unload", "x").text
        assert "added" in post(server, "load", "x", folder, load_inplace=number % 2 == 1).text
        wanted = peft_tokens(model, PROMPT)
        assert [answer(server, "x"), answer(server, "x")] == [(wanted, 0), (wanted, 64)]
    assert listed(server) == ["tiny", "x"]
    assert [post(server, "unload", "x").status_code for _ in range(2)] == [200, 404]
    assert listed(server) == ["tiny"]
    assert (
        server.http.post("/v1/completions", json={"model": "x", "prompt": "a"}).status_code == 404
    )


def test_a_bad_adapter_changes_nothing(server, adapters, tmp_path):
    folder, model = next(iter(adapters.items()))
    assert post(server, "load", "kept", folder).is_success
    save_adapter(tiny.tiny_llama(hidden_size=24), tmp_path / "other", **STYLES[0])
    cut, dora = (shutil.copytree(folder, tmp_path / name) for name in ("cut", "dora"))
    (cut / "adapter_model.safetensors").write_bytes(b"\1" * 99)
    tiny.edit_json(dora / "adapter_config.json", use_dora=True)
    workers = server.workers
    for name, path, cause in [
        ("kept", tmp_path / "other", "another base"),
        ("kept", cut, str(cut)),
        ("kept", dora, "use_dora"),
        ("kept", tmp_path, "adapter_config.json"),
        ("kept", "/" + "a" * 5000, "path"),
        ("kept", "", "lora_path"),
        ("tiny", folder, "has that name"),
        ("", folder, "lora_name"),
    ]:
        refused = post(server, "load", name, path, load_inplace=True)
        assert (refused.status_code, cause in refused.text) == (400, True), refused.text
    assert (listed(server), server.workers) == (["tiny", "kept"], workers)
    assert answer(server, "kept")[0] == peft_tokens(model, PROMPT)
    assert post(server, "unload", "kept").is_success


def test_a_stream_keeps_its_adapter_through_a_change_and_a_crash(server, adapters, tmp_path):
    (first, _), (second, model), *_ = adapters.items()
    folder, workers = shutil.copytree(first, tmp_path / "step"), server.workers
    body = {"model": "s", "prompt": TEXT, "seed": 1, "max_tokens": 40, "ignore_eos": True}
    body |= {"logprobs": 0, "stream": True}
    assert post(server, "load", "s", folder).is_success
    wanted = streamed_logprobs(server.http.post("/v1/completions", json=body))
    with ThreadPoolExecutor() as pool:
        kept = pause_during(
            server, "keep", pool, lambda: server.http.post("/v1/completions", json=body)
        )
        assert post(server, "load", "s", second, load_inplace=True).is_success
        shutil.rmtree(folder)
        workers[1].kill()
        assert server.http.post("/resume").is_success
    assert streamed_logprobs(kept.result()) == wanted
    assert answer(server, "s")[0] == peft_tokens(model, PROMPT)


def test_beside_a_draft_head(tmp_path):
    """The head shares the embedding and the head, which have room for adapters."""
    model = tiny.tiny_llama(num_hidden_layers=8)
    folder, head = tiny.save(model, tmp_path / "model"), tmp_path / "head"
    head.mkdir()
    Eagle(model, (2, 4, 5)).save(head)
    save_adapter(model, tmp_path / "adapter", **STYLES[2])
    wanted, _ = generate(Offline(folder, adapters=[tmp_path / "adapter"]), crowd(1), tokens=12)
    engine = Offline(folder, enable_lora=True, speculate=str(head))
    load(engine, 0, tmp_path / "adapter")
    assert generate(engine, crowd(1), tokens=12)[0] == wanted
    assert engine.engine.stats.draft_tokens
