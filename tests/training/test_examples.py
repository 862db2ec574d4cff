"""The loops in examples/, and TRL, against a real server."""

import importlib
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.conftest import lacking
from tests.training.support import KEY, PROMPT, REQUEST, bits, kill_worker


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module


@pytest.fixture
def trl(monkeypatch):
    if not importlib.util.find_spec("trl"):
        lacking("trl")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # or it reports its use
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")


def test_one_seed_gives_the_same_rollouts_through_traffic_and_a_crash(server, tiny_folder, example):
    def train():
        return example("grpo_loop").train(str(tiny_folder), server.url, 3, seed=7, rate=0.01)

    def traffic(done):
        served = 0
        while not done.is_set():
            body = REQUEST | {"prompt": "The answer is", "n": 3, "seed": served}
            served += server.http.post("/v1/completions", json=body).is_success
        return served

    untrained, quiet = bits(server), list(train())
    assert bits(server) != untrained
    assert max(step["logprob_gap"] for step in quiet) < 1e-4
    with ThreadPoolExecutor() as pool:
        others, steps = pool.submit(traffic, done := threading.Event()), train()
        try:
            disturbed = [next(steps)]
            kill_worker(server)
            disturbed += steps
        finally:
            done.set()
    assert others.result()
    assert disturbed == quiet


def test_the_sampler_resumes_a_server_that_refuses_its_tensors(server, example):
    with pytest.raises(RuntimeError, match="/finish_weight_update gave 400"):
        example("sampler").Sampler(server.url, torch.nn.Linear(2, 2)).send_weights()
    assert not server.http.get("/is_paused").json()["is_paused"]


@pytest.mark.usefixtures("trl")
def test_grpo_trainer(server, tiny_folder, tiny_model, example, tmp_path):
    trainer = example("grpo_trl").train(str(tiny_folder), server.url, 3, 0.01, str(tmp_path))

    def logprobs(model):
        logits = model(torch.tensor([PROMPT[:-1]], device=model.device)).logits[0].cpu()
        return logits.log_softmax(1)[range(len(PROMPT) - 1), PROMPT[1:]]

    served = torch.tensor(bits(server)[0])
    assert (served - logprobs(trainer.model.eval())).abs().max() < 1e-4
    assert (served - logprobs(tiny_model)).abs().max() > 0.1


@pytest.mark.usefixtures("trl")
def test_the_calls_of_trls_client_that_need_no_nccl(server, monkeypatch):
    from trl.generation import vllm_client

    with pytest.raises(ImportError, match="vLLM is not installed"):
        vllm_client.VLLMClient(server.url)
    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda: True)
    headers = {"Authorization": f"Bearer {KEY}"}
    monkeypatch.setattr("requests.sessions.default_headers", lambda: headers)
    client = vllm_client.VLLMClient(server.url)
    assert client.get_world_size() == 1
    assert client.get_server_info()["model_config"]["logprobs_mode"] == "processed_logprobs"
    client.reset_prefix_cache()
    rollouts = client.generate([PROMPT], n=2, max_tokens=8, generation_kwargs={"seed": 1})
    assert rollouts["prompt_ids"] == [PROMPT]
    assert [logprob for [logprob] in rollouts["logprobs"][0]] == bits(server)[1]
    monkeypatch.setattr(vllm_client, "get_ip", lambda: "127.0.0.1", raising=False)
    with pytest.raises(NotImplementedError, match="needs a CUDA device"):
        client.init_communicator("cpu")
