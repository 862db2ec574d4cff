"""Weights that arrive over torch.distributed."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from tailrace.worker.trainer_group import nccl_id_in
from tests.training.support import (
    REQUEST,
    Trainer,
    UniqueId,
    bits,
    describe,
    fresh_prompt_bits,
    kill_worker,
    pause_during,
    post,
)

NORM = "model.norm.weight"


def join(server):
    return Trainer(lambda name, **fields: post(server, f"/{name}", **fields))


def test_updates_in_parts_and_after_a_crash(server, new_model, new_folder):
    tensors, trainer = dict(new_model.named_parameters()), join(server)
    norm, old = {NORM: tensors.pop(NORM)}, bits(server)
    trainer.call("start_weight_update")
    trainer.send(tensors)
    trainer.send(norm)
    assert bits(server) == old
    trainer.call("finish_weight_update")
    assert (new := bits(server))[0] == fresh_prompt_bits(new_folder)
    trainer.update({NORM: norm[NORM].bfloat16()})
    assert bits(server) != new
    trainer.update(norm)
    assert bits(server) == new

    kill_worker(server)
    assert "send them again" in post(server, "/v1/completions", 503, **REQUEST)
    assert "/init_weight_transfer_engine" in post(server, "/start_weight_update", 409)
    assert server.http.get("/health").status_code == 200  # TRL waits for that
    trainer = join(server)
    trainer.update(tensors)
    assert NORM in post(server, "/v1/completions", 503, **REQUEST)  # it is still the folder's
    trainer.update(norm)
    assert bits(server) == new

    post(server, "/sleep?level=2")
    post(server, "/wake_up")
    post(server, "/v1/completions", 503, **REQUEST)
    trainer.update(tensors | norm)
    assert bits(server) == new


def test_the_packing_of_older_vllm(server, new_model, new_folder):
    tensors, trainer, pending = dict(new_model.named_parameters()), join(server), []
    info = describe(tensors) | {"packed": True, "packed_buffer_size_bytes": 20000}
    trainer.call("start_weight_update")
    with ThreadPoolExecutor() as pool:
        received = pool.submit(trainer.call, "update_weights", update_info=info)
        for count, tensor in enumerate(tensors.values(), 1):
            pending.append(tensor.detach().flatten().view(torch.uint8))
            if sum(map(len, pending)) > 20000 or count == len(tensors):
                trainer.broadcast(torch.cat(pending))
                pending = []
    received.result()
    trainer.call("finish_weight_update")
    assert bits(server)[0] == fresh_prompt_bits(new_folder)


@pytest.mark.parametrize(
    ("tensors", "words"),
    [({NORM: torch.ones(3)}, "has shape [3]"), ({"model.gain": torch.ones(3)}, "model.gain")],
)
def test_tensors_that_do_not_fit_change_nothing(server, new_model, tensors, words):
    old, trainer = bits(server), join(server)
    trainer.call("start_weight_update")
    trainer.send(dict(new_model.named_parameters()) | tensors)
    assert words in post(server, "/finish_weight_update", 400)
    assert bits(server) == old


def test_a_trainer_that_dies_midway_changes_nothing(server, new_model):
    old, trainer = bits(server), join(server)
    trainer.call("start_weight_update")
    trainer.send({NORM: new_model.model.norm.weight})
    del trainer
    info = {"names": ["lm_head.weight"], "dtype_names": ["float32"], "shapes": [[267, 48]]}
    assert "did not arrive" in post(server, "/update_weights", 400, update_info=info)
    post(server, "/finish_weight_update", 409)
    assert bits(server) == old


def test_a_kept_request_goes_on_with_the_new_weights_and_none_of_the_old_cache(server, new_model):
    trainer, [worker] = join(server), server.workers
    with ThreadPoolExecutor() as pool:
        before = server.metric("generation_tokens_total")
        body = REQUEST | {"max_tokens": 12}
        request = pause_during(server, "keep", pool, lambda: server.choice(**body))
        written = int(server.metric("generation_tokens_total") - before)
        trainer.update(dict(new_model.named_parameters()))
        assert written
        assert not request.done()
        post(server, "/resume")
    tokens, logprobs = request.result()["token_ids"], request.result()["logprobs"]["token_logprobs"]
    again = server.choice(**REQUEST | {"prompt": REQUEST["prompt"] + tokens[:written]})
    assert again["logprobs"]["token_logprobs"] == logprobs[written : written + 8]
    assert server.workers == [worker]


@pytest.mark.parametrize("sent_again", [True, False])
def test_a_kept_request_waits_for_lost_tensors_until_the_resume(server, new_model, sent_again):
    trainer, tensors = join(server), dict(new_model.named_parameters())
    trainer.update(tensors)
    wanted, request = server.choice(**REQUEST), partial(server.http.post, "/v1/completions")
    with ThreadPoolExecutor() as pool:
        kept = pause_during(server, "keep", pool, partial(request, json=REQUEST))
        post(server, "/sleep?level=2")
        post(server, "/wake_up")
        if sent_again:
            trainer.update(tensors)
        post(server, "/resume")
    if sent_again:
        assert kept.result().json().get("choices") == [wanted]
    else:
        assert "send them again" in kept.result().json()["error"]["message"]


ADDRESS = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 2}
ONE = {"names": [NORM], "dtype_names": ["float32"], "shapes": [[48]]}


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/init_weight_transfer_engine", {"init_info": ADDRESS | {"world_size": 1}}, "at least 2"),
        ("/init_weight_transfer_engine", {"init_info": ADDRESS | {"backend": "nccl"}}, "gloo"),
        ("/init_weight_transfer_engine", {"init_info": ADDRESS | {"master_port": 0}}, "port"),
        ("/update_weights", {"update_info": ONE | {"shapes": []}}, "equally long"),
        ("/update_weights", {"update_info": ONE | {"dtype_names": ["load"]}}, "dtype_names"),
        ("/start_weight_update", {"is_checkpoint_format": False}, "is_checkpoint_format"),
        ("/update_weights_from_disk", {"model_path": "/" + "a" * 300}, "too long"),
        ("/update_weights_from_disk", {"model_path": ""}, "model_path"),
        ("/sleep?level=3", {}, "level"),
        ("/wake_up?tags=graphs", {}, "tags"),
        ("/pause?mode=stop", {}, "mode"),
    ],
)
def test_bad_calls(admin_server, path, body, words):
    assert words in post(admin_server, path, 400, **body)


class Tripwire:
    def __reduce__(self):
        return pytest.fail, ("the pickle was loaded",)


def test_the_nccl_id_is_read_without_loading_its_pickle():
    wanted = bytes(range(128))
    assert nccl_id_in(pickle.dumps(UniqueId.from_buffer_copy(wanted))) == wanted
    with pytest.raises(ValueError, match="no NCCL id"):
        nccl_id_in(pickle.dumps(Tripwire()))
