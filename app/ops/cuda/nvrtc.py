"""Compiles and launches CUDA C++ for Hopper, with libraries that torch's CUDA wheels depend on."""

import ctypes
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from cuda.bindings import driver, nvrtc
from torch import Tensor

from .triton_cache import CheckedCache


class Kernel:
    """Its launches overlap like those of `launch.py`, and it must keep the same rules."""

    def __init__(self, function: Any, most_shared_memory: int) -> None:
        self._function, kinds = function, driver.CUfunction_attribute
        for kind, value in (
            (kinds.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most_shared_memory),
            (kinds.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100),
        ):
            _checked(driver.cuFuncSetAttribute(function, kind, value))

    def __call__(self, programs: int, threads: int, shared_memory: int, *arguments: Any) -> None:
        """Each argument is a tensor, None, a tensor map, a struct, or a list of a struct's ints."""
        overlap, kinds = driver.CUlaunchAttribute(), driver.CUlaunchAttributeID
        overlap.id = kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = programs, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes, config.attrs, config.numAttrs = shared_memory, [overlap], 1
        config.hStream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
        values = list(map(_in_memory, arguments))
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        _checked(driver.cuLaunchKernelEx(config, self._function, ctypes.addressof(addresses), 0))


def type_name(dtype: torch.dtype) -> str:
    """In PTX, for the macro TYPE."""
    return "bf16" if dtype == torch.bfloat16 else "f16"


def load_kernels(
    source: Path, names: Sequence[str], strings: dict[str, str], most_shared_memory: int
) -> list[Kernel]:
    """Each of `strings` becomes a macro."""
    binary, symbols = compile_cached(source, names, strings)
    module = _checked(driver.cuModuleLoadData(binary))
    functions = [_checked(driver.cuModuleGetFunction(module, name.encode())) for name in symbols]
    return [Kernel(function, most_shared_memory) for function in functions]


def compile_cached(
    source: Path, names: Sequence[str], strings: dict[str, str]
) -> tuple[bytes, list[str]]:
    """The binary, and the symbol for each name. They are kept in Triton's cache."""
    options = ["-arch=sm_90a", "-std=c++17", "--fmad=false"]
    options += [f'-D{name}="{text}"' for name, text in strings.items()]
    folders = source.parent, Path(__file__).parent  # where its headers may lie
    headers = [file for folder in folders for file in sorted(folder.glob("*.cuh"))]
    texts = [file.read_text() for file in (source, *headers)]
    key = json.dumps([texts, list(names), options, nvrtc.nvrtcVersion()[1:]])
    cache = CheckedCache(hashlib.sha256(key.encode()).hexdigest())
    binary_file, symbols_file = cache.get_file("kernels.cubin"), cache.get_file("symbols.json")
    if binary_file and symbols_file:
        return Path(binary_file).read_bytes(), json.loads(Path(symbols_file).read_bytes())
    binary, symbols = _compile(source, names, [*options, *(f"-I{folder}" for folder in folders)])
    cache.put(binary, "kernels.cubin")
    cache.put(json.dumps(symbols), "symbols.json")
    return binary, symbols


def _compile(source: Path, names: Sequence[str], options: list[str]) -> tuple[bytes, list[str]]:
    program = _checked(
        nvrtc.nvrtcCreateProgram(source.read_bytes(), source.name.encode(), 0, [], [])
    )
    for name in names:
        _checked(nvrtc.nvrtcAddNameExpression(program, name.encode()))
    if nvrtc.nvrtcCompileProgram(program, len(options), list(map(os.fsencode, options)))[0]:
        log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        raise RuntimeError(log.decode().strip("\0\n"))
    binary = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
    _checked(nvrtc.nvrtcGetCUBIN(program, binary))
    symbols = [_checked(nvrtc.nvrtcGetLoweredName(program, name.encode())) for name in names]
    _checked(nvrtc.nvrtcDestroyProgram(program))
    return bytes(binary), [symbol.decode() for symbol in symbols]


def tensor_map(view: Tensor, box: Sequence[int], swizzled: bool) -> Any:
    """For copies of 16-bit values, which may be swizzled by 128 bytes.

    What lies outside the view reads as zero, but slowly, so a box should fit.
    """
    kinds = driver.CUtensorMapSwizzle
    return _checked(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            view.dim(),
            view.data_ptr(),
            [driver.cuuint64_t(size) for size in reversed(view.shape)],
            [driver.cuuint64_t(2 * stride) for stride in reversed(view.stride()[:-1])],
            [driver.cuuint32_t(size) for size in reversed(box)],
            [driver.cuuint32_t(1)] * view.dim(),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            kinds.CU_TENSOR_MAP_SWIZZLE_128B if swizzled else kinds.CU_TENSOR_MAP_SWIZZLE_NONE,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )


def _in_memory(argument: Any) -> Any:
    if isinstance(argument, driver.CUtensorMap):
        return ctypes.c_char.from_address(argument.getPtr())
    if isinstance(argument, ctypes.Structure):
        return argument
    if isinstance(argument, list):
        return (ctypes.c_int * len(argument))(*argument)
    return ctypes.c_void_p(None if argument is None else argument.data_ptr())


def _checked(answer: tuple[Any, ...]) -> Any:
    status, *values = answer
    if status:
        raise RuntimeError(f"CUDA failed with {status.name}.")
    return values[0] if values else None
