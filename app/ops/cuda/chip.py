"""What the kernels' shapes depend on. Nothing is tuned at run time."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Chip:
    processors: int
    shared_memory: int  # bytes that one program can have
    copy_engine: bool  # Hopper's tensor memory accelerator; Ampere loads through pointers
    hopper: bool = False  # later chips lack its tensor core instructions

    @classmethod
    def of(cls, device: torch.device) -> "Chip":
        found: Any = torch.cuda.get_device_properties(device)
        memory = found.shared_memory_per_block_optin
        return cls(found.multi_processor_count, memory, found.major >= 9, found.major == 9)
