"""Each Triton kernel against the reference ops: on the GPU, or else in Triton's interpreter."""

import dataclasses
from itertools import chain, repeat

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from tailrace.models.batch import pack
from tailrace.models.positions import Rope, alibi_slopes
from tailrace.ops.base import Heads, Limits, Norm, ScoreBias, Scoring
from tailrace.ops.cuda import CudaOps
from tailrace.ops.cuda.chip import Chip
from tailrace.ops.cuda.matmul import cublas
from tailrace.ops.cuda.matmul.dense import Tile, dense_matmul
from tailrace.ops.reference import ReferenceOps
from tests.support.draws import FILTERS, draws

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
CHIP = Chip.of(DEVICE) if ON_GPU else Chip(2, 232448, has_tma=True, hopper=True)
AMPERE = dataclasses.replace(CHIP, shared_memory=101376, has_tma=False, hopper=False)
gpu = pytest.mark.gpu


@pytest.fixture(params=[torch.float16, pytest.param(torch.bfloat16, marks=gpu)], ids=str)
def dtype(request):
    torch.manual_seed(0)
    yield request.param
    torch.cuda.empty_cache()  # parallel test workers share the card


@pytest.fixture
def both(dtype):
    return CudaOps(DEVICE, dtype, CHIP), ReferenceOps(DEVICE, dtype)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def assert_close(got, wanted, dtype):
    errors = (got.float() - wanted.float()).norm(dim=-1) / wanted.float().norm(dim=-1).clamp(1e-6)
    assert errors.max() < 1.5 * torch.finfo(dtype).eps


LLAMA_8B = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (128256, 4096)]
OTHER_SHAPES = [(3072, 2048), (2048, 8192), (4672, 4544), (4544, 18176), (576, 1536)]


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    "shape",
    [(72, 100), (96, 512), *(pytest.param(s, marks=gpu) for s in LLAMA_8B + OTHER_SHAPES)],
    ids=str,
)
def test_matmuls_are_right_and_ignore_the_batch(both, dtype, shape, biased):
    tuned, _ = both
    weight, x = randn(*shape, dtype=dtype), randn(2048 if ON_GPU else 140, shape[1], dtype=dtype)
    bias = randn(shape[0], dtype=dtype) if biased else None
    linear = tuned.linear(weight, bias)
    whole = linear(x)
    assert_close(whole, x.float() @ weight.float().T + (bias if biased else 0), dtype)
    token_counts = [1, 3, 16, 17, 32, 64, 144, 256, 1024, 2048]
    if ON_GPU:
        tuned.prepare(token_counts)
        assert bool(linear.shape.streamed) == (CHIP.hopper and shape[1] % 64 == 0)
    for rows in token_counts if ON_GPU else [1, 16, 80]:
        got = linear(x[:rows])
        assert (
            torch.equal(got, whole[:rows])
            if ON_GPU
            else torch.allclose(got, whole[:rows], 2e-3, 1e-2)
        )


@pytest.mark.parametrize(
    ("shape", "activation", "gated", "biased"),
    [
        ((208, 72), "silu", True, False),
        ((106, 50), "gelu_tanh", True, True),
        ((72, 100), "gelu", False, True),
        pytest.param((28672, 4096), "silu", True, False, marks=gpu),
        pytest.param((5632, 1024), "gelu_tanh", True, False, marks=gpu),
        pytest.param((18176, 4544), "gelu", False, False, marks=gpu),
    ],
    ids=str,
)
def test_fusing_an_activation_changes_no_bit(both, dtype, shape, activation, gated, biased):
    tuned, _ = both
    weight, x = (
        randn(*shape, dtype=dtype) / 8,
        randn(4096 if ON_GPU else 66, shape[1], dtype=dtype),
    )
    linear = tuned.linear(weight, randn(shape[0], dtype=dtype) if biased else None)
    wanted, fused = (
        tuned.activate(linear(x), activation, gated),
        tuned.activated(linear, activation, gated),
    )
    token_counts = (1, 5, 16, 48, 80, 256, 1000, 4096) if ON_GPU else (1, 16, 48, 66)
    if ON_GPU:
        tuned.prepare(token_counts)
        assert bool(linear.shape.gated) == (CHIP.hopper and gated and shape[1] >= 512)
    results = [fused(x[:rows]) for rows in token_counts]
    for got in results:
        tolerance = 0 if ON_GPU else 4e-3  # the interpreter's sums depend on the tile
        torch.testing.assert_close(got, wanted[: len(got)], rtol=tolerance, atol=tolerance)


