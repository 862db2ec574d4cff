"""/update_weights_from_disk gives the bits of a fresh start, or changes nothing."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tailrace import LLM
from tailrace.errors import EngineError, RequestError, StartupError
from tests.support import tiny
from tests.support.server import wait_until
from tests.support.variants import edit_tensors
from tests.training.support import (
    PROMPT,
    REQUEST,
    Trainer,
    bits,
    fresh_prompt_bits,
    kill_worker,
    post,
    retrained,
)

UPDATE = "/update_weights_from_disk"


def test_routes_need_the_flag_and_the_key(server, tiny_server):
    paths = set(server.http.get("/openapi.json").json()["paths"])
    paths -= set(tiny_server.http.get("/openapi.json").json()["paths"])
    assert paths >= {UPDATE, "/update_weights", "/sleep", "/is_sleeping", "/reset_prefix_cache"}
    for path in paths:
        assert tiny_server.http.post(path).status_code == 404
        assert httpx.post(server.url + path, trust_env=False).status_code == 401


def test_open_requests_end_on_the_old_weights_and_later_ones_wait(server, new_folder):
    long = REQUEST | {"max_tokens": 200}
    old, [worker], logged = server.choice(**long), server.workers, len(server.log)
    with ThreadPoolExecutor() as pool:
        worker.suspend()
        try:
            early = pool.submit(server.choice, **long)
            wait_until(lambda: server.metric("num_requests_running"))
            update = pool.submit(post, server, UPDATE, model_path=str(new_folder))
            wait_until(lambda: "Waiting for the open requests" in server.log[logged:])
            later = pool.submit(server.complete, **REQUEST)
            wait_until(lambda: server.metric("num_requests_open") == 2)
        finally:
            worker.resume()
        update.result()
    assert early.result() == old
    assert later.result()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    new = bits(server)
    assert later.result()["choices"][0]["logprobs"]["token_logprobs"] == new[1]
    assert new[0] == fresh_prompt_bits(new_folder)
    assert server.workers == [worker]
    kill_worker(server)
    assert bits(server) == new


def without(name):
    return lambda folder: edit_tensors(folder, lambda ts: {n: ts[n] for n in ts.keys() - {name}})


def truncated(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda folder: tiny.tiny_llama(hidden_size=96).save_pretrained(folder), "config.json"),
        (lambda folder: tiny.edit_json(folder / "config.json", rms_norm_eps=0.1), "eps"),
        (without("model.layers.1.mlp.down_proj.weight"), "lacks the tensor"),
        (truncated, "Cannot read"),
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (shutil.rmtree, "/model"),
    ],
)
def test_weights_that_do_not_fit_change_nothing(server, new_folder, tmp_path, spoil, words):
    before, workers = bits(server), server.workers
    spoil(folder := shutil.copytree(new_folder, tmp_path / "model"))
    assert words in post(server, UPDATE, 400, model_path=str(folder))
    assert server.complete(**REQUEST)["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert (bits(server), server.workers) == (before, workers)


def test_a_crash_while_the_trainer_saves_over_the_folder(server, tiny_folder, new_folder, tmp_path):
    post(server, UPDATE, model_path=str(folder := shutil.copytree(tiny_folder, tmp_path / "m")))
    shutil.copytree(new_folder, folder, dirs_exist_ok=True)
    kill_worker(server)
    assert UPDATE in post(server, "/v1/completions", 503, **REQUEST)
    post(server, UPDATE, model_path=str(folder))
    assert bits(server)[0] == fresh_prompt_bits(new_folder)


def test_llm_with_quantized_experts_on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    sizes = tiny.LLAMA | {"hidden_size": 96, "intermediate_size": 128, "num_local_experts": 4}
    sizes |= {"tie_word_embeddings": True}
    first = tiny.save(model := tiny.random_model("mixtral", **sizes), tmp_path / "first")
    tensors = {name: each.clone() for name, each in model.named_parameters()}
    retrained(model).save_pretrained(tmp_path / "second")
    with LLM(first, device="cpu", num_shard=2, quantize="int8") as llm:

        def generate():
            return llm.generate(PROMPT, max_tokens=4, seed=0, logprobs=1)

        fresh = generate()
        llm.update_weights_from_disk(tmp_path / "second")
        assert (second := generate()) != fresh
        with pytest.raises(RequestError, match=r"no config\.json"):
            llm.update_weights_from_disk(tmp_path)
        llm.sleep(level=2)
        assert llm.is_sleeping()
        with pytest.raises(EngineError, match="asleep"):
            generate()
        llm.wake_up()
        llm.reset_prefix_cache()
        assert generate() == second
        llm.pause()
        assert llm.is_paused()
        trainer = Trainer(lambda name, **fields: getattr(llm, name)(**fields), ranks=2)
        trainer.update(model.state_dict())  # which also has the tied table as lm_head
        trainer.update(tensors)
        llm.resume()
        assert generate() == fresh


def test_ray_is_refused_by_name(tiny_folder):
    with pytest.raises(StartupError, match="--enable-admin does not work with --executor ray"):
        LLM(tiny_folder, enable_admin=True, executor="ray")
