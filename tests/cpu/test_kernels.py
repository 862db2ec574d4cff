"""Each C kernel against the reference ops, and against itself in other batches and threads."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tailrace.models.batch import pack
from tailrace.models.positions import Rope, alibi_slopes
from tailrace.ops.base import Heads, Limits, Norm, ScoreBias, Scoring
from tailrace.ops.quantized import BITS, Quantized
from tailrace.ops.reference import ReferenceOps
from tests.quant.matrices import KINDS, LAYOUTS, random_matrix
from tests.support.draws import FILTERS, draws

REFERENCE = ReferenceOps(torch.device("cpu"), torch.float32)
TOKEN_COUNTS = [*range(1, 15), 16, 25, 37]


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def assert_close(got, wanted):
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    errors = (got.float() - wanted.float()).norm(dim=-1) / wanted.float().norm(dim=-1).clamp(1e-6)
    assert errors.max() < max(1e-5, torch.finfo(got.dtype).eps)


def assert_ignores_batch_and_threads(tuned, linear, x):
    whole = linear(x)
    for threads in (1, 2, 5):
        tuned(threads=threads)
        assert torch.equal(linear(x), whole)
        for rows in TOKEN_COUNTS:
            assert torch.equal(linear(x[3 : 3 + rows]), whole[3 : 3 + rows])


@pytest.mark.parametrize("shape", [(5, 3), (72, 100), (200, 1040)], ids=str)
def test_matmuls(tuned, dtype, shape):
    weight, bias, x = randn(*shape, dtype=dtype), randn(shape[0]), randn(210, shape[1])
    linear = tuned().linear(weight, bias)
    assert_close(linear(x), (x.double() @ weight.double().T + bias).float())
    assert_ignores_batch_and_threads(tuned, linear, x)
    assert torch.equal(linear(x.to(dtype)), linear(x.to(dtype).float()).to(dtype))


def test_a_matrix_serves_as_an_embedding(tuned, dtype):
    weight = randn(70, 50, dtype=dtype)
    got = tuned().linear(weight, None).rows(torch.arange(-1, 71), torch.float32)
    assert torch.equal(got, torch.nn.functional.pad(weight.float(), (0, 0, 1, 1)))


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_values_convert_as_torch_does(tuned, narrow):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(narrow).view(-1, 64)
    wide = every.float()
    halfway = (wide + wide.flatten().roll(1).view_as(wide)) / 2
    for table, wanted in ((every, wide), (wide, every), (halfway, halfway.to(narrow))):
        got = tuned().linear(table, None).rows(torch.arange(len(table)), wanted.dtype)
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", KINDS)
def test_quantized_matmuls(tuned, kind, layout):
    matrix = random_matrix(kind, 72, **LAYOUTS[layout]).select(slice(None), slice(21, None))
    x, bias = randn(50, matrix.codes.shape[1]), randn(72)
    linear = tuned().quantized_linear(matrix, bias)
    assert_close(linear(x), x @ matrix.dequantize().T + bias)
    assert_ignores_batch_and_threads(tuned, linear, x)


@pytest.mark.parametrize("kind", KINDS)
def test_every_code_is_decoded_exactly(tuned, kind):
    codes = torch.arange(256).remainder(2 ** BITS[kind]).byte().repeat(32, 1)
    if kind == "fp8":
        codes[codes & 127 == 127] = 0  # NaN
    scales, zeros = torch.ones(32, 1), torch.zeros(32, 1, dtype=torch.uint8)
    matrix = Quantized(kind, codes, scales, zeros, torch.zeros(256, dtype=torch.int64))
    got = tuned().quantized_linear(matrix, None)(torch.eye(256))
    assert torch.equal(got.T, matrix.dequantize())


def test_fp8_rounds_its_inputs(tuned):
    matrix = random_matrix("fp8", 72, 300, 300, rounds_inputs=True)
    x = randn(50, 300) * 2.0 ** torch.randint(-16, 1, (50, 300))
    x[0] = 0
    linear = tuned().quantized_linear(matrix, None)
    assert_close(linear(x), REFERENCE.quantized_linear(matrix, None)(x))
    assert_ignores_batch_and_threads(tuned, linear, x)


@pytest.mark.parametrize(("width", "centered", "adds"), [(576, 0, 1), (4544, 1, 1), (50, 1, 0)])
def test_norm(both, dtype, width, centered, adds):
    x, residual = randn(5, width, dtype=dtype) + 1, randn(5, width, dtype=dtype)
    norm = Norm(randn(width, dtype=dtype), randn(width, dtype=dtype) if centered else None, 1e-2)
    got, wanted = (ops.norm(x, residual.clone() if adds else None, norm) for ops in both)
    assert_close(got[0], wanted[0])
    assert torch.equal(got[1], wanted[1])


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu"])
def test_activation(both, dtype, activation, gated):
    x = randn(20, 2202, dtype=dtype) * 3
    x[0, :3] = torch.tensor([-500, 500, torch.nan])
    got, wanted = (ops.activate(x, activation, gated) for ops in both)
    torch.testing.assert_close(got, wanted, equal_nan=True)


@pytest.mark.parametrize("gated", [False, True])
def test_an_mlp_in_blocks_is_the_same_as_whole(tuned, dtype, gated):
    ops, x = tuned(dtype), randn(200, 30, dtype=dtype)
    linear = ops.linear(randn(70, 30, dtype=dtype), None)
    wanted = ops.activate(linear(x), "silu", gated)
    assert torch.equal(ops.activated(linear, "silu", gated)(x), wanted)


def as_reference_stores_it(cache):
    blocks, _, heads, tokens, dim = cache.shape
    keys = cache[:, 0].view(blocks, heads, dim, tokens).mT
    return torch.stack([keys, cache[:, 1]], 1)


@pytest.mark.parametrize(
    ("heads", "rotated", "normed"),
    [
        (Heads(32, 8, 128), 128, 0),
        (Heads(71, 1, 64), 0, 0),
        (Heads(6, 6, 80), 20, 0),
        (Heads(6, 2, 22), 22, 1),
    ],
    ids=str,
)
def test_rotation_and_cache_write(both, dtype, heads, rotated, normed):
    qkv = randn(5, (heads.query + 2 * heads.kv) * heads.dim, dtype=dtype)
    qkv[1, -1], qkv[2, -2] = torch.inf, torch.nan
    positions = torch.tensor([0, 7, 99, 3, 4], dtype=torch.int32)
    slots = torch.tensor([0, 23, 47, -1, 4], dtype=torch.int32)
    rope = Rope(torch.rand(rotated // 2), 1.2).table(100, qkv.device) if rotated else None
    norms = tuple(Norm(randn(heads.dim, dtype=dtype), None, 1e-6) for _ in "qk") if normed else None
    caches = torch.ones(2, 3, 2, heads.kv, 16, heads.dim, dtype=dtype)
    queries = [
        ops.rotate_and_cache(qkv, cache, positions, slots, rope, norms)
        for ops, cache in zip(both, caches, strict=True)
    ]
    assert_close(*queries)
    assert_close(as_reference_stores_it(caches[0]), caches[1])


class Scene:
    """Three sequences in a shuffled cache."""

    LENGTH = 800

    def __init__(self, heads, kind, dtype):
        self.heads, self.causal, pages = heads, kind != "encoder", self.LENGTH // 16
        self.tables = np.random.default_rng(0).permutation(3 * pages).reshape(3, -1).astype("i4")
        self.cache = randn(3 * pages, 2, heads.kv, 16, heads.dim, dtype=dtype)
        self.queries = randn(3, self.LENGTH, heads.query * heads.dim, dtype=dtype)
        bias = None
        if kind in ("alibi", "falcon"):
            bias = ScoreBias(kind, alibi_slopes(heads.query))
        if kind in ("table", "encoder"):
            bias = ScoreBias("table", randn(heads.query, 41))
        self.scoring = Scoring(heads.dim**-0.5, {"narrow": 3, "window": 300}.get(kind, 0), bias)

    def attend(self, ops, chunks):
        """Each chunk is (sequence, start, count)."""
        packing = pack(*np.array(chunks, np.int32).T, self.tables, 16)
        positions = torch.from_numpy(packing.spans.positions)
        queries = self.queries[torch.from_numpy(packing.seq_indices), positions]
        attention = ops.attention(self.heads, Limits(len(queries), 256, self.LENGTH), self.causal)
        attention.plan(packing.spans)
        cache = as_reference_stores_it(self.cache) if isinstance(ops, ReferenceOps) else self.cache
        return attention(queries, cache, positions, self.scoring)


CAUSAL_CASES = [
    (Heads(9, 3, 64), "plain"),
    (Heads(71, 1, 6), "plain"),
    (Heads(5, 1, 80), "window"),
    (Heads(2, 2, 20), "narrow"),
    (Heads(3, 3, 24), "alibi"),
    (Heads(4, 2, 16), "falcon"),
    (Heads(2, 2, 256), "table"),
]


@pytest.mark.parametrize(("heads", "kind"), [*CAUSAL_CASES, (Heads(2, 2, 16), "encoder")], ids=str)
def test_attention(both, dtype, heads, kind):
    scene = Scene(heads, kind, dtype)
    chunks = [(0, 799, 1), (1, 256, 1), (2, 510, 3), (2, 0, 1), (1, 470, 75), (0, 0, 40)]
    assert_close(*(scene.attend(ops, chunks) for ops in both))


def test_a_sink_takes_its_share_of_the_weight_once(tuned):
    """With equal scores, a sink of log(n) counts as n more keys."""
    scene, chunks = Scene(Heads(4, 2, 16), "plain", torch.float32), [(0, 0, 9), (1, 790, 1)]
    scene.queries.zero_()
    plain, more = scene.attend(tuned(), chunks).view(10, 4, 16), torch.tensor([0, 1, 500, 1e30])
    scene.scoring = replace(scene.scoring, sinks=more.log())
    keys = torch.tensor([*range(1, 10), 791])[:, None]
    wanted = plain * (keys / (keys + more))[..., None]
    assert_close(scene.attend(tuned(), chunks), wanted.flatten(1))


@pytest.mark.parametrize(("heads", "kind"), CAUSAL_CASES, ids=str)
def test_attention_gives_a_token_the_same_bits_in_any_job(tuned, heads, kind):
    scene = Scene(heads, kind, torch.float32)
    whole = scene.attend(tuned(threads=1), [(0, 0, scene.LENGTH)])
    decodes = [(0, start, 1) for start in range(0, scene.LENGTH, 17)]
    verifies = [(0, start, 5) for start in range(0, 790, 127)]
    for threads in (1, 2, 5):
        for chunks in (decodes, verifies, [(0, 333, 201)], [(0, 777, 1)], [(0, 510, 4)]):
            wanted = torch.cat([whole[start : start + count] for _, start, count in chunks])
            assert torch.equal(scene.attend(tuned(threads=threads), chunks), wanted)


@pytest.mark.parametrize(("size", "rows"), [(7, 10), (1000, 40), (50257, 2)])
def test_sampling(both, dtype, size, rows):
    extremes = [{"temperature": 1e-30}, {"temperature": 1e30}, {"top_p": 1e-30}, {"top_k": 10**6}]
    settings = torch.cat([draws(rows, **options) for options in [*FILTERS, *extremes]])
    logits = (randn(len(settings), size + 64) * 3).to(dtype)[:, :size]
    logits[::3, 5:900] = -torch.inf
    logits[1, 6], logits[2], logits[3, 0] = torch.nan, -torch.inf, torch.inf
    got, wanted = (ops.sample(logits, settings) for ops in both)
    assert got.tolist() == wanted.tolist()
    assert got[1:4].tolist() == [-1, -1, -1]
