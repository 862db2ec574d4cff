"""A trainer's client for `tailrace serve --enable-admin`, in the protocol that TRL speaks to vLLM.

It sends over gloo, so the trainer may be on a CPU or on the server's own GPU. See docs/training.md.
"""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import httpx
import torch
import torch.distributed as dist

_TIMEOUT = timedelta(seconds=60)
_ATTEMPTS = 3


class Sampler:
    def __init__(self, url: str, model: torch.nn.Module, address: str = "127.0.0.1") -> None:
        """The server reaches this process at `address`."""
        if address == "127.0.0.1":
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        key = os.environ.get("TAILRACE_API_KEY")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._http = httpx.Client(base_url=url, headers=headers, timeout=600)
        self._model, self._address = model, address
        self._group: dist.ProcessGroupGloo | None = None

    def generate(self, prompts: list[list[int]], **options: Any) -> list[dict[str, Any]]:
        """Each choice has `token_ids`, and their logprobs. With a seed, a retry gives the same."""
        body = {"prompt": prompts, "logprobs": 0, "return_token_ids": True, **options}
        for _ in range(_ATTEMPTS):
            response = self._http.post("/v1/completions", json=body)
            if response.status_code != 503:
                break
            self.send_weights()  # a worker has died, and our weights with it
        return _checked(response)["choices"]

    def send_weights(self) -> None:
        self._post("/pause")
        try:
            for _ in range(_ATTEMPTS - 1):
                try:
                    return self._send_weights()
                except RuntimeError:  # new workers are in no group
                    self._group = None
            return self._send_weights()
        finally:  # or a refusal would leave other clients waiting for ever
            self._post("/resume")

    def _send_weights(self) -> None:
        group = self._group = self._group or self._join()
        tensors = {name: each.detach() for name, each in self._model.named_parameters()}
        info = {
            "names": list(tensors),
            "dtype_names": [str(each.dtype).removeprefix("torch.") for each in tensors.values()],
            "shapes": [list(each.shape) for each in tensors.values()],
        }
        self._post("/start_weight_update")
        with ThreadPoolExecutor(1) as pool:  # the call returns once the last tensor has arrived
            received = pool.submit(self._post, "/update_weights", update_info=info)
            for tensor in tensors.values():
                group.broadcast(tensor.cpu().contiguous(), 0).wait()
            received.result()
        self._post("/finish_weight_update")

    def _join(self) -> dist.ProcessGroupGloo:
        size = _checked(self._http.get("/get_world_size"))["world_size"] + 1
        listener = socket.create_server((self._address, 0))  # torch would listen everywhere
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            *(self._address, port, size, True, _TIMEOUT),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        info = {"master_address": self._address, "master_port": port, "backend": "gloo"}
        info |= {"rank_offset": 1, "world_size": size}
        with ThreadPoolExecutor(1) as pool:
            joined = pool.submit(self._post, "/init_weight_transfer_engine", init_info=info)
            group = dist.ProcessGroupGloo(store, 0, size, _TIMEOUT)
            joined.result()
        return group

    def _post(self, path: str, **body: Any) -> None:
        _checked(self._http.post(path, json=body))


def _checked(response: httpx.Response) -> Any:
    if response.is_error:
        raise RuntimeError(f"{response.url.path} gave {response.status_code}: {response.text}")
    return response.json()
