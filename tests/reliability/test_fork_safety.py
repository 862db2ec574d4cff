"""What the fork server loads must leave it fit to fork."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import os, torch, triton

def refuse(*_):
    os._exit(7)  # an exception might be caught

for name in ("is_available", "device_count", "current_device", "_lazy_init"):
    setattr(torch.cuda, name, refuse)
type(triton.runtime.driver).active = property(refuse)

from tailrace.ops.cuda.launch import await_inputs, preload
from tailrace.worker.main import import_torch

import_torch()
preload()
assert await_inputs.hash
if not os.fork():  # at which OpenBLAS ends its threads
    os._exit(0)
assert len(os.listdir("/proc/self/task")) == 1
"""


def test_no_import_calls_cuda_or_leaves_a_thread():
    pytest.importorskip("triton")
    environment = os.environ | {"OMP_NUM_THREADS": "4", "TRITON_INTERPRET": "0"}
    subprocess.run([sys.executable, "-c", SCRIPT], env=environment, check=True, timeout=300)
