import ctypes
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.support.offline import Offline
from tests.support.server import suspended, wait_until

KEY = "secret"
PROMPT = list(range(40, 80))  # over two blocks, so that a stale prefix would show
REQUEST = {"prompt": PROMPT, "max_tokens": 8, "temperature": 1, "seed": 1, "logprobs": 0}
REQUEST |= {"ignore_eos": True, "return_token_ids": True}


def retrained(model):
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.03)
    return model


def post(server, path, status=200, **body):
    response = server.http.post(path, json=body or None)
    assert response.status_code == status, response.text
    return response.json().get("error", {}).get("message")


def bits(server):
    """The prompt's logprobs, which no sampling setting changes, and then a sampled text's."""
    scored = server.choice(**REQUEST | {"echo": True, "max_tokens": 0})
    sampled = server.choice(**REQUEST)
    return scored["logprobs"]["token_logprobs"][1:], sampled["logprobs"]["token_logprobs"]


def fresh_prompt_bits(folder):
    [output] = Offline(folder).run([PROMPT], 1, score=True)
    return [entry.chosen for entry in output.prompt_logprobs]


def kill_worker(server):
    restarts = server.metric("worker_restarts_total")
    server.workers[0].kill()
    wait_until(lambda: server.metric("worker_restarts_total") > restarts)


def pause_during(server, mode, pool, request):
    """Returns the request's future. It has two steps behind it, or three, when the pause comes."""
    with suspended(*server.workers):
        answered = pool.submit(request)
        wait_until(lambda: server.metric("num_requests_running"))
        paused = pool.submit(post, server, f"/pause?mode={mode}&clear_cache=false")
        wait_until(lambda: server.http.get("/is_paused").json()["is_paused"])
    paused.result()
    return answered


def open_store(size):
    listener = socket.create_server(("127.0.0.1", 0))
    port, timeout = listener.getsockname()[1], timedelta(seconds=60)
    options = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
    store = dist.TCPStore("127.0.0.1", port, size, True, timeout, **options)
    info = {"master_address": "127.0.0.1", "master_port": port}
    return store, info | {"rank_offset": 1, "world_size": size}


def describe(tensors):
    info = {"names": list(tensors), "shapes": [list(t.shape) for t in tensors.values()]}
    return info | {"dtype_names": [str(t.dtype).removeprefix("torch.") for t in tensors.values()]}


class UniqueId(ctypes.Structure):
    """NCCL's, as vLLM pickles it."""

    _fields_ = (("internal", ctypes.c_byte * 128),)


class Trainer:
    """Packs its tensors as vLLM's trainer does. `call` takes a route's name and fields."""

    backend = "gloo"
    chunk_bytes = 5000  # so that tensors straddle chunks, and it is no multiple of 16

    def __init__(self, call, ranks=1):
        self.call, (store, info) = call, open_store(ranks + 1)
        info |= {"packed": True, "packed_buffer_size_bytes": self.chunk_bytes}
        with ThreadPoolExecutor(1) as pool:
            info |= {"backend": self.backend}
            joined = pool.submit(call, "init_weight_transfer_engine", init_info=info)
            self.broadcast = self.join(store, ranks + 1)
            joined.result()

    def join(self, store, size):
        group = dist.ProcessGroupGloo(store, 0, size, timedelta(seconds=60))
        return lambda chunk: group.broadcast(chunk.cpu(), 0).wait()

    def send(self, tensors):
        parts = [t.detach().contiguous().view(-1).view(torch.uint8) for t in tensors.values()]
        padded = [torch.nn.functional.pad(part, (0, -len(part) % 16)) for part in parts[:-1]]
        with ThreadPoolExecutor(1) as pool:
            received = pool.submit(self.call, "update_weights", update_info=describe(tensors))
            stream, size, ends = torch.cat([*padded, parts[-1]]), self.chunk_bytes // 16 * 16, {}
            for index, part in enumerate(parts[:-1]):  # a chunk leaves out the padding at its end
                ends[sum(map(len, padded[: index + 1]))] = -len(part) % 16
            for start in range(0, len(stream), size):
                self.broadcast(stream[start : start + size - ends.get(start + size, 0)])
            received.result()

    def update(self, tensors):
        self.call("start_weight_update")
        self.send(tensors)
        self.call("finish_weight_update")
