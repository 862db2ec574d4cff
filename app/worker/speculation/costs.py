"""What drafts cost on each kind of device, in plain steps, for the scheduler to weigh."""

import torch

from ...ops.base import Limits
from ...protocol import Drafter

_LAUNCH_COST = 0.05  # of a draft model's pass, however small the model


def describe_drafter(
    device: torch.device, limits: Limits, max_position: int, relative_size: float = 0.0
) -> Drafter:
    """`relative_size` is a draft model's weights over the large model's, or 0 for n-grams."""
    if device.type == "cuda":  # bound by memory, so that tokens are nearly free and idling is not
        tokens, token_cost, wait_cost, tokens_per_pass = 32, 0.005, 0.08, 256
    else:
        tokens, token_cost, wait_cost, tokens_per_pass = 16, 0.08, 0.0, 12
    return Drafter(
        is_model=relative_size > 0,
        max_tokens=min(tokens, limits.tokens),
        max_position=max_position,
        token_cost=token_cost,
        wait_cost=wait_cost,
        pass_cost=relative_size and relative_size + _LAUNCH_COST,
        prefill_cost=relative_size / tokens_per_pass,
    )
