"""Injects faults into workers. Tests put this folder on PYTHONPATH; the product knows nothing."""

import json
import os
import sys
from pathlib import Path


def install(folder):
    if (folder / "unloadable").exists():
        os._exit(3)
    import torch

    from tailrace.worker.native import DecoderRunner

    forward = DecoderRunner.forward

    def faulty_forward(self, plan):
        step, trigger = forward(self, plan), folder / "once.json"
        for row, start, count in zip(plan.rows, plan.starts, plan.counts, strict=True):
            # A request whose top_k is over 200 is poison, at the position of the excess.
            if start < self.table.sampling[row].top_k - 200 <= start + count:
                raise torch.OutOfMemoryError("injected")
        if trigger.exists():
            fault = json.loads(trigger.read_text())
            rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
            phase = "prefill" if max(plan.counts) > 1 else "decode"
            if (phase, rank) == (fault["phase"], fault["rank"]) and len(plan.rows) >= fault[
                "crowd"
            ]:
                trigger.unlink()
                os.kill(os.getpid(), fault["signal"])
        return step

    DecoderRunner.forward = faulty_forward


if any(".worker.main import" in argument for argument in sys.orig_argv):
    install(Path(os.environ["FAULTS"]))
