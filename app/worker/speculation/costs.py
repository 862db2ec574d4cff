"""What drafts cost on each kind of device, in plain steps, for the scheduler to weigh."""

import torch

from ...ops.base import Limits
from ...protocol import Drafter

_LAUNCH_COST = 0.05  # of a draft model's pass, however small the model


def describe_drafter(
    device: torch.device, limits: Limits, reach: int, relative_size: float = 0.0
) -> Drafter:
    """`relative_size` is a draft model's weights over the large model's, or 0 for n-grams."""
    if device.type == "cuda":  # bound by memory, so that rows are nearly free and idling is not
        rows, row_cost, wait_cost, tokens_per_pass = 32, 0.005, 0.08, 256
    else:
        rows, row_cost, wait_cost, tokens_per_pass = 16, 0.08, 0.0, 12
    return Drafter(
        is_model=relative_size > 0,
        rows=min(rows, limits.tokens),
        reach=reach,
        row_cost=row_cost,
        wait_cost=wait_cost,
        pass_cost=relative_size and relative_size + _LAUNCH_COST,
        reading_cost=relative_size / tokens_per_pass,
    )
