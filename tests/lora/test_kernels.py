"""LoRA's kernels on each back end. Triton's run on the GPU, or else in its interpreter."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tailrace.ops.cpu import CpuOps
from tailrace.ops.cuda import CudaOps
from tailrace.ops.cuda import lora as cuda_lora
from tailrace.ops.lora import PackedAdapter, Targets, padded
from tailrace.ops.reference import ReferenceOps
from tailrace.worker import startup
from tests.lora.support import PROMPT, crowd
from tests.models.test_gemma_kernels import InterpretedOps
from tests.models.test_kernels import CHIP, DEVICE, ON_GPU, assert_close, randn
from tests.support.offline import Offline, logprob_errors

HALF = torch.float16
INPUTS, OUTPUTS = 650, 380
MODULES = [(0, 0, 300), (1, 310, 67)]  # with outputs between and after them that none adapts
RANKS = [(3, 0), (20, 16), (0, 1)]  # of each adapter, in each module


@pytest.fixture(params=["reference", "triton", *([] if ON_GPU else ["c"])])
def ops(request):
    torch.manual_seed(0)
    if request.param == "c":
        return CpuOps(DEVICE, HALF, 2)
    return CudaOps(DEVICE, HALF, CHIP) if request.param == "triton" else ReferenceOps(DEVICE, HALF)


def loaded(ops):
    """Also returns each adapter's whole [input, output] term."""
    lora, terms = ops.lora(), torch.zeros(len(RANKS) + 1, INPUTS, OUTPUTS, device=DEVICE)
    lora.allocate(len(RANKS), 2**16, len(MODULES), 64)
    for adapter, ranks in enumerate(RANKS):
        pieces, index = [], []
        for rank, (_, first, width) in zip(ranks, MODULES, strict=True):
            a, b = randn(rank, INPUTS, dtype=HALF) / 16, randn(rank, width, dtype=HALF) / 4
            terms[adapter, :, first : first + width] = a.float().T @ b.float()
            index.append((rank, sum(map(len, pieces))))
            pieces += (F.pad(m, (0, padded(m.shape[1]) - m.shape[1])).flatten() for m in (a, b))
        lora.load(adapter, PackedAdapter(torch.cat(pieces).to(lora.dtype), torch.tensor(index)))
    return lora, terms


def added(lora, owners, x, y, lookup=False, input_step=0):
    modules = torch.tensor(MODULES, dtype=torch.int32, device=DEVICE)
    lora.plan(np.array(owners, np.int32))
    lora.add(x, y := y.clone(), Targets(modules, INPUTS, 20, 300, 1, lookup, input_step))
    return y


def test_each_token_gets_its_own_term_and_the_same_bits(ops):
    (lora, terms), owners = loaded(ops), [1, -1, 1, 0, 1, 2, 1] * 5
    x = randn(len(owners) + 2, INPUTS, dtype=HALF)  # with padding
    # Rounding to 16 bits would hide the order of a sum. The C kernel has one type for x and y.
    x = x.float() if isinstance(ops, CpuOps) else x
    y = randn(len(x), OUTPUTS)
    got = added(lora, owners, x, y)
    assert_close(got, y + (x.float()[:, None] @ terms[[*owners, -1, -1]])[:, 0], HALF)
    assert got[[1, -2, -1]].equal(y[[1, -2, -1]])
    for at in 3, 32, 34:
        alone = added(lora, owners[at : at + 1], x[at : at + 1].clone(), y[at : at + 1])
        assert alone[0].equal(got[at])
    assert added(lora, [-1] * 3, x[:3], y[:3]).equal(y[:3])


def test_heads_read_their_own_inputs(ops):
    (lora, terms), owners = loaded(ops), [1, 2, 0]
    x, y = randn(3, 2, INPUTS, dtype=HALF), randn(3, OUTPUTS, dtype=HALF)
    by_head = x.float() @ terms[owners]
    wanted = y + torch.cat([by_head[:, 0, :300], by_head[:, 1, 300:]], 1)
    assert_close(added(lora, owners, x.flatten(1), y, input_step=INPUTS), wanted, HALF)


def test_an_embedding(ops):
    (lora, terms), owners = loaded(ops), [2, 1, -1, 1]
    ids = torch.tensor([5, INPUTS - 1, 7, 0], dtype=torch.int32, device=DEVICE)
    y = randn(4, OUTPUTS, dtype=HALF)
    assert_close(added(lora, owners, ids, y, lookup=True), y + terms[owners, ids], HALF)


@pytest.mark.skipif(ON_GPU, reason="tests/gpu runs it")
def test_a_whole_model_in_tritons_interpreter(tiny_model, tiny_folder, adapters, monkeypatch):
    monkeypatch.setattr(startup, "choose_ops", lambda *_: InterpretedOps(DEVICE, HALF, CHIP))
    folders, prompt = list(adapters)[1:3], PROMPT[:3]
    variants, launch = set(), cuda_lora.launch

    def record(kernel, grid, *args):
        variants.add(tuple(arg for arg in args if not isinstance(arg, torch.Tensor)))
        launch(kernel, grid, *args)

    monkeypatch.setattr(cuda_lora, "launch", record)
    engine = Offline(tiny_folder, adapters=folders, max_num_seqs=3)
    outputs, compiled = engine.run_each(crowd(2, prompt), 1), set(variants)
    for model, output in zip([*map(adapters.get, folders), tiny_model], outputs, strict=True):
        assert logprob_errors(model, prompt, output).max() < 0.02
    # Start-up compiles for the largest step, and nothing can compile while a graph is captured.
    engine.run_each(crowd(1, prompt[:1])[:1], 1)
    assert variants == compiled
