"""Gated DeltaNet, one token at a time, so that every sum has a fixed shape."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..recurrent import L2_EPS, DeltaWeights, Recurrence, StateShape, StateSpans


class ReferenceRecurrence(Recurrence):
    """A layer's state is its matrices, and a ring with the last few tokens' whole inputs."""

    def __init__(self, shape: StateShape) -> None:
        heads = shape.heads
        self._ring_size = heads.taps - 1 + shape.drafts
        self._floats = heads.value * heads.value_dim * heads.key_dim, self._ring_size * heads.width
        super().__init__(shape, -(-sum(self._floats) // heads.line))

    def plan(self, spans: StateSpans) -> None:
        self._spans = spans

    def __call__(self, x: Tensor, memory: Tensor, layer: int, weights: DeltaWeights) -> Tensor:
        heads, spans, results = self.heads, self._spans, []
        lines = memory.view(torch.float32)[:, :, : self.part_lines * heads.line]
        lines = lines.unflatten(2, (-1, heads.line))
        part, line = divmod(layer * self.layer_lines + np.arange(self.layer_lines), self.part_lines)
        for seq, blocks in enumerate(spans.blocks):
            place = tuple(
                map(torch.from_numpy, (part % len(memory), blocks[part // len(memory)], line))
            )
            state = lines[place]
            matrix, ring = state.view(-1)[: sum(self._floats)].split(self._floats)
            results += self._advance(
                x[spans.cu_seqlens[seq] : spans.cu_seqlens[seq + 1]].float(),
                matrix.view(heads.value, heads.value_dim, heads.key_dim),
                ring.view(self._ring_size, heads.width),
                weights,
                *(int(each[seq]) for each in (spans.bases, spans.starts, spans.commits)),
            )
            lines[place] = state
        return torch.stack(results).to(x.dtype)

    def _advance(
        self,
        x: Tensor,
        stored: Tensor,
        ring: Tensor,
        weights: DeltaWeights,
        base: int,
        start: int,
        commit: int,
    ) -> list[Tensor]:
        taps, end = self.heads.taps, start + len(x)
        earlier = [
            ring[at % len(ring), None] if at >= 0 else torch.zeros_like(x[:1])
            for at in range(base - taps + 1, start)
        ]
        inputs, results = torch.cat([*earlier, x]), []
        matrix = stored.clone() if base else torch.zeros_like(stored)
        for at in range(end - base):
            results.append(self._step(matrix, inputs[at : at + taps], weights))
            if base + at + 1 == commit:
                stored.copy_(matrix)
        for at in range(max(start, end - len(ring)), end):
            ring[at % len(ring)] = x[at - start]
        return results[start - base :]

    def _step(self, matrix: Tensor, inputs: Tensor, weights: DeltaWeights) -> Tensor:
        """Adds the last of `inputs` to the matrix, in place, and returns that token's output."""
        heads = self.heads
        mixed = F.silu((inputs[:, : heads.convolved] * weights.convolution).sum(0))
        paired, values = mixed.tensor_split([2 * heads.key * heads.key_dim])
        paired = paired.view(2, heads.key, 1, heads.key_dim)
        paired = paired * (paired.square().sum(3, keepdim=True) + L2_EPS).rsqrt()
        queries, keys = paired.repeat_interleave(heads.value // heads.key, 1)
        gates, betas, decays = inputs[-1, heads.convolved :].split(
            [len(values), *[heads.value] * 2]
        )

        decays = (-weights.decay_rates * F.softplus(decays + weights.decay_biases)).exp()
        matrix *= decays[:, None, None]
        change = (values.view(heads.value, -1) - (matrix * keys).sum(2)) * betas.sigmoid()[:, None]
        matrix += change[:, :, None] * keys
        read = (matrix * queries).sum(2) * heads.key_dim**-0.5
        return F.rms_norm(read, [heads.value_dim], weights.norm, weights.eps).flatten() * F.silu(
            gates
        )
