import math

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

from univfast.ops import content_sparsity, topk

NAN, INF = math.nan, math.inf
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]

# Rows that defeat a threshold, a heap or a partition, as functions of the matrix's shape.
PATTERNS = {
    "ascending": lambda *shape: torch.randn(shape).sort().values,
    "descending": lambda *shape: torch.randn(shape).sort(descending=True).values,
    "constant": lambda *shape: torch.full(shape, 0.25),
    "few values": lambda *shape: torch.randint(4, shape) / 4,
    "staircase": lambda *shape: (torch.randint(9, shape) / 8).sort().values,
    "mostly zero": lambda *shape: torch.rand(shape) * (torch.rand(shape) < 0.004),
    "signed zeros": lambda *shape: torch.randn(shape) * 0,
    "negative": lambda *shape: -1 - torch.rand(shape),
    "periodic": lambda *shape: torch.rand(shape) + (torch.arange(shape[1]) % 256 == 3),
    "nearly equal": lambda *shape: 0.5 + torch.randint(300, shape) * 2.0**-24,
    "close under an outlier": lambda *shape: (1 + torch.randint(999, shape) * 2.0**-23).index_fill(
        1, torch.tensor(0), 1e30
    ),
    "subnormal": lambda *shape: torch.randn(shape) * 1e-42,
    "masked": lambda *shape: torch.rand(shape).masked_fill(torch.rand(shape) > 0.01, -INF),
    "some nan": lambda *shape: torch.randn(shape).masked_fill(torch.rand(shape) < 0.003, NAN),
    "much nan": lambda *shape: torch.randn(shape).masked_fill(torch.rand(shape) < 0.5, -NAN),
    "some inf": lambda *shape: torch.randn(shape).masked_fill(torch.rand(shape) < 0.05, INF),
}

VIEWS = {
    "transposed": lambda scores: scores.T,
    "stepped": lambda scores: scores[::2, 1::3],
    "offset": lambda scores: scores.flatten()[1:-49].view(-1, 50),
    "expanded": lambda scores: scores[:1].expand(3, -1),
    "one axis": lambda scores: scores[1],
    "three axes": lambda scores: scores.view(2, 10, -1),
}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


def assert_topk_is_sort(scores, k):
    values, indices = topk(scores, k)
    expected = scores.cpu().sort(descending=True, stable=True)
    assert values.device == indices.device == scores.device
    assert_equal(indices, expected.indices[..., :k])
    assert_equal(values, expected.values[..., :k])
    zeros = values.cpu() == 0
    assert_equal(values.cpu()[zeros].signbit(), expected.values[..., :k][zeros].signbit())


def assert_follows_the_rule(scores, alpha=4.0, k_min=1, k_max=100):
    """Checks against float64. K may differ only where rounding decides it."""
    kept = content_sparsity(scores, alpha, k_min, k_max)
    assert (kept.shape, kept.dtype, kept.device) == (scores.shape, scores.dtype, scores.device)
    width = scores.shape[-1]
    rows = zip(scores.cpu().reshape(-1, width), kept.cpu().reshape(-1, width), strict=True)
    for row, result in rows:
        if row.isnan().any() or row.isposinf().any():
            assert result.isnan().all()
            continue
        s = row.double().clamp(min=0)
        wanted = alpha * s.max() * torch.special.entr(s / s.sum()).sum().exp() if s.any() else 0
        least, most = (
            int(min(max(wanted * error + 0.5, k_min), k_max)) for error in (1 - 2e-5, 1 + 2e-5)
        )
        rank = row.argsort(descending=True, stable=True).argsort()
        assert any(result.equal(row.where(rank < k, 0)) for k in range(least, most + 1))


def probabilities(rows, columns):
    """Rows from sharp to flat, so that K varies."""
    return (torch.randn(rows, columns) * torch.linspace(6, 1, rows)[:, None]).softmax(1)


@st.composite
def tied_rows(draw):
    palette = torch.tensor(draw(st.lists(st.floats(width=32), min_size=1, max_size=30)))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    shape = (2, draw(st.integers(1, 700)))
    return palette[torch.randint(len(palette), shape, generator=generator)]


