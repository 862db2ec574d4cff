"""One rank's process: load the model, then run the steps that the front process plans."""

import gc
import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from queue import SimpleQueue

import torch

from .errors import StartupError
from .models.runner import Runner
from .models.startup import load_runner
from .protocol import (
    HEADER,
    Failed,
    FromWorker,
    Masks,
    Start,
    StepPlan,
    StepResult,
    ToWorker,
    frame,
    to_worker,
)


class Channel:
    """The socket to the front process, served by threads so that the step loop never waits."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self.inbox: SimpleQueue[ToWorker] = SimpleQueue()
        self.results: SimpleQueue[Callable[[], StepResult]] = SimpleQueue()
        for loop in (self._receive, self._send_results):
            threading.Thread(target=_exit_after, args=(loop,), daemon=True).start()

    def send(self, message: FromWorker) -> None:
        self._socket.sendall(frame(message))

    def _receive(self) -> None:
        stream = self._socket.makefile("rb")
        while header := stream.read(HEADER.size):
            self.inbox.put(to_worker.decode(stream.read(*HEADER.unpack(header))))

    def _send_results(self) -> None:
        while True:
            wait_for_result = self.results.get()
            self.send(wait_for_result())


def _exit_after(loop: Callable[[], None]) -> None:
    """Run `loop`, then end the process at once, whatever its other threads are stuck in."""
    try:
        loop()
    except ConnectionError:
        pass  # the front process is gone
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _run_steps(channel: Channel, runner: Runner, reports: bool) -> None:
    while True:
        plan = channel.inbox.get()
        assert isinstance(plan, StepPlan)
        forward = runner.forward(plan)
        masks = channel.inbox.get() if plan.awaits_masks else Masks({})
        assert isinstance(masks, Masks)
        result = runner.sample(forward, masks.allowed)
        if reports:  # every rank samples the same tokens
            channel.results.put(result)


@torch.inference_mode()
def _serve() -> None:
    channel = Channel(int(sys.argv[1]))
    start = channel.inbox.get()
    assert isinstance(start, Start)
    leads = start.rank == 0
    try:
        runner, ready = load_runner(start, channel.send if leads else lambda _: None)
    except StartupError as error:
        channel.send(Failed(str(error)))
        return
    gc.freeze()  # a full collection over torch's objects would stall a step
    channel.send(ready)
    _run_steps(channel, runner, reports=leads)


def main() -> None:
    _exit_after(_serve)
