"""What the admin routes and `LLM`'s methods do, with the fields that vLLM and SGLang take."""

from functools import partial
from typing import Annotated, Literal, Self

from pydantic import Base64Bytes, Field, model_validator

from ...engine.control import PauseMode
from ...errors import RequestError
from ...generation.service import Service
from ...protocol import NCCL_ID_BYTES, SLEEPING_PARTS, JoinTrainer, ReceiveTensors
from ..http.body import Schema

_Size = Annotated[int, Field(ge=0, lt=2**40)]


class Operation(Schema):
    async def run(self, service: Service) -> None:
        if service.settings.executor == "ray":
            raise RequestError("A model on the ray executor cannot be paused, changed or woken.")
        await service.engine.control.exclusively(partial(self._run, service))

    async def _run(self, service: Service) -> None:
        raise NotImplementedError


class UpdateFromDisk(Operation):
    """Serve the weights in `model_path`. Open requests end on the old ones first."""

    unsupported = ("abort_all_requests", "keep_pause")

    model_path: str = Field(min_length=1, pattern="^[^\0]*$", max_length=4096)

    async def _run(self, service: Service) -> None:
        await service.engine.updates.from_disk(self.model_path)


class _Packing(Schema):
    """vLLM has these in `init_info` from 0.28 on, and before that in `update_info`."""

    packed: bool = False
    packed_buffer_size_bytes: int = Field(2**30, ge=2**10, lt=2**40)

    @property
    def size(self) -> int:
        return self.packed_buffer_size_bytes if self.packed else 0


class _InitInfo(_Packing):
    unsupported = ("use_load_plan",)

    master_address: str = ""
    master_port: int = Field(0, ge=0, lt=2**16)
    nccl_unique_id_b64: Base64Bytes = b""
    rank_offset: int = Field(ge=1, lt=2**16)
    world_size: int = Field(lt=2**16)
    backend: Literal["nccl", "gloo"] | None = None

    @model_validator(mode="after")
    def _has_one_rendezvous(self) -> Self:
        if bool(self.master_address and self.master_port) == bool(self.nccl_unique_id_b64):
            raise ValueError("give master_address and master_port, or else nccl_unique_id_b64")
        if len(self.nccl_unique_id_b64) not in (0, NCCL_ID_BYTES):
            raise ValueError(f"nccl_unique_id_b64 must hold {NCCL_ID_BYTES} bytes")
        return self


class InitTransfer(Operation):
    """Have every rank join the group in which a trainer is rank 0."""

    init_info: _InitInfo

    async def _run(self, service: Service) -> None:
        info, ranks = self.init_info, service.settings.tensor_parallel_size
        backend = info.backend or default_backend(service)
        if info.rank_offset + ranks > info.world_size:
            raise RequestError(
                f"world_size must be at least {info.rank_offset + ranks}: "
                f"rank_offset, and the {ranks} that /get_world_size gives.",
                "init_info",
            )
        if backend == "nccl" and service.info.device == "cpu":
            raise RequestError("The model is on a CPU, so the backend must be gloo.", "init_info")
        if backend == "gloo" and info.nccl_unique_id_b64:
            raise RequestError("gloo needs master_address and master_port.", "init_info")
        join = JoinTrainer(
            backend,
            info.rank_offset,
            info.world_size,
            info.master_address,
            info.master_port,
            info.nccl_unique_id_b64,
            info.size,
        )
        await service.engine.updates.join_trainer(join)


class StartUpdate(Operation):
    """Begin to collect a trainer's tensors."""

    is_checkpoint_format: Literal[True] = True  # the other format is that of vLLM's kernels

    async def _run(self, service: Service) -> None:
        await service.engine.updates.begin()


class _UpdateInfo(_Packing):
    names: list[str] = Field(min_length=1)
    dtype_names: list[Literal["float32", "bfloat16", "float16", "float64"]]
    shapes: list[list[_Size]]

    @model_validator(mode="after")
    def _has_one_of_each(self) -> Self:
        if not len(self.names) == len(self.dtype_names) == len(self.shapes):
            raise ValueError("names, dtype_names and shapes must be equally long")
        return self


class UpdateWeights(Operation):
    """Receive these tensors, which the trainer broadcasts meanwhile."""

    update_info: _UpdateInfo

    async def _run(self, service: Service) -> None:
        info = self.update_info
        tensors = ReceiveTensors(info.names, list(info.dtype_names), info.shapes, info.size)
        await service.engine.updates.receive(tensors)


class FinishUpdate(Operation):
    """Serve the tensors received. Open requests end first, unless a pause keeps them."""

    async def _run(self, service: Service) -> None:
        await service.engine.updates.finish()


class Pause(Operation):
    """Make new requests wait. Open ones run to their end, fail, or stand still, by `mode`."""

    mode: PauseMode = "wait"
    clear_cache: bool = False

    async def _run(self, service: Service) -> None:
        await service.engine.control.pause(self.mode)
        if self.clear_cache:
            await service.engine.control.forget_prefixes()


class Resume(Operation):
    """End a pause."""

    async def _run(self, service: Service) -> None:
        await service.engine.control.resume()


class Sleep(Operation):
    """Free the GPU. Level 1 keeps the weights in host memory, and level 2 drops them."""

    level: int = Field(1, ge=1, le=2)
    mode: PauseMode = "wait"

    async def _run(self, service: Service) -> None:
        await service.engine.updates.sleep(self.level, self.mode)


class WakeUp(Operation):
    """Take back the memory of the weights, of the cache, or by default of both."""

    tags: list[Literal["weights", "kv_cache"]] = Field([])

    async def _run(self, service: Service) -> None:
        await service.engine.updates.wake(self.tags or SLEEPING_PARTS)


class ResetPrefixCache(Operation):
    """Forget every cached prefix. Open requests go on, with the same output."""

    async def _run(self, service: Service) -> None:
        await service.engine.control.forget_prefixes()


def default_backend(service: Service) -> Literal["nccl", "gloo"]:
    return "gloo" if service.info.device == "cpu" else "nccl"
