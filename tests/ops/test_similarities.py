"""knn by cosine and by inner product, and the prepared bank."""

import io
import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from every_op import assert_same
from hypothesis import given
from hypothesis import strategies as st
from test_neighbors import SHAPES, gaussian, run, small_integers

from univfast import ops
from univfast.ops.neighbors import PreparedBank

both_metrics = pytest.mark.parametrize("metric", ["cosine", "dot"])


@pytest.fixture(params=[2, 33], ids=["few_queries", "many_queries"])
def count(request):
    return request.param


def check(device, queries, bank, k, metric, rounding=2e-6):
    """The neighbours must be those of float64, except between values that rounding may swap."""
    found, indices = run(ops.knn, device, queries, bank, k, metric)
    queries, bank = queries.double(), bank.double()
    if metric == "cosine":
        queries, bank = (F.normalize(rows, eps=1e-300) for rows in (queries, bank))
    exact = queries @ bank.T
    best, theirs = exact.topk(k)
    lengths = torch.maximum(bank.norm(dim=1)[indices], bank.norm(dim=1)[theirs])
    allowed = rounding * queries.norm(dim=1, keepdim=True) * lengths
    assert ((found - best).abs() <= allowed).all()
    assert ((exact.gather(1, indices) - best).abs() <= allowed).all()
    assert (indices.sort(1).values.diff() > 0).all()
    assert ((found.diff() < 0) | ((found.diff() == 0) & (indices.diff() > 0))).all()
    return found, indices


@both_metrics
@pytest.mark.parametrize(("count", "size", "dim", "k"), SHAPES[:8])
def test_matches_float64(device, metric, count, size, dim, k):
    lengths = 4 * torch.rand(size, 1)
    check(device, gaussian(count, dim), gaussian(size, dim) * lengths, k, metric)


@pytest.mark.parametrize(("count", "size", "dim", "k"), SHAPES[:8])
def test_ties_go_to_the_lower_index(device, count, size, dim, k):
    queries, bank = small_integers(count, dim), small_integers(size, dim)
    expected = (queries @ bank.T).sort(descending=True, stable=True)
    assert_same(run(ops.knn, device, queries, bank, k, "dot"), [part[:, :k] for part in expected])


def test_matches_faiss_and_scikit_learn(device):
    faiss = pytest.importorskip("faiss")
    from sklearn.neighbors import NearestNeighbors

    queries, bank = gaussian(30, 24), gaussian(700, 24)
    products, theirs = faiss.knn(queries.numpy(), bank.numpy(), 7, faiss.METRIC_INNER_PRODUCT)
    found, indices = run(ops.knn, device, queries, bank, 7, "dot")
    np.testing.assert_array_equal(indices, theirs)
    np.testing.assert_allclose(found, products, rtol=1e-5)

    distances, theirs = NearestNeighbors(metric="cosine").fit(bank).kneighbors(queries, 7)
    found, indices = run(ops.knn, device, queries, bank, 7, "cosine")
    np.testing.assert_array_equal(indices, theirs)
    np.testing.assert_allclose(found, 1 - distances, rtol=1e-5)


@both_metrics
@pytest.mark.parametrize(
    ("own_scale", "their_scale", "shift"),
    [
        (1, 1, 3),
        (1, 1, 300),
        (1, -1, 3),
        (1e-6, 1e6, 1),
        (1e-18, 1e18, 0),
        (1e17, 1e17, 1),
        (1e9, 1e-20, 1),
    ],
)
def test_any_scales_and_a_common_direction(device, metric, count, own_scale, their_scale, shift):
    keys = gaussian(count + 500, 18) + shift
    check(device, own_scale * keys[:count], their_scale * keys[count:], 9, metric)


def test_the_cosine_ignores_lengths_whose_squares_do_not_fit(device, count):
    keys = gaussian(count + 400, 20) * 10.0 ** torch.randint(-35, 36, (count + 400, 1))
    check(device, keys[:count], keys[count:], 5, "cosine")


@both_metrics
@pytest.mark.parametrize("noise", [1e-2, 1e-4])
def test_near_duplicates(device, metric, count, noise):
    keys = gaussian(2, 20)[torch.randint(2, (900 + count,))] + noise * gaussian(900 + count, 20)
    check(device, keys[:count], keys[count:], 10, metric)


@both_metrics
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16], ids=str)
def test_other_types(device, metric, count, dtype):
    keys = (gaussian(count + 500, 37) + 1).to(dtype)
    rounding = 1e-14 if dtype == torch.float64 else 2e-6
    found, _ = check(device, keys[:count], keys[count:], 6, metric, rounding)
    assert found.dtype == torch.promote_types(dtype, torch.float32)


@both_metrics
def test_zeros_are_like_nothing_and_nan_comes_last(device, metric, count):
    queries, bank = gaussian(count, 20).abs(), -gaussian(400, 20).abs()
    queries[1], bank[[7, 300]], bank[0, 3] = 0, 0, math.nan
    found, indices = run(ops.knn, device, queries, bank, 3, metric)
    assert (indices[0, :2].tolist(), found[0, :2].tolist()) == ([7, 300], [0, 0])
    assert (indices[1].tolist(), found[1].tolist()) == ([1, 2, 3], [0, 0, 0])
    found, indices = run(ops.knn, device, queries, bank[:9], 9, metric)
    assert (indices[:, -1] == 0).all()
    assert found.isnan().sum(0).tolist() == [0] * 8 + [count]


