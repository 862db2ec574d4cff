"""Hopper's prefill kernel must give the bits of the Triton kernel, or not be used."""

from dataclasses import replace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from tailrace.models.batch import pack
from tailrace.ops.base import Heads, Limits, ScoreBias, Scoring
from tailrace.ops.cuda import CudaOps
from tests.models.test_kernels import CHIP, DEVICE, Scene, randn

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not CHIP.hopper, reason="needs Hopper")]

LENGTH = 2100
DECODES = [(seq, start, 1) for start in range(0, LENGTH, 117) for seq in (0, 1)]
STEPS = [
    [(0, 0, LENGTH), (1, 0, LENGTH), (2, 0, LENGTH)],
    [*DECODES, (0, 1021, 5), (1, 1533, 8), (2, 333, 1001), (0, 1023, 70), (1, 0, 9)],
    [(0, 1800, 257)],
    DECODES,
    [(seq % 3, 7 * seq, 1) for seq in range(250)] + [(0, 0, 7)],
]


def attend(attention, scene, chunks, scoring, dtype, sees_ahead=False):
    packing = pack(*np.array(chunks, np.int32).T, scene.tables, 64, scoring.window)
    spans = packing.spans
    if sees_ahead:  # like the tokens of an image, in runs of 128, but only in long chunks
        counts = np.diff(spans.cu_seqlens)
        last = np.minimum(spans.positions | 127, spans.key_counts.repeat(counts) - 1)
        spans = replace(spans, last_keys=np.where(counts.repeat(counts) > 8, last, spans.positions))
    positions = torch.from_numpy(spans.positions).to(DEVICE)
    queries = scene.queries[torch.from_numpy(packing.seq_indices).to(DEVICE), positions]
    attention.plan(spans)
    result = torch.full_like(queries, torch.nan, dtype=dtype)
    return attention.attend_into(result, queries, scene.cache, positions, scoring)


def set_up(heads, dtype=torch.bfloat16, causal=True):
    attention = CudaOps(DEVICE, dtype).attention(heads, Limits(3 * LENGTH, 256, LENGTH), causal)
    return attention, Scene(heads, dtype, LENGTH)


@pytest.mark.parametrize(
    ("heads", "dtype", "window", "kind"),
    [
        (Heads(32, 8, 128), torch.bfloat16, 0, "plain"),
        (Heads(28, 4, 128), torch.float16, 513, "ahead"),
        (Heads(16, 2, 64), torch.bfloat16, 128, "sinks"),
        (Heads(12, 12, 64), torch.float16, 0, "encoder"),
        (Heads(71, 1, 64), torch.bfloat16, 0, "plain"),
        (Heads(16, 8, 256), torch.bfloat16, 1024, "ahead"),
    ],
    ids=str,
)
def test_it_has_the_bits_of_the_triton_kernel(heads, dtype, window, kind):
    attention, scene = set_up(heads, dtype, causal=kind != "encoder")
    scoring = Scoring(0.2, window, sinks=randn(heads.query) if kind == "sinks" else None)

    def run(dtype):
        return [attend(attention, scene, s, scoring, dtype, kind == "ahead") for s in STEPS]

    wanted = run(torch.float32)
    attention.prepare()
    assert attention._prefill
    for result_dtype in torch.float32, dtype:
        for got, exact in zip(run(result_dtype), wanted, strict=True):
            assert torch.equal(got, exact.to(result_dtype))


def test_a_difference_in_the_last_bit_keeps_it_out(monkeypatch, caplog):
    from tailrace.ops.cuda.attention.prefill import PrefillKernel

    def slightly_off(self, *arguments):
        scale = np.nextafter(np.float32(arguments[-1].scale), np.float32(1))
        launch(self, *arguments[:-1], replace(arguments[-1], scale=float(scale)))

    launch = PrefillKernel.__call__
    monkeypatch.setattr(PrefillKernel, "__call__", slightly_off)
    attention, scene = set_up(Heads(32, 8, 128))
    wanted = attend(attention, scene, STEPS[2], Scoring(0.125), torch.float32)
    attention.prepare()
    assert "another order" in caplog.text
    assert torch.equal(attend(attention, scene, STEPS[2], Scoring(0.125), torch.float32), wanted)


@pytest.mark.parametrize("kind", ["alibi", "capped"])
def test_one_layer_that_it_cannot_serve_keeps_it_out(kind):
    attention, scene = set_up(Heads(32, 8, 128))
    bias = ScoreBias("alibi", randn(32).abs()) if kind == "alibi" else None
    special = Scoring(0.1, bias=bias, soft_cap=0.0 if bias else 5.0)
    wanted = attend(attention, scene, STEPS[2], special, torch.float32)
    attend(attention, scene, STEPS[2], Scoring(0.125), torch.float32)
    attention.prepare()
    assert torch.equal(attend(attention, scene, STEPS[2], special, torch.float32), wanted)


@pytest.mark.parametrize("heads", [Heads(64, 8, 64), Heads(32, 8, 128), Heads(16, 4, 256)], ids=str)
def test_it_keeps_its_bits_while_another_stream_disturbs_its_timing(heads):
    attention, scene = set_up(heads)
    scoring, other = Scoring(heads.dim**-0.5), torch.cuda.Stream()
    wanted = [attend(attention, scene, step, scoring, torch.float32) for step in STEPS[:3]]
    attention.prepare()
    assert attention._prefill
    traffic = torch.zeros(1 << 24, device=DEVICE)
    torch.cuda.synchronize()
    for turn in range(100):
        for step, exact in zip(STEPS[:3], wanted, strict=True):
            with torch.cuda.stream(other):
                for _ in range(turn % 9):
                    traffic.add_(1)
            dtype = torch.float32 if turn % 2 else torch.bfloat16
            assert torch.equal(attend(attention, scene, step, scoring, dtype), exact.to(dtype))
    other.synchronize()
