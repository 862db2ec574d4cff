"""What the kernels' shapes depend on."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Chip:
    sm_count: int
    shared_memory: int  # bytes that one program can have
    has_tma: bool  # the tensor memory accelerator; older chips load through pointers
    hopper: bool = False  # only it has wgmma

    @classmethod
    def of(cls, device: torch.device) -> "Chip":
        found: Any = torch.cuda.get_device_properties(device)
        memory = found.shared_memory_per_block_optin
        return cls.with_capability(found.major, found.multi_processor_count, memory)

    @classmethod
    def with_capability(cls, major: int, sm_count: int, shared_memory: int) -> "Chip":
        return cls(sm_count, shared_memory, has_tma=major >= 9, hopper=major == 9)