class TestTopk:
    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    @pytest.mark.parametrize("columns", [1, 2, 7, 16, 33, 129, 300, 1000, 4099, 30_000])
    def test_equals_a_stable_sort(self, device, dtype, columns):
        scores = torch.randn(3, columns, dtype=dtype).to(device)
        for k in {min(k, columns) for k in (1, 5, 16, 33, 100)}:
            assert_topk_is_sort(scores, k)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
    @pytest.mark.parametrize(
        ("columns", "k"),
        [(300, 299), (300, 300), (5000, 257), (1024, 1024), (30_000, 1024), (9000, 1025)],
    )
    def test_large_k(self, device, dtype, columns, k):
        assert_topk_is_sort(torch.randn(2, columns, dtype=dtype).to(device), k)

    @pytest.mark.parametrize("pattern", PATTERNS)
    @pytest.mark.parametrize(
        ("columns", "k"), [(301, 1), (301, 20), (301, 200), (1000, 100), (3000, 700), (20_011, 50)]
    )
    def test_awkward_rows(self, device, pattern, columns, k):
        assert_topk_is_sort(PATTERNS[pattern](2, columns).to(device), k)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
    @pytest.mark.parametrize("pattern", PATTERNS)
    def test_many_short_rows(self, device, dtype, pattern):
        for columns, k in (1, 1), (10, 3), (16, 16), (37, 9), (300, 1), (300, 5):
            assert_topk_is_sort(PATTERNS[pattern](19, columns).to(device, dtype), k)

    @pytest.mark.parametrize("pattern", PATTERNS)
    def test_sorts_whole_awkward_rows(self, device, pattern):
        assert_topk_is_sort(PATTERNS[pattern](1, 600).to(device), 600)

    @pytest.mark.parametrize("shape", [(50,), (1, 50), (3, 50), (2, 3, 50)])
    def test_small_inputs_agree_however_they_are_held(self, shape):
        scores = torch.randn(shape)
        expected = scores.topk(4)
        negated = torch.complex(scores, -scores).conj().imag  # marked as negated, not yet computed
        for same in scores, scores.numpy(), np.asfortranarray(scores), negated:
            results = topk(same, 4)
            assert type(results[0]) is type(results[1]) is type(same)
            assert_equal(torch.as_tensor(results[0]), expected.values)
            assert_equal(torch.as_tensor(results[1]), expected.indices)

    @pytest.mark.parametrize("pattern", ["ascending", "few values", "some nan", "negative"])
    def test_one_huge_row(self, device, pattern):
        assert_topk_is_sort(PATTERNS[pattern](1, 300_007).to(device), 40)

    def test_float64_keeps_its_precision(self, device):
        scores = 1 + torch.randperm(3000).double().view(3, -1) * 2.0**-50
        assert_topk_is_sort(scores.to(device), 30)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
    @pytest.mark.parametrize("k", range(1, 6))
    def test_ties_go_to_the_lower_index(self, device, dtype, k):
        row = torch.tensor([0, 7, 3, 7, 7], dtype=dtype, device=device)
        order = [1, 3, 4, 2, 0][:k]
        assert topk(row, k)[1].tolist() == order
        assert topk(row.repeat(9, 1), k)[1].tolist() == [order] * 9

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    @pytest.mark.parametrize("columns", [7, 5000])
    def test_nan_of_either_sign_ranks_highest(self, device, dtype, columns):
        scores = torch.full((2, columns), -INF, dtype=dtype)
        scores[0, :7] = torch.tensor([NAN, -NAN, INF, -INF, -0.0, 0.0, 1])
        scores[1] = NAN
        scores = scores.to(device)
        assert topk(scores, 3)[1].tolist() == [[0, 1, 2], [0, 1, 2]]
        assert topk(scores, 7)[1].tolist() == [[0, 1, 2, 6, 4, 5, 3], list(range(7))]

    @pytest.mark.parametrize("view", VIEWS)
    def test_any_strides(self, device, view):
        assert_topk_is_sort(VIEWS[view](torch.randn(20, 150).to(device)), 9)

    @pytest.mark.parametrize(
        ("shape", "k"), [((0, 5), 3), ((4, 5), 0), ((3, 0), 0), ((2, 0, 5), 1)]
    )
    def test_empty(self, device, shape, k):
        assert_topk_is_sort(torch.randn(shape).to(device), k)

    def test_gradient_reaches_the_selected_scores(self, device):
        scores = torch.randn(4, 50, dtype=torch.float64, device=device, requires_grad=True)
        upstream = torch.randn(4, 6, dtype=torch.float64, device=device)
        [actual] = torch.autograd.grad(topk(scores, 6)[0], scores, upstream)
        [expected] = torch.autograd.grad(scores.topk(6).values, scores, upstream)
        assert_equal(actual, expected)

    @pytest.mark.parametrize(
        ("scores", "k", "error", "message"),
        [
            (torch.ones(3), 4, ValueError, "k must be between 0 and 3, got 4"),
            (torch.ones(3), -1, ValueError, "k must be between 0 and 3, got -1"),
            (torch.ones(3), 2**70, ValueError, "k must be between 0 and 3"),
            (torch.ones(3), True, TypeError, "k must be an integer, got bool"),
            (torch.ones(3), 1.0, TypeError, "k must be an integer, got float"),
            (torch.ones(()), 2, ValueError, "k must be between 0 and 1, got 2"),
            (torch.ones(3).bool(), 1, TypeError, "scores must hold .* got torch.bool"),
            ([1.0, 2.0], 1, TypeError, "scores must be a torch tensor.* got list"),
        ],
    )
    def test_bad_arguments(self, scores, k, error, message):
        with pytest.raises(error, match=message):
            topk(scores, k)

    @pytest.mark.large
    @pytest.mark.parametrize(
        ("rows", "columns", "dtype"),
        [(70_000, 1000, torch.float32), (4300, 500_000, torch.float16)],
    )
    def test_planted_maximum_in_a_huge_matrix(self, backend, device, rows, columns, dtype):
        if backend == "reference":
            pytest.skip("the twin sorts the whole matrix")
        scores = torch.rand(columns).to(device, dtype).repeat(rows, 1)
        scores[-1, -3] = 2
        _, indices = topk(scores, 10)
        assert indices[-1, 0] == columns - 3
        assert_equal(indices[-1, 1:], indices[0, :-1])
        assert (indices[:-1] == indices[0]).all()


