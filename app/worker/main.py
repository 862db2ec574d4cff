"""One rank's process: load the model, then run the steps that the front process plans."""

import ctypes
import gc
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import TYPE_CHECKING

from .. import logs
from ..errors import StartupError
from ..protocol import (
    HEADER,
    Admission,
    Failed,
    FromWorker,
    Masks,
    Proposed,
    Sampling,
    Start,
    StepPlan,
    StepResult,
    ToWorker,
    frame,
    to_worker,
)

if TYPE_CHECKING:
    from .control import Commands
    from .runner import Runner
    from .startup import LoadedModel

log = logging.getLogger(__name__)

_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15


class Channel:
    """The socket to the front process, served by threads so that the step loop never waits."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)  # a compiler that we start must not keep it open
        self.inbox: SimpleQueue[ToWorker] = SimpleQueue()
        self.results: SimpleQueue[Callable[[], StepResult | Proposed]] = SimpleQueue()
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
        log.exception("A worker failed")
        os._exit(1)
    os._exit(0)


def _run_steps(channel: Channel, model: "LoadedModel", commands: "Commands", reports: bool) -> None:
    while True:
        plan = channel.inbox.get()
        if not isinstance(plan, StepPlan):
            assert not isinstance(plan, Start | Masks)
            channel.send(commands(plan))  # no step is in flight, so no result is being sent
            continue
        forward = model.runner.forward(plan)
        if reports and forward.proposed:
            channel.results.put(forward.proposed)
        masks = channel.inbox.get() if plan.awaits_masks else Masks({})
        assert isinstance(masks, Masks)
        result = model.runner.sample(forward, masks.allowed)
        if reports:  # every rank samples the same tokens
            channel.results.put(result)


def _try_a_step(runner: "Runner") -> None:
    """Run one step before Ready, so that later crashes implicate a request."""
    admission = Admission(0, [0], 1, Sampling(), source=[0])
    plan = StepPlan([admission], seq_indices=[0], starts=[0], counts=[1], sampled=[0])
    runner.sample(runner.forward(plan), {})()


def import_torch() -> None:
    """And our modules that need it. The garbage collector is left off."""
    os.environ["TORCH_BLAS_PREFER_CUBLASLT"] = "1"  # choosing it later prints a warning
    gc.disable()  # imports leave no garbage worth the search
    from . import control, startup  # noqa: F401


def _serve(descriptor: int) -> None:
    channel = Channel(descriptor)
    import_torch()  # under Ray it takes seconds, while the channel watches the front process
    import torch

    from .control import Commands
    from .startup import LoadedModel

    gc.enable()
    start = channel.inbox.get()
    assert isinstance(start, Start)
    leads = start.rank == 0
    with torch.inference_mode():
        try:
            model = LoadedModel(start, channel.send if leads else lambda _: None)
            _try_a_step(model.runner)
        except StartupError as error:
            channel.send(Failed(str(error)))
            threading.Event().wait()  # exiting would make the other ranks fail noisily too
        gc.freeze()  # a full collection over torch's objects would stall a step
        channel.send(model.ready)
        _run_steps(channel, model, Commands(model), reports=leads)


def become(name: bytes) -> None:
    """Take this name, and die with the parent: a frozen process never sees its socket close."""
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    libc.prctl(_PR_SET_NAME, name)


def run(descriptor: int) -> None:
    become(b"tailrace-worker")
    _exit_after(lambda: _serve(descriptor))


def main() -> None:
    logs.configure(sys.argv[2])
    run(int(sys.argv[1]))
