"""Each back end's FP8 cache, against torch's own rounding to FP8."""

from dataclasses import replace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from tailrace.models.batch import pack
from tailrace.ops.base import FP8, Heads, Limits, Scoring
from tailrace.ops.cpu import CpuOps
from tailrace.ops.cuda import CudaOps
from tailrace.ops.reference import ReferenceOps
from tests.models.test_kernels import AMPERE, CHIP, DEVICE, ON_GPU, assert_close, gpu, scoring_of

CPU, HALF = torch.device("cpu"), torch.bfloat16 if ON_GPU else torch.float16


def back_end(name, cache_dtype=FP8):
    if name == "c":
        ops = CpuOps(CPU, HALF, 2)
    elif name == "reference":
        ops = ReferenceOps(DEVICE, HALF)
    else:
        ops = CudaOps(DEVICE, HALF, CHIP if name == "hopper" else AMPERE)
    ops.cache_dtype = cache_dtype
    return ops


class Cached:
    """Two sequences in a shuffled cache, which the back end has filled from `qkv`."""

    def __init__(self, ops, heads, qkv, scales):
        self.ops, self.heads, self.length, size = ops, heads, qkv.shape[1], ops.block_size
        self.scales, blocks = scales, -(-self.length // size)
        order = np.random.default_rng(0).permutation(2 * blocks)
        self.tables = order.reshape(2, -1).astype(np.int32)
        shape = 2 * blocks, 2, heads.kv, size, heads.dim
        self.cache = torch.zeros(shape, dtype=ops.cache_dtype, device=ops.device)
        packing = self._pack([(0, 0, self.length), (1, 0, self.length)])
        places = map(ops.upload, (packing.spans.positions, packing.slots))
        written = qkv.flatten(0, 1).to(ops.device)
        interpreted = isinstance(ops, CudaOps) and not ON_GPU  # which would take many seconds
        writer = back_end("reference") if interpreted else ops
        queries = writer.rotate_and_cache(written, self.cache, *places, cache_scales=scales)
        if interpreted:
            self.cache[:, 1] = self.cache[:, 1].mT.reshape(self.cache[:, 1].shape)
        self.queries = queries.unflatten(0, (2, -1))

    def _pack(self, chunks):
        return pack(*np.array(chunks, np.int32).T, self.tables, self.ops.block_size)

    def attend(self, chunks, scoring):
        """Each chunk is (sequence, start, count)."""
        packing, ops = self._pack(chunks), self.ops
        positions = ops.upload(packing.spans.positions)
        queries = self.queries[ops.upload(packing.seq_indices), positions]
        attention = ops.attention(self.heads, Limits(len(queries), 256, self.length))
        attention.plan(packing.spans)
        step = self.cache, positions, replace(scoring, cache_scales=self.scales)
        if not isinstance(ops, CudaOps):
            return attention(queries.float(), *step)
        result = torch.full_like(queries, torch.nan, dtype=torch.float32)
        return attention.attend_into(result, queries, *step)


def random_step(heads, length):
    torch.manual_seed(0)
    qkv = torch.randn(2, length, (heads.query + 2 * heads.kv) * heads.dim).to(HALF)
    return qkv, torch.rand(2, heads.kv) / 100 + 0.005  # with which some saturate


@pytest.mark.parametrize("name", ["reference", "c", "hopper"])
def test_every_16_bit_value_gets_the_nearest_code_or_saturates(name):
    ops, dim = back_end(name), 2048
    values = torch.arange(2**16, dtype=torch.int32).short().view(HALF).view(-1, dim)
    tokens, scales = len(values), torch.tensor([[1.0, 30.0], [0.37, 1.0]])
    cache = torch.zeros(tokens, 2, 2, ops.block_size, dim, dtype=FP8, device=ops.device)
    slots = torch.arange(tokens, dtype=torch.int32, device=ops.device) * ops.block_size + 3
    qkv = values.repeat(1, 6).to(ops.device)
    ops.rotate_and_cache(qkv, cache, slots, slots, cache_scales=scales.to(ops.device))
    wanted = (
        (values.float()[:, None, None] / scales[..., None])
        .nan_to_num(0)
        .clamp(-448, 448)
        .to(FP8)
        .float()
    )
    pages = cache.float().cpu()
    for part, transposed in enumerate([name == "c", name == "hopper"]):
        page = pages[:, part].view(tokens, 2, dim, -1).mT if transposed else pages[:, part]
        assert torch.equal(page[:, :, 3], wanted[:, part])
    assert pages.count_nonzero() == wanted.count_nonzero()


GPU_CASES = [
    pytest.param(*case, marks=gpu)
    for case in [
        ("hopper", Heads(32, 8, 128), "plain"),
        ("hopper", Heads(28, 4, 128), "window"),
        ("hopper", Heads(16, 2, 64), "capped"),
        ("hopper", Heads(8, 4, 256), "plain"),
        ("hopper", Heads(8, 8, 80), "alibi"),
        ("hopper", Heads(4, 1, 512), "plain"),
        ("ampere", Heads(32, 8, 128), "window"),
    ]
]


def scoring_for(kind, heads, device):
    if kind == "capped":
        return Scoring(0.2, sinks=torch.arange(heads.query, device=device) * 0.5, soft_cap=3.0)
    scoring = scoring_of(kind, heads)
    bias = scoring.bias and replace(scoring.bias, values=scoring.bias.values.to(device))
    return replace(scoring, bias=bias)


@pytest.mark.parametrize(
    ("name", "heads", "kind"),
    [
        ("reference", Heads(4, 2, 24), "falcon"),
        ("c", Heads(4, 2, 20), "falcon"),
        ("c", Heads(4, 2, 32), "capped"),
        ("hopper", Heads(4, 2, 48), "capped"),
        ("ampere", Heads(2, 2, 24), "falcon"),
        *GPU_CASES,
    ],
    ids=str,
)
def test_attention_reads_the_rounded_keys_and_values(name, heads, kind):
    ops, exact = back_end(name), back_end("reference", torch.float32)
    qkv, scales = random_step(heads, 600)
    rounded, by_dim = qkv.float(), scales.flatten().repeat_interleave(heads.dim)
    kv = rounded[..., heads.query * heads.dim :]
    kv[:] = (kv / by_dim).clamp(-448, 448).to(FP8).float() * by_dim
    chunks = [(0, 599, 1), (1, 510, 3), (0, 0, 1), (1, 500, 20)]
    wanted = Cached(exact, heads, rounded, None).attend(chunks, scoring_for(kind, heads, DEVICE))
    cached = Cached(ops, heads, qkv, scales.to(ops.device))
    got = cached.attend(chunks, scoring_for(kind, heads, ops.device))
    assert_close(got.cpu(), wanted.cpu(), torch.float16)


@pytest.mark.parametrize(("name", "heads", "kind"), GPU_CASES, ids=str)
def test_a_token_has_the_same_bits_in_any_job(name, heads, kind):
    (qkv, scales), scoring = random_step(heads, 2100), scoring_for(kind, heads, DEVICE)
    cached = Cached(back_end(name), heads, qkv, scales.to(DEVICE))
    whole = cached.attend([(0, 0, 2100), (1, 0, 2100)], scoring).view(2, 2100, -1)
    decodes = [(seq, start, 1) for start in range(0, 2100, 17) for seq in (0, 1)]
    verifies = [(0, start, 5) for start in range(3, 2090, 127)]
    for chunks in decodes, verifies, [(0, 2000, 1)], [(1, 333, 1001), (0, 1023, 70)]:
        wanted = torch.cat([whole[seq, start : start + count] for seq, start, count in chunks])
        assert torch.equal(cached.attend(chunks, scoring), wanted)