class TestContentSparsity:
    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    @pytest.mark.parametrize("columns", [1, 5, 33, 300, 1000, 4099, 30_000])
    def test_follows_the_rule(self, device, dtype, columns):
        assert_follows_the_rule(probabilities(6, columns).to(device, dtype))

    @pytest.mark.parametrize(
        ("alpha", "k_min", "k_max"),
        [
            (0, 0, 5),
            (0, 3, 5),
            (1, 0, 1),
            (9, 7, 7),
            (40, 1, 1000),
            (300, 1, 1500),
            (1, 4000, 5000),
        ],
    )
    def test_settings(self, device, alpha, k_min, k_max):
        assert_follows_the_rule(probabilities(6, 2000).to(device), alpha, k_min, k_max)

    @pytest.mark.parametrize("pattern", PATTERNS)
    @pytest.mark.parametrize(("columns", "alpha"), [(301, 0.1), (5003, 4.0)])
    def test_awkward_rows(self, device, pattern, columns, alpha):
        assert_follows_the_rule(PATTERNS[pattern](3, columns).to(device), alpha, k_min=2)

    @pytest.mark.parametrize("scale", [1e-30, 1e-8, 1e8, 1e30])
    def test_scores_far_from_one(self, device, scale):
        assert_follows_the_rule((probabilities(6, 500) * scale).to(device), alpha=4 / scale)

    def test_one_huge_row(self, device):
        assert_follows_the_rule(probabilities(1, 300_007).to(device), alpha=20.0, k_max=500)

    def test_k_is_confidence_times_the_number_of_concepts(self, device):
        scores = torch.full((4, 200), -1.0)
        scores[0, 50:60] = 0.125  # 4 * 0.125 * 10 = 5
        scores[1, 100:140] = 0.125
        scores[2] = 1 / 200  # flat
        kept = content_sparsity(scores.to(device)).cpu()
        columns = [row.nonzero()[:, 0].tolist() for row in kept]
        assert columns == [list(range(50, 55)), list(range(100, 120)), [0, 1, 2, 3], [0]]

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    @pytest.mark.parametrize("column", [0, 40, 76])
    def test_nan_or_inf_spoils_only_its_own_row(self, device, dtype, column):
        scores = probabilities(5, 77).to(dtype)
        scores[:4, column] = torch.tensor([NAN, -NAN, INF, -INF])
        assert_follows_the_rule(scores.to(device))

    @pytest.mark.parametrize("view", VIEWS)
    def test_any_strides(self, device, view):
        assert_follows_the_rule(VIEWS[view](probabilities(20, 150).to(device)))

    @pytest.mark.parametrize("shape", [(0, 5), (3, 0)])
    @pytest.mark.parametrize("sparse", [False, True])
    def test_empty(self, device, shape, sparse):
        assert content_sparsity(torch.ones(shape, device=device), sparse=sparse).shape == shape

    @pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    @pytest.mark.parametrize("columns", [40, 700, 9000])
    def test_csr_holds_the_same_scores(self, device, dtype, columns):
        scores = probabilities(8, columns)
        scores[2, 5], scores[4] = NAN, -1
        scores = scores.to(device, dtype)
        matrix = content_sparsity(scores, k_min=0, sparse=True).cpu()
        parts = matrix.crow_indices(), matrix.col_indices(), matrix.values()
        checked = torch.sparse_csr_tensor(*parts, matrix.shape, check_invariants=True)
        assert_equal(checked.to_dense(), content_sparsity(scores, k_min=0))

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
    def test_gradient_passes_through_the_kept_scores(self, device, dtype):
        scores = probabilities(6, 300).to(device, dtype).requires_grad_()
        upstream = torch.randn_like(scores)
        kept = content_sparsity(scores)
        kept.backward(upstream)
        assert_equal(kept.detach(), content_sparsity(scores.detach()))
        assert_equal(scores.grad, upstream.where(kept != 0, 0))

    @pytest.mark.parametrize(
        ("settings", "error", "message"),
        [
            ({"alpha": -1}, ValueError, "alpha must be finite and at least 0, got -1"),
            ({"alpha": NAN}, ValueError, "alpha must be finite"),
            ({"alpha": "4"}, TypeError, "alpha must be a number, got str"),
            ({"k_min": -1}, ValueError, "k_min must be at least 0, got -1"),
            ({"k_min": 5, "k_max": 4}, ValueError, "k_max must be at least 5, got 4"),
            ({"k_max": 2.5}, TypeError, "k_max must be an integer, got float"),
            ({"sparse": True}, ValueError, r"must have shape \[rows, columns\], got \[9\]"),
        ],
    )
    def test_bad_arguments(self, settings, error, message):
        with pytest.raises(error, match=message):
            content_sparsity(torch.ones(9), **settings)