@gpu
@pytest.mark.skipif(not CHIP.hopper, reason="needs Hopper")
@pytest.mark.parametrize(
    "shape", [(2, 64), (106, 192), (3072, 2048), (1000, 8256), (8450, 576), (50258, 768)], ids=str
)
def test_the_streamed_matmul_has_the_bits_of_the_triton_one(dtype, shape):
    from tailrace.ops.cuda.matmul.streamed import StreamedMatmuls

    streamed, tile = StreamedMatmuls(CHIP, dtype), Tile(16, 64, 128, 3, 4)
    weight, x = randn(*shape, dtype=dtype) / 8, randn(16, shape[1], dtype=dtype)
    for bias, activation, gated in [
        (None, None, False),
        (randn(shape[0], dtype=dtype), "gelu", False),
        (randn(shape[0], dtype=dtype), "silu", True),
    ]:
        if activation:
            streamed.tabulate(activation, DEVICE)
        wanted = dense_matmul(x, weight, bias, tile, activation, gated)
        for rows in range(1, 17):
            got = streamed(x[-rows:], weight, bias, activation, gated)
            assert torch.equal(got, wanted[-rows:])


@gpu
@pytest.mark.skipif(not CHIP.hopper, reason="needs Hopper")
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("shape", [(256, 512), (9504, 576), (28672, 4096), (16384, 2048)], ids=str)
def test_the_gated_matmul_has_the_bits_of_the_triton_one(dtype, shape, activation):
    from tailrace.ops.cuda.matmul.gated import GatedMatmul

    fused, tile = GatedMatmul(shape, activation, CHIP, dtype), Tile(128, 128, 64, 3, 8)
    weight, x = randn(*shape, dtype=dtype) / 16, randn(4500, shape[1], dtype=dtype)
    wanted = dense_matmul(x, weight, None, tile, activation, gated=True)
    for rows in 65, 128, 129, 224, 256, 384, 1000, 1280, 4352, 4500:
        assert torch.equal(fused(x[-rows:], weight), wanted[-rows:])


@gpu
@pytest.mark.skipif(not CHIP.hopper, reason="needs Hopper")
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_the_gated_matmul_activates_every_value_as_triton_does(both, dtype, activation):
    from tailrace.ops.cuda.matmul.gated import GatedMatmul

    x, weight = torch.zeros(2**16, 512, dtype=dtype, device=DEVICE), randn(256, 512, dtype=dtype)
    x[:, 0] = torch.arange(2**16, device=DEVICE).to(torch.int16).view(dtype).nan_to_num(0)
    x[:, 1], weight[:128, 0], weight[:128, 1], weight[128:, 0] = 1, 1, 0, 0
    gates_and_ups = torch.cat([x[:, :1].expand(-1, 128), weight[128:, 1].expand(len(x), -1)], 1)
    got = GatedMatmul(weight.shape, activation, CHIP, dtype)(x, weight)
    wanted = both[0].activate(gates_and_ups, activation, gated=True)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


def test_cublas_loses_the_token_counts_at_which_it_is_far_slower_than_at_larger_ones(monkeypatch):
    """At 64 tokens it only seems so, since another process has the GPU for ten trials."""
    times = {32: [184], 48: [16], 64: [2000] * 10 + [19], 96: [67], 128: [17]}
    trials = {rows: chain(each, repeat(each[-1])) for rows, each in times.items()}
    monkeypatch.setattr(cublas, "_milliseconds", lambda x, *_: next(trials[len(x)]))
    x, weight = torch.ones(2, 16, 64, dtype=torch.bfloat16, device=DEVICE)
    token_counts = cublas.usable_token_counts(x, weight, None, x @ weight.T, [*times, 1024])
    assert token_counts == {48, 64, 128, 1024}


@pytest.mark.parametrize("shape", [(700,), (9, 50), (5, 4544)], ids=str)
def test_taking_rows(both, dtype, shape):
    table = randn(*shape, dtype=dtype)
    indices = torch.randint(len(table), (131,), dtype=torch.int32, device=DEVICE)
    assert torch.equal(both[0].take(table, indices), table[indices])


def test_tokens_are_put_where_an_embedding_has_a_row_for_them(both):
    cells, tokens = torch.tensor([[5, 0, 2], [-1, 7, 2**30]], dtype=torch.int32, device=DEVICE)
    for ops in both:
        table = torch.ones(2, 3, dtype=torch.int32, device=DEVICE)
        ops.put_tokens(table, cells, tokens, 10)
        assert table.tolist() == [[7, 1, 9], [1, 1, 0]]