def test_infinite_products_keep_their_order(device, count):
    queries, bank = gaussian(count, 20).abs(), gaussian(400, 20)
    bank[5, 0], bank[[9, 350], 1] = -math.inf, math.inf
    found, indices = run(ops.knn, device, queries, bank, 2, "dot")
    assert (indices == torch.tensor([9, 350])).all()
    assert found.isposinf().all()


@both_metrics
@pytest.mark.kernels
def test_a_query_gets_the_same_in_any_batch(device, metric):
    queries, bank = gaussian(35, 70) + 1, gaussian(900, 70) + 1
    together = run(ops.knn, device, queries, bank, 8, metric)
    for size in 1, 4, 12:
        some = run(ops.knn, device, queries[:size], bank, 8, metric)
        assert_same(some, [part[:size] for part in together])


@given(
    metric=st.sampled_from(["cosine", "dot"]),
    dim=st.integers(1, 200),
    shift=st.floats(-30, 30),
    spread=st.floats(0, 3),
)
@pytest.mark.cpu_kernels
def test_the_screen_loses_no_neighbour(device, metric, dim, shift, spread):
    """A few queries at a time are measured against every row, which must give the very same."""
    torch.manual_seed(dim)
    scales = (spread * gaussian(1, dim)).exp() * (spread * gaussian(716, 1)).exp()
    queries, bank = ((gaussian(716, dim) + shift) * scales).split([16, 700])
    measured = [ops.knn(some, bank, 4, metric) for some in queries.split(8)]
    assert_same(ops.knn(queries, bank, 4, metric), [*map(torch.cat, zip(*measured, strict=True))])


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("metric", ["l2", "cosine", "dot"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("size", "dim"), [(5, 3), (700, 9), (5003, 130)])
def test_a_prepared_bank_gives_the_very_same(device, metric, dtype, size, dim):
    rows = (gaussian(size, dim) + 1).to(dtype)
    rows[size // 2 :] = rows[-1]  # More ties than the first screen can serve.
    bank = PreparedBank(rows, metric)
    for count in 0, 1, 40:
        queries = torch.cat([gaussian(count, dim).to(dtype), rows[-1:]])[: count + (count > 1)]
        assert_same(bank.search(queries, 5), ops.knn(queries, rows, 5, metric))


def test_a_prepared_bank_pickles_and_passes_gradients():
    queries, rows = gaussian(3, 20).requires_grad_(), gaussian(500, 20)
    bank = PreparedBank(rows, "cosine")
    expected = bank.search(queries.detach(), 4)
    found = pickle.loads(pickle.dumps(bank)).search(queries, 4)
    assert_same(found, expected)
    assert found[0].requires_grad


@both_metrics
def test_gradients_are_those_of_a_product_and_topk(device, metric):
    queries, bank = (gaussian(rows, 11).to(device).requires_grad_() for rows in (6, 50))
    scale = F.normalize if metric == "cosine" else torch.positive
    upstream = torch.randn(6, 4, device=device)
    actual, expected = (
        torch.autograd.grad(found[0], (queries, bank), upstream)
        for found in (ops.knn(queries, bank, 4, metric), (scale(queries) @ scale(bank).T).topk(4))
    )
    torch.testing.assert_close(actual, expected)


def test_a_row_of_zeros_gets_no_gradient(device):
    queries, bank = (torch.eye(3, device=device)[:, :2].requires_grad_() for _ in range(2))
    ops.knn(queries, bank, 3, "cosine")[0].sum().backward()
    assert queries.grad.tolist() == bank.grad.tolist() == [[0, 1], [1, 0], [0, 0]]


class Search(torch.nn.Module):
    def forward(self, queries, bank):
        return ops.knn(queries, bank, 3, metric="cosine")[0]


@pytest.mark.parametrize("how", ["compile", "export"])
def test_compiles_and_exports(how):
    inputs = gaussian(5, 7).requires_grad_(), gaussian(30, 7).requires_grad_()
    if how == "compile":
        torch.compiler.reset()
        traced = torch.compile(Search(), fullgraph=True, dynamic=True, backend="aot_eager")
    else:
        torch.export.save(torch.export.export(Search(), inputs), file := io.BytesIO())
        traced = torch.export.load(io.BytesIO(file.getvalue())).module()
    ours, eager = traced(*inputs), Search()(*inputs)
    assert_same(ours, eager)
    assert_same(torch.autograd.grad(ours.sum(), inputs), torch.autograd.grad(eager.sum(), inputs))


def test_an_unknown_metric_is_named():
    for search in ops.knn, torch.ops.univfast.knn:
        with pytest.raises(ValueError, match="metric must be 'l2' or 'dot' or 'cosine', got 'ip'"):
            search(torch.ones(1, 2), torch.ones(3, 2), 1, "ip")
