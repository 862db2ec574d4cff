"""Launches kernels so that they overlap, and compiles them side by side.

On Hopper a kernel may start before the one ahead of it has ended. Until it calls `await_inputs` it
may read only what no kernel of the step writes, such as weights and plans, and may write nothing.
At least one program of every kernel must call it, so that the wait passes down the chain.
"""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from .triton_cache import CheckedCache

triton.knobs.cache.manager_class = triton.knobs.cache.manager_class or CheckedCache

_compiling: ContextVar[dict[int, Any] | None] = ContextVar("compiling", default=None)
_starting: list[Future[Any]] = []


@triton.jit
def await_inputs() -> None:
    """Then let the next kernel in."""
    if cuda_capability_geq(9):
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def admit_next(EARLY: tl.constexpr) -> None:
    """Lets the next kernel in even before `await_inputs`, so that a matmul can read ahead."""
    if EARLY and cuda_capability_geq(9):
        tl.extra.cuda.gdc_launch_dependents()


@cache
def start_triton() -> None:
    """It hashes itself and builds its driver before its first kernel. Do that while loading."""
    pool = ThreadPoolExecutor()
    _starting.append(pool.submit(triton.runtime.cache.triton_key))
    _starting.append(pool.submit(lambda: triton.runtime.driver.active))
    pool.shutdown(wait=False)


@triton.jit
def prefetch(first: tl.tensor, BYTES: tl.constexpr) -> None:
    """Has one thread ask for these bytes in L2. Both arguments are multiples of 16."""
    if cuda_capability_geq(9):
        tl.inline_asm_elementwise(
            "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0;"
            " @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
            "=r,l,r",
            [first.to(tl.int64), tl.full((), BYTES, tl.int32)],
            tl.int32,
            False,
            1,
        )


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    while _starting:
        _starting.pop().result()
    # The compiler would choose which multiplies to fuse with adds, and not alike in every kernel.
    options |= {"enable_fp_fusion": False, "launch_pdl": _overlaps()}
    if (compiling := _compiling.get()) is None:
        kernel[grid](*args, **options)
    else:
        compiled = kernel.warmup(*args, grid=grid, **options)
        compiling[id(compiled)] = compiled


@contextlib.contextmanager
def compile_only() -> Iterator[None]:
    """Inside, no kernel runs. Each is compiled on a thread instead, and all are ready after."""
    kernels, device = dict[int, Any](), torch.cuda.current_device()
    with ThreadPoolExecutor(initializer=torch.cuda.set_device, initargs=(device,)) as pool:
        token = _compiling.set(kernels)
        try:
            with triton.AsyncCompileMode(pool):
                yield
        finally:
            _compiling.reset(token)
        compiled = [
            k.result() if isinstance(k, triton.FutureKernel) else k for k in kernels.values()
        ]
        # Launchers are C modules of one name. Threads may build them, but would mix up their loads.
        build = triton.runtime.driver.active.launcher_cls
        list(pool.map(lambda kernel: build(kernel.src, kernel.metadata), compiled))
    for kernel in compiled:
        _ = kernel.run  # loads it, which a graph could not record


def preload() -> None:
    """Do the part of loading kernels that needs no GPU: Triton hashes itself and their source."""
    triton.runtime.cache.triton_key()
    with contextlib.suppress(ImportError):  # it needs cuda.bindings
        importlib.import_module(".matmul.streamed", __package__)
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{__package__}."):
            for kernel in vars(module).values():
                if isinstance(kernel, triton.JITFunction):
                    _ = kernel.cache_key


@cache
def _overlaps() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0)