@pytest.mark.parametrize(("width", "centered", "adds"), [(576, 0, 1), (4544, 1, 1), (50, 1, 0)])
def test_norm(both, dtype, width, centered, adds):
    x, residual = randn(5, width, dtype=dtype) + 1, randn(5, width, dtype=dtype)
    norm = Norm(randn(width, dtype=dtype), randn(width, dtype=dtype) if centered else None, 1e-2)
    got, wanted = (ops.norm(x, residual.clone() if adds else None, norm) for ops in both)
    assert_close(got[0], wanted[0], dtype)
    assert torch.equal(got[1], wanted[1])


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu"])
def test_activation(both, dtype, activation, gated):
    x = randn(3, 2200, dtype=dtype) * 3
    assert_close(*(ops.activate(x, activation, gated) for ops in both), dtype)


@pytest.mark.parametrize(
    ("heads", "rotated", "normed"),
    [
        (Heads(32, 8, 128), 128, 0),
        (Heads(71, 1, 64), 0, 0),
        (Heads(6, 6, 80), 20, 0),
        (Heads(6, 2, 24), 24, 1),
    ],
    ids=str,
)
def test_rotation_and_cache_write(both, dtype, heads, rotated, normed):
    qkv = randn(5, (heads.query + 2 * heads.kv) * heads.dim, dtype=dtype)
    qkv[1, -1] = torch.inf
    positions = torch.tensor([0, 7, 99, 3, 4], dtype=torch.int32, device=DEVICE)
    slots = torch.tensor([0, 71, 191, -1, 4], dtype=torch.int32, device=DEVICE)
    rope = Rope(torch.rand(rotated // 2), 1.2).table(100, DEVICE) if rotated else None
    norms = tuple(Norm(randn(heads.dim, dtype=dtype), None, 1e-6) for _ in "qk") if normed else None
    caches = torch.ones(2, 3, 2, heads.kv, 64, heads.dim, dtype=dtype, device=DEVICE)
    queries = [
        ops.rotate_and_cache(qkv, cache, positions, slots, rope, norms)
        for ops, cache in zip(both, caches, strict=True)
    ]
    assert_close(*queries, dtype)
    assert_close(*caches, dtype)


class Scene:
    """Three sequences in a shuffled cache. The first two share their first segment."""

    def __init__(self, heads, dtype, length):
        self.heads, self.length, pages = heads, length, -(-length // 64)
        self.tables = (
            np.random.default_rng(0).permutation(3 * pages).reshape(3, -1).astype(np.int32)
        )
        self.tables[1, :8] = self.tables[0, :8]
        self.cache = randn(3 * pages, 2, heads.kv, 64, heads.dim, dtype=dtype)
        self.queries = randn(3, length, heads.query * heads.dim, dtype=dtype)

    def attend(self, ops, chunks, scoring, causal=True):
        """Each chunk is (sequence, start, count). Returns float32 rows."""
        rows, starts, counts = np.array(chunks, np.int32).T
        packing = pack(rows, starts, counts, self.tables, 64)
        positions = torch.from_numpy(packing.spans.positions).to(DEVICE)
        queries = self.queries[torch.from_numpy(packing.seq_indices).to(DEVICE), positions]
        ops.block_size = 64
        attention = ops.attention(self.heads, Limits(len(queries), 256, self.length), causal)
        attention.plan(packing.spans)
        if isinstance(ops, ReferenceOps):
            return attention(queries.float(), self.cache, positions, scoring)
        result = torch.full_like(queries, torch.nan, dtype=torch.float32)
        return attention.attend_into(result, queries, self.cache, positions, scoring)


def scoring_of(kind, heads):
    bias = None
    if kind in ("alibi", "falcon"):
        bias = ScoreBias(kind, alibi_slopes(heads.query).to(DEVICE))
    if kind in ("table", "encoder"):
        bias = ScoreBias("table", randn(heads.query, 41))
    return Scoring(heads.dim**-0.5, 70 if kind == "window" else 0, bias)


ATTENTION_CASES = [
    (Heads(4, 2, 32), "plain", CHIP),
    (Heads(3, 1, 20), "window", CHIP),
    (Heads(3, 3, 24), "alibi", AMPERE),
    (Heads(2, 2, 16), "falcon", CHIP),
    (Heads(2, 2, 16), "encoder", CHIP),
    *(
        pytest.param(*case, marks=gpu)
        for case in [
            (Heads(32, 8, 128), "plain", CHIP),
            (Heads(32, 8, 128), "window", AMPERE),
            (Heads(71, 1, 64), "plain", CHIP),
            (Heads(48, 1, 128), "plain", CHIP),
            (Heads(28, 4, 128), "window", CHIP),
            (Heads(8, 8, 256), "plain", CHIP),
            (Heads(8, 8, 256), "plain", AMPERE),
            (Heads(32, 32, 80), "alibi", CHIP),
            (Heads(32, 32, 64), "falcon", CHIP),
            (Heads(12, 12, 64), "table", CHIP),
        ]
    ),
]


@pytest.mark.parametrize(("heads", "kind", "chip"), ATTENTION_CASES)
def test_attention(dtype, heads, kind, chip):
    scene, scoring = Scene(heads, dtype, 1100), scoring_of(kind, heads)
    chunks = [(0, 1030, 1), (1, 600, 1), (2, 510, 3), (2, 0, 1), (1, 470, 75), (0, 0, 40)]
    got, wanted = (
        scene.attend(ops, chunks, scoring, causal=kind != "encoder")
        for ops in (CudaOps(DEVICE, dtype, chip), ReferenceOps(DEVICE, dtype))
    )
    assert_close(got, wanted, dtype)


@pytest.mark.parametrize("crowd", [1, 9], ids=["alone", "in a crowd"])
def test_more_segments_than_are_merged_at_once(crowd):
    heads, dtype = Heads(4 if crowd == 1 else 64, 1, 16), torch.float16
    scene, scoring = Scene(heads, dtype, 9300), scoring_of("plain", heads)
    chunks = [(0, 9214, 3), *[(1, 0, 1)] * (crowd - 1)]
    ops, reference = CudaOps(DEVICE, dtype, CHIP), ReferenceOps(DEVICE, dtype)
    got = scene.attend(ops, chunks, scoring)
    assert_close(got, scene.attend(reference, chunks, scoring), dtype)
    if ON_GPU:
        assert torch.equal(got[:3], scene.attend(ops, [(0, 9214, 70)], scoring)[:3])


@gpu
@pytest.mark.parametrize(("heads", "kind", "chip"), ATTENTION_CASES)
def test_attention_gives_a_token_the_same_bits_in_any_job(dtype, heads, kind, chip):
    ops, scene, scoring = (
        CudaOps(DEVICE, dtype, chip),
        Scene(heads, dtype, 2100),
        scoring_of(kind, heads),
    )
    whole = scene.attend(ops, [(0, 0, 2100), (1, 0, 2100)], scoring).view(2, 2100, -1)
    decodes = [(seq, start, 1) for start in range(0, 2100, 17) for seq in (0, 1)]
    verifies = [(0, start, 5) for start in range(3, 2090, 127)]
    alone = [[(0, start, count)] for start in (7, 509, 1024, 2090) for count in (1, 5)]
    for chunks in (decodes, verifies, [(1, 333, 1001), (0, 1023, 70)], *alone):
        wanted = torch.cat([whole[seq, start : start + count] for seq, start, count in chunks])
        assert torch.equal(scene.attend(ops, chunks, scoring), wanted)


@pytest.mark.parametrize(
    "size", [1000, pytest.param(50257, marks=gpu), pytest.param(128256, marks=gpu)]
)
def test_sampling(both, dtype, size):
    rows = 24 if ON_GPU else 4
    settings = torch.cat([draws(rows, **options) for options in FILTERS]).to(DEVICE)
    logits = (randn(len(settings), size + 64) * 3).to(dtype)[:, :size]
    logits[::3, 5:900] = -torch.inf
    logits[1, 7], logits[2] = torch.nan, -torch.inf
    got, wanted = (ops.sample(logits, settings) for ops in both)
    assert got.tolist() == wanted.tolist()
    assert got[1] == got[2] == -1


@pytest.mark.parametrize("size", [1000, pytest.param(128256, marks=gpu)])
@pytest.mark.parametrize("top", [0, 20])
def test_logprobs(both, dtype, size, top):
    logits = randn(4, size, dtype=dtype).round(decimals=1)  # with many ties
    logits[:, -1], logits[0, 3] = 9, -torch.inf
    tokens = torch.tensor([3, 1, 4, 1], dtype=torch.int32, device=DEVICE)
    (values, ids), wanted = (ops.logprobs(logits, tokens, top, size - 8) for ops in both)
    torch.testing.assert_close(values, wanted[0], atol=1e-4, rtol=0)
    assert torch.equal(ids, wanted[1])
