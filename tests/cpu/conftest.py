import platform

import pytest
import torch

from tailrace.ops.cpu import CpuOps
from tailrace.ops.reference import ReferenceOps

CPU = torch.device("cpu")
# Each takes other branches of simd.h, and tiles of other shapes.
COMPILERS = {"native": "cc"}
if platform.machine() == "x86_64":
    COMPILERS["sse"] = "cc -mno-avx"
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        COMPILERS["avx2"] = "cc -mno-avx512f"


@pytest.fixture(params=COMPILERS)
def tuned(request, monkeypatch):
    """Makes the tuned ops, for each instruction set that this CPU has."""
    monkeypatch.setenv("CC", COMPILERS[request.param])
    torch.manual_seed(0)
    yield lambda dtype=torch.float32, threads=3: CpuOps(CPU, dtype, threads)
    CpuOps(CPU, torch.float32, 1)


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=str)
def dtype(request):
    return request.param


@pytest.fixture
def both(tuned, dtype):
    return tuned(dtype), ReferenceOps(CPU, dtype)
