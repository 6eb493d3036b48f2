"""topk's `dim`, `largest` and `sorted`, and integers."""

import functools
import io
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_sparsity import INF, NAN, PATTERNS, assert_equal
from torch.profiler import ProfilerActivity, profile

from univfast.ops import topk

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]


def bits(tensor):
    return tensor.cpu().view(getattr(torch, f"int{8 * tensor.itemsize}"))


def check(device, scores, k, dim=-1, largest=(True, False)):
    """Against a stable sort. Unsorted, the same k may come in any order."""
    for descending in largest:
        expected = scores.argsort(dim=dim, descending=descending, stable=True).narrow(dim, 0, k)
        ranked, unranked = (topk(scores.to(device), k, dim, descending, s) for s in (True, False))
        assert_equal(ranked.indices, expected)
        assert_equal(unranked.indices.sort(dim).values, expected.sort(dim).values)
        for values, indices in ranked, unranked:
            assert values.is_contiguous() & indices.is_contiguous()
            chosen = bits(scores).gather(dim, indices.cpu())
            assert (values.dtype, bits(values).tolist()) == (scores.dtype, chosen.tolist())


def integers(dtype, kind, *shape):
    generator, limits = np.random.default_rng(0), np.iinfo(dtype)
    if kind == "any":
        return torch.from_numpy(generator.integers(limits.min, limits.max, shape, dtype, True))
    palette = [limits.min, limits.min + 1, 1, limits.max - 1, limits.max]
    shares = [0.2] * 5 if kind == "extremes" else [0.97, 0, 0.01, 0.01, 0.01]
    return torch.from_numpy(generator.choice(np.array(palette, dtype), shape, p=shares))


@pytest.mark.parametrize("dim", [0, 1, 2, -1, -3])
@pytest.mark.parametrize("largest", [True, False])
def test_stands_in_for_torch(device, dim, largest):
    scores = torch.randn(7, 40, 9).to(device)
    ours, theirs = (f(scores, k=5, dim=dim, largest=largest) for f in (topk, torch.topk))
    assert type(ours) is type(theirs)
    assert_equal(ours.values, theirs.values)
    assert_equal(ours.indices, theirs.indices)


def test_numpy_results_have_names_too():
    found = topk(np.array([[3, 1], [2, 5], [1, 4]]), 2, 0, largest=np.False_)
    assert isinstance(found.values, np.ndarray)
    assert (found.values.tolist(), found.indices.tolist()) == ([[1, 1], [2, 4]], [[2, 0], [1, 2]])


