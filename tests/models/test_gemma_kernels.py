"""The options that Gemma and its like add to the kernels, on each back end against plain torch."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F

from tailrace.ops.base import Heads, Norm, Scoring
from tailrace.ops.cpu import CpuOps
from tailrace.ops.cuda import CudaOps
from tailrace.ops.reference import ReferenceOps
from tailrace.worker import startup
from tests.models.test_kernels import CHIP, DEVICE, ON_GPU, Scene, assert_close, randn
from tests.support.offline import Offline, logprob_errors
from tests.support.variants import PROMPTS, VARIANTS

HALF = torch.float16


@pytest.fixture(params=["reference", "triton", *([] if ON_GPU else ["c"])])
def ops(request):
    torch.manual_seed(0)
    if request.param == "c":
        return CpuOps(DEVICE, HALF, 1)
    return CudaOps(DEVICE, HALF, CHIP) if request.param == "triton" else ReferenceOps(DEVICE, HALF)


def rms(x, weight):
    return F.rms_norm(x.float(), x.shape[-1:], weight, 1e-2)


def test_a_norm_before_the_sum(ops):
    (x, residual), (weight, inner) = randn(2, 5, 200, dtype=HALF), randn(2, 200)
    wanted = (rms(x, inner) + residual) * 0.3
    normed, total = ops.norm(x, residual, Norm(weight, None, 1e-2, inner, 0.3))
    assert_close(total, wanted, HALF)
    assert_close(normed, rms(wanted, weight), HALF)


def test_a_norm_of_some_columns(ops):
    x, weight = randn(5, 200, dtype=HALF), randn(72)
    wanted = torch.cat([x[:, :40], rms(x[:, 40:112], weight), x[:, 112:]], 1)
    ops.norm_in_place(x[:, 40:112], Norm(weight, None, 1e-2))
    assert_close(x, wanted, HALF)


def test_gates_and_the_soft_cap(ops):
    (x, term, total), wide = randn(3, 3, 1100, dtype=HALF), randn(3, 5000, dtype=HALF) * 40
    gates, row = wide[:, 100:1200], randn(1, 1100, dtype=HALF) / 100
    wanted = total + term * (x.float() @ row.float().T).sigmoid()
    assert_close(ops.gated_sum(row)(total, term, x), wanted, HALF)
    assert_close(ops.gate(x.clone(), gates), x * gates.float().sigmoid(), HALF)
    wanted = 30 * (wide[:, :4500].float() / 30).tanh()
    assert_close(ops.soft_cap(wide[:, :4500], 30.0), wanted, HALF)


@pytest.mark.parametrize("kv_heads", [0, 2])
def test_queries_grow_with_their_position(ops, kv_heads):
    qkv = randn(3, 300, dtype=HALF)[:, : (4 + 2 * kv_heads) * 24]
    positions = torch.tensor([5, 0, 2], dtype=torch.int32, device=DEVICE)
    cache, gains = qkv.new_zeros(1, 2, 2, ops.block_size, 24), randn(6)
    written = cache[:, :, :kv_heads]
    queries = ops.rotate_and_cache(qkv, written, positions, positions, query_gains=gains)
    assert_close(queries, qkv[:, :96] * gains[positions, None], HALF)
    assert cache.any() == bool(kv_heads)


@pytest.mark.parametrize(("dim", "cap"), [(32, 0.7), (512, 0.0)])
def test_attention_with_a_soft_cap_or_large_heads(dim, cap):
    torch.manual_seed(0)
    scene, scoring = Scene(Heads(4, 1, dim), HALF, 600), Scoring(dim**-0.5, soft_cap=cap)
    got, wanted = (
        scene.attend(ops, [(0, 590, 1), (1, 60, 12)], scoring)
        for ops in (CudaOps(DEVICE, HALF, CHIP), ReferenceOps(DEVICE, HALF))
    )
    assert_close(got, wanted, HALF)


class InterpretedOps(CudaOps):
    uses_graphs = pads_rows = False

    def compile(self, *_):
        pass

    prepare = compile


@pytest.mark.parametrize(
    ("name", "back_end"),
    [
        ("gemma2", "reference"),
        *product(["gemma4-experts", "gemma4-small-wrapped", "olmo3"], ["reference", "triton"]),
    ],
)
def test_whole_models_on_the_other_back_ends(name, back_end, tmp_path, monkeypatch):
    if back_end == "triton" and ON_GPU:
        pytest.skip("tests/gpu runs them")
    exact = back_end == "reference"
    ops = (
        ReferenceOps(torch.device("cpu"), torch.float32)
        if exact
        else InterpretedOps(DEVICE, HALF, CHIP)
    )
    monkeypatch.setattr(startup, "choose_ops", lambda *_: ops)
    model, prompt = VARIANTS[name].save(tmp_path), PROMPTS[0][: 40 if exact else 7]
    [output] = Offline(tmp_path, max_num_seqs=2).run([prompt], 1 + exact, score=exact)
    assert logprob_errors(model, prompt, output).max() < (1e-3 if exact else 0.02)
