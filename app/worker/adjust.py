"""What changes logits before a draw: biases, penalties, bans and grammar masks.

All are functions of the token table, so a sequence that is computed again sees the same ones.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from ..ops.base import Ints, Ops
from ..protocol import MAX_DRAFTS
from .tables import SequenceTable, has_penalties


def adjust(
    ops: Ops,
    table: SequenceTable,
    scores: Tensor,
    seq_indices: Ints,
    lengths: Ints,
    ends: Tensor,
    masks: dict[int, bytes],
) -> None:
    """Change float32 `scores` in place. Row i follows `ends[i]` tokens of its sequence.

    `lengths` are the same on the host, where a draft head's lack the drafts just accepted.
    """
    samplings = [table.sampling[at] for at in seq_indices]
    early = lengths - table.prompt_lens[seq_indices] < [
        sampling.min_tokens for sampling in samplings
    ]
    biases = [
        table.biases[at][phase] for at, phase in zip(seq_indices, early.tolist(), strict=True)
    ]
    if len(joined := np.concatenate(biases)):
        owners = np.arange(len(seq_indices)).repeat(list(map(len, biases)))
        cells = ops.upload(owners * scores.shape[1] + joined["token"])
        scores.view(-1)[cells] += ops.upload(joined["amount"].copy())
    if any(map(has_penalties, samplings)):
        _penalize(ops, table, scores, seq_indices, ends, lengths.max() + MAX_DRAFTS)
    if masks:
        _mask(ops, scores, masks)


def _penalize(
    ops: Ops, table: SequenceTable, scores: Tensor, seq_indices: Ints, ends: Tensor, longest: int
) -> None:
    """Repetition counts the prompt too; presence and frequency only the output."""
    samplings = [table.sampling[at] for at in seq_indices]
    amounts = [(s.repetition_penalty, s.presence_penalty, s.frequency_penalty) for s in samplings]
    repetition, presence, frequency = ops.upload(np.array(amounts, np.float32)).split(1, dim=1)
    owners, prompt_ends = ops.upload(np.stack([seq_indices, table.prompt_lens[seq_indices]]))
    history = table.tokens[owners, :longest].long()
    positions = torch.arange(history.shape[1], device=ops.device)
    known = (positions < ends[:, None]) & (history < scores.shape[1])
    history.clamp_(max=scores.shape[1] - 1)

    def occurrences(counted: Tensor) -> Tensor:
        return torch.zeros_like(scores).scatter_add_(1, history, counted.float())

    discouraged = torch.where(scores > 0, scores / repetition, scores * repetition)
    torch.where(occurrences(known) > 0, discouraged, scores, out=scores)
    counts = occurrences(known & (positions >= prompt_ends[:, None]))
    scores -= counts * frequency
    scores -= counts.clamp_(max=1).mul_(presence)


def _mask(ops: Ops, scores: Tensor, masks: dict[int, bytes]) -> None:
    packed = np.full((len(scores), -(-scores.shape[1] // 8)), 0xFF, np.uint8)
    for index, mask in masks.items():
        packed[index] = np.frombuffer(mask, np.uint8, packed.shape[1])
    ceilings = _ceilings(ops.device).index_select(0, ops.upload(packed.ravel()).int())
    scores.clamp_(max=ceilings.view(len(scores), -1)[:, : scores.shape[1]])


@cache
def _ceilings(device: torch.device) -> Tensor:
    """For each byte of a mask, the most that its eight tokens may score."""
    allowed = torch.arange(256)[:, None] >> torch.arange(8) & 1
    return torch.where(allowed == 1, torch.inf, -torch.inf).to(device)