@pytest.mark.parametrize("pattern", PATTERNS)
def test_awkward_rows_along_either_axis(device, pattern):
    for rows, columns, k in (2, 301, 1), (17, 37, 9), (2, 301, 200), (2, 1000, 90), (2, 9001, 20):
        scores = PATTERNS[pattern](rows, columns)
        check(device, scores, k)
        check(device, -scores.T.contiguous(), k, 0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_other_floats(device, dtype):
    scores = PATTERNS["some nan"](18, 700).to(dtype)
    for k in 1, 3, 40:
        check(device, scores[:3], k)
        check(device, scores, min(k, 18), 0)
        check(device, scores[:3].T.contiguous(), k, 0)


@pytest.mark.parametrize("columns", [8, 3000])
def test_nan_is_the_last_of_the_smallest(device, columns):
    scores = torch.full((columns,), NAN)
    scores[:8] = torch.tensor([NAN, INF, -NAN, -INF, 0.0, -0.0, 1e-45, -1e-45])
    assert topk(scores.to(device), 8, largest=False).indices.tolist() == [3, 7, 4, 5, 6, 1, 0, 2]
    check(device, scores.flip(0), 7)
    check(device, scores.flip(0)[:, None].repeat(1, 2), 7, 0)
    check(device, scores[:1].repeat(columns), 1)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("kind", ["any", "extremes", "mostly the least"])
def test_integers(device, dtype, kind):
    for rows, columns, k in (17, 11, 7), (1, 300, 1), (2, 150, 140), (1, 2500, 33):
        scores = integers(dtype, kind, rows, columns)
        check(device, scores, k)
        if rows > 1:
            check(device, scores.T.contiguous(), k, 0)


@pytest.mark.cpu_kernels
@pytest.mark.parametrize(("columns", "k"), [(63, 30), (301, 9), (333, 256), (1001, 70)])
def test_awkward_rows_among_plain_ones_in_a_batch(device, columns, k):
    """Rows of odd length start at every offset in a cache line."""
    scores = torch.randn(3 * len(PATTERNS) + 3, columns)
    scores[1:-3:3] = torch.cat([pattern(1, columns) for pattern in PATTERNS.values()])
    check(device, scores, k)
    check(device, -scores[:19].bfloat16(), k)
    check(device, scores[1::3].repeat(2, 1), k, largest=[True])
    for dtype, kind in ("int8", "any"), ("uint32", "any"), ("int32", "extremes"):
        check(device, integers(dtype, kind, 17, columns), k)


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("best", [2, INF, NAN])
def test_the_single_best_is_found_in_every_column(device, best):
    scores = torch.rand(201, 201).fill_diagonal_(best)
    scores[::2, -1], scores[::3, 100] = best, -INF
    check(device, scores, 1)
    check(device, -scores.double(), 1)


def test_int64_keeps_its_precision(device):
    check(device, 2**62 + torch.randperm(900).view(3, -1), 30)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
@pytest.mark.parametrize(
    ("shape", "k"),
    [
        ((2, 21, 83), 1),
        ((2, 21, 83), 21),
        ((1, 1100, 67), 17),
        ((1, 5000, 2), 600),
        ((1, 70_001, 2), 5),
    ],
)
def test_a_middle_axis(device, dtype, shape, k):
    check(device, (300 * torch.randn(shape)).to(dtype), k, 1, largest=[k > 1])


def test_axes_in_any_order_in_memory(device):
    scores = torch.randn(4, 5, 6).round()
    for axes, dim in itertools.product(itertools.permutations(range(3)), range(3)):
        check(device, scores.permute(axes), 3, dim, largest=[True])
    check(device, scores[:, ::2, 1:], 2, 1)
    check(device, scores[:1].expand(3, -1, -1), 2, 0)


@pytest.mark.cpu_kernels
def test_no_axis_costs_a_copy(device):
    scores = torch.randn(500, 400)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        topk(scores, 3, dim=0), topk(scores.T, 3), topk(scores.T, 3, dim=0)
    assert 0 < max(event.cpu_memory_usage for event in recorded.events()) < scores.nbytes / 10


@pytest.mark.parametrize("k", [4, 30])
def test_the_unsorted_order_does_not_depend_on_the_batch(device, k):
    scores = torch.randint(20, (20, 60)).float().to(device)
    alone = torch.stack([topk(row, k, sorted=False).indices for row in scores])
    assert_equal(topk(scores, k, sorted=False).indices, alone)
    assert_equal(topk(scores.T.contiguous(), k, 0, sorted=False).indices.T, alone)


@given(
    palette=st.lists(st.floats(width=32), min_size=1, max_size=20),
    shape=st.tuples(st.integers(1, 2), st.integers(1, 200), st.integers(1, 3)),
    data=st.data(),
)
def test_any_values_along_any_axis(device, palette, shape, data):
    generator = torch.Generator().manual_seed(0)
    scores = torch.tensor(palette)[torch.randint(len(palette), shape, generator=generator)]
    check(device, scores, data.draw(st.integers(0, shape[1])), 1, [data.draw(st.booleans())])


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_gradients_are_torchs(device, dim):
    scores = torch.randn(5, 30, 6, device=device, requires_grad=True)
    actual, expected = (
        torch.autograd.grad(f(scores, 4, dim, False, False).values.square().sum(), scores)[0]
        for f in (topk, torch.topk)
    )
    assert_equal(actual, expected)


class Smallest(torch.nn.Module):
    def forward(self, scores):
        found = topk(scores, 3, dim=1, largest=False)
        return topk(found.values * found.indices, 2)[:]


@pytest.mark.parametrize("how", ["compile", "export"])
def test_compiles_and_exports(how):
    if how == "compile":
        torch.compiler.reset()
        traced = torch.compile(Smallest(), fullgraph=True, dynamic=True, backend="aot_eager")
    else:
        shapes = [{0: torch.export.Dim.DYNAMIC}]
        program = torch.export.export(Smallest(), (torch.randn(2, 9, 4),), dynamic_shapes=shapes)
        torch.export.save(program, file := io.BytesIO())
        traced = torch.export.load(io.BytesIO(file.getvalue())).module()
    scores = torch.randn(5, 9, 4, requires_grad=True)
    ours, eager = traced(scores), Smallest()(scores)
    assert_equal(ours[1], eager[1])
    gradient = functools.partial(torch.autograd.grad, inputs=scores)
    assert_equal(*gradient(ours[0].sum()), *gradient(eager[0].sum()))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"dim": 2}, ValueError, "dim must be between -2 and 1, got 2"),
        ({"dim": None}, TypeError, "dim must be an integer, got NoneType"),
        ({"dim": 0}, ValueError, "k must be between 0 and 2, got 3"),
        ({"largest": "no"}, TypeError, "largest must be True or False, got 'no'"),
        ({"sorted": None}, TypeError, "sorted must be True or False, got None"),
    ],
)
def test_bad_keywords(keywords, error, message):
    with pytest.raises(error, match=message):
        topk(torch.ones(2, 5), 3, **keywords)


@pytest.mark.parametrize("k", [torch.tensor(2), torch.tensor([2])])
def test_k_may_be_a_tensor_as_in_torch(device, k):
    scores = torch.randn(3, 5, device=device)
    assert_equal(topk(scores, k.to(device)).indices, scores.topk(k).indices.cpu())


@pytest.mark.parametrize("dim", [-1, 0])
def test_a_scalar_is_its_own_best_as_in_torch(device, dim):
    score = torch.tensor(3.0, device=device, requires_grad=True)
    ours = topk(score, 1, dim)
    torch.testing.assert_close(tuple(ours), tuple(score.topk(1, dim)))
    assert torch.autograd.grad(ours.values, score)[0] == 1
    assert topk(np.array(3.0), 1, dim).values.tolist() == 3
