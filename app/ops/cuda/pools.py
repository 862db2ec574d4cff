"""GPU memory that can be given back and taken again at the same addresses, so graphs stay valid."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

_Allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
_Free = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
_PAGE_BYTES = 2**21  # torch asks for whole ones

_POOLS: list["Pool"] = []  # torch keeps their callbacks' addresses for good


class Pool:
    """A pool of torch's allocator, whose segments are virtual memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._sizes: dict[int, int] = {}  # of the segments, by address
        self._mapped: set[int] = set()
        self._callbacks = _Allocate(self._allocate), _Free(self._free)
        addresses = (ctypes.cast(each, ctypes.c_void_p).value or 0 for each in self._callbacks)
        self._allocator = torch._C._cuda_customAllocator(*addresses)
        self._pool = torch.cuda.MemPool(self._allocator)
        self.id = self._pool.id
        _POOLS.append(self)

    @contextlib.contextmanager
    def filling(self) -> Iterator[None]:
        """Once only. Torch never empties a pool, so segments left unused are dropped here."""
        with torch.cuda.use_mem_pool(self._pool):
            yield
        torch.cuda.synchronize()
        for segment in torch.cuda.memory_snapshot(self.id):
            if not segment["active_size"]:
                self._unmap(segment["address"])
                del self._sizes[segment["address"]]

    def contents(self) -> list[Tensor]:
        """The bytes of each tensor in the pool."""
        blocks = (block for each in torch.cuda.memory_snapshot(self.id) for block in each["blocks"])
        used = (block for block in blocks if block["state"] == "active_allocated")
        return [self._view(block["address"], block["size"]) for block in used]

    def release(self) -> None:
        torch.cuda.synchronize()
        for address in list(self._mapped):
            self._unmap(address)

    def restore(self) -> None:
        """To zeros. Raises MemoryError if the GPU has no room."""
        for address, size in self._sizes.items():
            if address not in self._mapped:
                self._map(address, size)
                self._view(address, size).zero_()

    def _allocate(self, size: int, device: int, stream: int) -> int | None:
        size += -size % _PAGE_BYTES
        address = int(_checked(driver.cuMemAddressReserve(size, _PAGE_BYTES, 0, 0)))
        try:
            self._map(address, size)
        except MemoryError:
            _checked(driver.cuMemAddressFree(address, size))
            return None  # which torch reports as usual
        self._sizes[address] = size
        return address

    def _free(self, address: int, size: int, device: int, stream: int) -> None:
        """Never called, since the pool lasts as long as the process."""

    def _map(self, address: int, size: int) -> None:
        kind, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for each in (kind, access):
            each.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            each.location.id = self._device.index
        handle = _checked(driver.cuMemCreate(size, kind, 0))
        _checked(driver.cuMemMap(address, size, 0, handle, 0))
        _checked(driver.cuMemRelease(handle))  # the memory now lasts as long as the mapping
        _checked(driver.cuMemSetAccess(address, size, [access], 1))
        self._mapped.add(address)

    def _unmap(self, address: int) -> None:
        _checked(driver.cuMemUnmap(address, self._sizes[address]))
        self._mapped.remove(address)

    def _view(self, address: int, size: int) -> Tensor:
        storage = torch._C._construct_storage_from_data_pointer(address, self._device, size)
        return torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)


def _checked(answer: tuple[Any, ...]) -> Any:
    status, *values = answer
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError
    if status:
        raise RuntimeError(f"CUDA failed with {status.name}.")
    return values[0] if values else None