@given(scores=tied_rows(), dtype=st.sampled_from(DTYPES), share=st.floats(0, 1))
def test_topk_of_any_values(device, scores, dtype, share):
    assert_topk_is_sort(scores.to(device, dtype), round(share**2 * scores.shape[1]))


@given(scores=tied_rows(), alpha=st.sampled_from([0, 0.01, 4]), k_min=st.integers(0, 9))
def test_content_sparsity_of_any_values(device, scores, alpha, k_min):
    assert_follows_the_rule(scores.to(device), alpha, k_min, 60)


@pytest.mark.parametrize("shape", [(203, 700), (2, 200_000)], ids=str)
@pytest.mark.parametrize(
    "op", [lambda x: topk(x, 20)[1], content_sparsity], ids=["topk", "content"]
)
def test_rows_do_not_depend_on_the_batch_or_the_threads(device, op, shape):
    scores = probabilities(*shape).bfloat16().float().to(device)
    original = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        together = op(scores)
        torch.set_num_threads(1)
        assert_equal(torch.cat([op(scores[:1]), op(scores[1:])]), together)
    finally:
        torch.set_num_threads(original)


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_numpy_in_gives_numpy_out(device, dtype):
    scores = probabilities(5, 90).numpy().astype(dtype)[:, ::-1]
    values, indices = topk(scores, 4)
    order = np.argsort(-scores, kind="stable")[:, :4]
    np.testing.assert_array_equal(indices, order, strict=True)
    np.testing.assert_array_equal(values, np.take_along_axis(scores, order, 1), strict=True)

    expected = content_sparsity(torch.from_numpy(scores.copy())).numpy()
    np.testing.assert_array_equal(content_sparsity(scores), expected, strict=True)
    matrix = content_sparsity(scores, sparse=True)
    assert isinstance(matrix, scipy.sparse.csr_array)
    np.testing.assert_array_equal(matrix.toarray(), expected)
