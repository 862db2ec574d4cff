"""Injects faults into workers. Tests put this folder on PYTHONPATH; the product knows nothing."""

import json
import os
import sys
import time
from pathlib import Path


def install(folder):
    if (once := folder / "unloadable_once").exists() or (folder / "unloadable").exists():
        once.unlink(missing_ok=True)
        os._exit(3)
    while (folder / "held").exists():
        time.sleep(0.02)
    import torch

    from tailrace.worker import startup
    from tailrace.worker.runner import Runner

    if (folder / "in_place").exists():  # a CPU then takes new weights as a GPU does
        startup._keeps_addresses = lambda _: True
    forward = Runner.forward

    def faulty_forward(self, plan):
        step, trigger = forward(self, plan), folder / "once.json"
        for at, start, count in zip(plan.seq_indices, plan.starts, plan.counts, strict=True):
            # A request whose top_k is over 200 is poison, at the position of the excess.
            if start < self.table.sampling[at].top_k - 200 <= start + count:
                raise torch.OutOfMemoryError("injected")
        if trigger.exists():
            fault = json.loads(trigger.read_text())
            rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
            phase = "prefill" if max(plan.counts) > 1 else "decode"
            if (phase, rank) == (fault["phase"], fault["rank"]) and len(plan.seq_indices) >= fault[
                "crowd"
            ]:
                trigger.unlink()
                os.kill(os.getpid(), fault["signal"])
        return step

    Runner.forward = faulty_forward


if any(".worker.fork_server import" in argument for argument in sys.orig_argv):
    os.register_at_fork(after_in_child=lambda: install(Path(os.environ["FAULTS"])))
