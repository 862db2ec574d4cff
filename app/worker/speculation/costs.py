"""What drafts cost on each kind of device, in plain steps, for the scheduler to weigh."""

import torch
from msgspec import structs

from ...models.heads.base import DraftHead
from ...models.spec import MlpSpec, ModelSpec
from ...ops.base import Limits
from ...protocol import Drafter

_LAUNCH_COST = 0.05  # of a draft model's pass, however small the model
_HEAD_LAUNCH_COST = 0.02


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


def describe_head(
    device: torch.device, limits: Limits, head: DraftHead, target: ModelSpec
) -> Drafter:
    """A head never has to catch up, and its passes fill the wait for a verdict."""
    size = _weights_read(head.spec, head.draft_vocab_size) / _weights_read(
        target, target.vocab_size
    )
    drafter = describe_drafter(device, limits, limits.context, size)
    return structs.replace(
        drafter,
        wait_cost=drafter.wait_cost / 4,
        pass_cost=size + _HEAD_LAUNCH_COST,
        prefill_cost=0.0,
        lookahead=1,
    )


def _weights_read(spec: ModelSpec, vocab_size: int) -> int:
    """Roughly, for one token. Sizes in bytes would count idle experts, and miss a shared head."""
    rows = vocab_size
    for layer in spec.layers:
        part = layer.feed_forward
        if isinstance(part, MlpSpec):
            inner = part.size
        else:
            inner = part.routing.top_k * part.experts.size + (
                part.shared.size if part.shared else 0
            )
        rows += 3 * (spec.hidden_size + inner)
    return rows * spec.hidden_size
