"""Gated DeltaNet in each back end: against transformers, and the same bits in any steps."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tailrace.models.batch import Chunks
from tailrace.ops.cpu import CpuOps
from tailrace.ops.cuda import CudaOps
from tailrace.ops.recurrent import DeltaHeads, DeltaWeights, StateShape
from tailrace.ops.reference import ReferenceOps
from tailrace.protocol import MAX_DRAFTS, Admission, Sampling, StepPlan
from tailrace.worker.states import States
from tests.models.test_kernels import CHIP, DEVICE

CPU = torch.device("cpu")
ODD, QWEN = DeltaHeads(1, 2, 12, 20, 4), DeltaHeads(16, 32, 128, 128, 4)
gpu = pytest.mark.gpu
CASES = [
    pytest.param("reference", torch.float32, ODD, 50, id="reference"),
    pytest.param("c", torch.float32, ODD, 50, id="c"),
    pytest.param("c", torch.bfloat16, DeltaHeads(2, 6, 128, 80, 3), 50, id="c-wide"),
    pytest.param("triton", torch.float16, ODD, 34, id="triton"),
    pytest.param("triton", torch.float16, DeltaHeads(1, 1, 16, 16, 2), 40, id="small", marks=gpu),
    pytest.param("triton", torch.bfloat16, QWEN, 300, id="triton-qwen", marks=gpu),
    pytest.param(
        "triton", torch.float16, DeltaHeads(5, 15, 64, 128, 4), 90, id="triton-half", marks=gpu
    ),
]


class Layer:
    """The second of two, in a pool whose every value starts as NaN."""

    def __init__(self, back_end, dtype, heads):
        if back_end == "triton":
            self.ops = CudaOps(DEVICE, dtype, CHIP)
        else:
            self.ops = CpuOps(CPU, dtype, 2) if back_end == "c" else ReferenceOps(CPU, dtype)
        torch.manual_seed(0)
        self.heads, device, part_bytes = (
            heads,
            self.ops.device,
            heads.line * 4 * (64 if heads.key_dim == heads.value_dim else 37) + 64,
        )
        drawn = torch.randn(heads.taps, heads.convolved), torch.rand(heads.value) ** 3
        drawn += torch.randn(heads.value) * 3 - 2, torch.randn(heads.value_dim)
        self.weights = DeltaWeights(*(tensor.to(device) for tensor in drawn), 1e-6)
        self.states = States(
            self.ops, StateShape(heads, 2, MAX_DRAFTS, 3, 1024, 3, part_bytes), None
        )
        count = self.states.recurrence.blocks
        self.memory = torch.full((3, 3 * count, part_bytes), 255, dtype=torch.uint8, device=device)
        self.states.attach(self.memory)
        self.blocks = np.random.default_rng(0).permutation(3 * count).reshape(3, -1).tolist()

    def inputs(self, count):
        """Keys are much alike, which is the hard case for a chunked form."""
        x = torch.randn(count, self.heads.width) / 2 + torch.randn(self.heads.width)
        return x.to(self.ops.device, self.ops.dtype)

    def admit(self, seq_index, copy_of=None):
        admission = Admission(seq_index, [], 0, Sampling(), state=self.blocks[seq_index])
        copies = [] if copy_of is None else [(self.blocks[copy_of], admission.state)]
        self.states.update(StepPlan([admission], state_copies=copies), copies=True)

    def step(self, *chunks):
        """Each is a seq_index, a start, inputs, and how many of the last of them are drafts."""
        seq_indices, starts, inputs, drafts = zip(*chunks, strict=True)
        counts = list(map(len, inputs))
        bounds = np.cumsum([0, *counts], dtype=np.int32)
        self.states.commit(self.states.plan(Chunks(seq_indices, starts, counts), bounds, drafts))
        x = F.pad(torch.cat(inputs), (0, 0, 0, 2 * self.ops.pads_rows), value=torch.nan)
        result = self.states.recurrence(x, self.memory, 1, self.weights)
        return result[: bounds[-1]].clone().split(counts)


def by_transformers(x, heads, weights):
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

    sizes = [heads.convolved, heads.value * heads.value_dim, heads.value, heads.value]
    mixed, gates, betas, decays = x.float().split(sizes, 1)
    padded = F.pad(mixed.T, (heads.taps - 1, 0))
    mixed = F.silu((padded.unfold(1, heads.taps, 1) * weights.convolution.T[:, None]).sum(2)).T
    q, k, v = mixed[None].split([heads.key * heads.key_dim] * 2 + sizes[1:2], 2)
    q, k = (t.unflatten(2, (heads.key, -1)) for t in (q, k))
    q, k = (t.repeat_interleave(heads.value // heads.key, 2) for t in (q, k))
    decays = -weights.decay_rates * F.softplus(decays + weights.decay_biases)
    v = v.unflatten(2, (heads.value, -1))
    read, _ = torch_recurrent_gated_delta_rule(
        q, k, v, g=decays[None], beta=betas.sigmoid()[None], use_qk_l2norm_in_kernel=True
    )
    normed = F.rms_norm(read[0], [heads.value_dim], weights.norm, weights.eps)
    return normed.flatten(1) * F.silu(gates)


@pytest.mark.parametrize(("back_end", "dtype", "heads", "length"), CASES)
def test_right_and_the_same_in_any_steps(back_end, dtype, heads, length):
    layer, rng = Layer(back_end, dtype, heads), random.Random(0)
    x, other = layer.inputs(length), layer.inputs(length)
    layer.admit(0)
    (whole,) = layer.step((0, 0, x, 0))
    wanted = by_transformers(x, heads, layer.weights)
    error = (whole - wanted).norm() / wanted.norm()
    assert error < max(2 * torch.finfo(dtype).eps, 1e-5)

    layer.admit(1)
    layer.admit(2)
    start = beside = 0
    while start < length:  # some drafts are right, and the others are never seen again
        count = min(rng.choice([1, 1, 1, 2, 7, 19]) if start > 12 else 11, length - start)
        right = min(rng.randint(0, MAX_DRAFTS), length - start - count)
        wrong = layer.inputs(rng.randint(0, MAX_DRAFTS - right))
        end = start + count + right
        own = 1, start, torch.cat([x[start:end], wrong]), right + len(wrong)
        _, got = layer.step((2, beside, other[beside : beside + 1], 0), own)
        assert got[: end - start].equal(whole[start:end]), f"tokens {start} to {end}"
        start, beside = end, beside + 1

    layer.admit(0)
    layer.step((0, 0, x[:32], 0))
    layer.admit(1, copy_of=0)
    for at in range(32, length):
        assert layer.step((1, at, x[at : at + 1], 0))[0].equal(whole[at : at + 1])
