"""Chooses a rank's device, number format, ops, collectives and step limits."""

import logging

import torch

from ..config import EngineSettings
from ..errors import StartupError
from ..loading.model_config import ModelConfig
from ..models.spec import ModelSpec, T5Spec
from ..ops.base import FP8, Limits, Ops
from ..ops.cpu import CpuOps
from ..ops.cpu.library import BuildError
from ..ops.cpu.threads import thread_count
from ..ops.reference import ReferenceOps
from ..sharding.group import DistributedGroup, Group

log = logging.getLogger(__name__)

_LONGEST_DEFAULT = 2**20  # the token table and RoPE's grow with the context, at the cache's cost
_TABLE_CELLS = 2**31  # the token table is indexed in 32 bits


def open_device(settings: EngineSettings, rank: int) -> torch.device:
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        torch.set_num_threads(thread_count(settings.tensor_parallel_size))
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise StartupError("PyTorch sees no CUDA GPU; check the driver, or use --device cpu.")
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot record graphs
    return device


def ranks_per_device(settings: EngineSettings, device: torch.device) -> int:
    if settings.executor == "ray" and device.type == "cuda":
        return 1  # Ray gives each rank a GPU of its own
    devices = torch.cuda.device_count() if device.type == "cuda" else 1
    return -(-settings.tensor_parallel_size // devices)


def join_group(settings: EngineSettings, rank: int, rendezvous: str, device: torch.device) -> Group:
    size = settings.tensor_parallel_size
    if size == 1:
        return Group()
    nccl = device.type == "cuda" and ranks_per_device(settings, device) == 1
    if device.type == "cuda" and not nccl and rank == 0:
        log.warning("There are fewer GPUs than ranks, so ranks share them over gloo. It is slow.")
    return DistributedGroup(rank, size, rendezvous, device, "nccl" if nccl else "gloo")


def choose_dtype(
    settings: EngineSettings,
    config: ModelConfig,
    device: torch.device,
    spec: ModelSpec | T5Spec | None = None,
) -> torch.dtype:
    name: str = settings.dtype
    if name == "auto" and device.type == "cpu":
        name = "float32"
    elif name == "auto":
        inner = config.text_config().text("dtype", "torch_dtype", default="")
        half = config.text("dtype", "torch_dtype", default=inner) == "float16"
        half |= not _has_tuned_kernels(device)
        name = "float16" if half and not (spec and spec.overflows_float16) else "bfloat16"
    dtype: torch.dtype = getattr(torch, name)
    check_dtype(dtype, config, spec)
    _check_cache_dtype(settings, name, config, spec)
    return dtype


def _check_cache_dtype(
    settings: EngineSettings, dtype: str, config: ModelConfig, spec: ModelSpec | T5Spec | None
) -> None:
    asked = settings.kv_cache_dtype
    if not _wants_fp8_cache(settings):
        if asked not in ("auto", dtype):
            raise StartupError(
                f"--kv-cache-dtype {asked} needs --dtype {asked}, but the model runs in {dtype}."
            )
    elif settings.attention == "flash-attn":
        raise StartupError("flash-attn reads no FP8 cache; drop --kv-cache-dtype or --attention.")
    elif not isinstance(spec, ModelSpec):
        raise StartupError(
            f"{config.text('model_type')!r} models have no FP8 cache, which is for the native "
            "decoder-only families; drop --kv-cache-dtype."
        )


def _wants_fp8_cache(settings: EngineSettings) -> bool:
    return settings.kv_cache_dtype in ("fp8", "fp8_e4m3")


def check_dtype(dtype: torch.dtype, config: ModelConfig, spec: ModelSpec | T5Spec | None) -> None:
    if dtype == torch.float16 and spec and spec.overflows_float16:
        name = config.text("model_type").capitalize()
        raise StartupError(f"{name} overflows in float16; use --dtype bfloat16 or float32.")


def choose_ops(settings: EngineSettings, device: torch.device, dtype: torch.dtype) -> Ops:
    ops = _back_end(settings, device, dtype)
    if _wants_fp8_cache(settings):
        ops.cache_dtype = FP8
    return ops


def _back_end(settings: EngineSettings, device: torch.device, dtype: torch.dtype) -> Ops:
    """The GPU back ends are imported late, since CPU builds of torch come without Triton."""
    tuned = device.type == "cuda" and dtype != torch.float32 and _has_tuned_kernels(device)
    if settings.attention == "flash-attn":
        if not tuned:
            raise StartupError(
                "--attention flash-attn needs a GPU (Ampere or later) and a 16-bit --dtype."
            )
        from ..ops.cuda.flash import FlashOps

        return FlashOps(device, dtype)
    if tuned:
        from ..ops.cuda import CudaOps

        return CudaOps(device, dtype)
    if device.type == "cuda":
        log.warning("The tuned kernels need a 16-bit dtype and Ampere or later; this will be slow.")
        return ReferenceOps(device, dtype)
    try:
        return CpuOps(device, dtype, thread_count(settings.tensor_parallel_size))
    except BuildError as error:
        log.warning(
            "The tuned CPU kernels are unavailable (%s), so this will be slow; "
            "install GCC or Clang, or name one in CC.",
            error,
        )
    return ReferenceOps(device, dtype)


def choose_limits(
    settings: EngineSettings, device: torch.device, max_positions: int, extrapolates: bool
) -> Limits:
    context = settings.max_model_len or min(max_positions, _LONGEST_DEFAULT)
    if context > max_positions and not extrapolates:
        raise StartupError(
            f"--max-model-len is {context}, but the model reaches only {max_positions} tokens."
        )
    if (settings.max_num_seqs + 1) * (context + 1) > _TABLE_CELLS:
        raise StartupError(
            f"{settings.max_num_seqs} sequences of {context} tokens are more than a worker can "
            "index; lower --max-num-seqs or --max-model-len until their product is under 2 billion."
        )
    tokens = settings.max_num_batched_tokens or (8192 if device.type == "cuda" else 512)
    return Limits(min(tokens, settings.max_num_seqs * context), settings.max_num_seqs, context)


def _has_tuned_kernels(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)
