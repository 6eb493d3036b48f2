import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from univfast import ops
from univfast.ops import backends


def gaussian(rows, dim):
    return torch.randn(rows, dim)


def root_probabilities(rows, dim):
    return (3 * torch.randn(rows, dim)).softmax(1).sqrt()


def small_integers(rows, dim):
    """Keys whose distances are exact in any order of summation, and often tie."""
    return torch.randint(-2, 3, (rows, dim)).float()


def run(op, device, *arguments):
    results = op(*(a.to(device) if torch.is_tensor(a) else a for a in arguments))
    return tuple(r.cpu() for r in results) if isinstance(results, tuple) else results.cpu()


def all_distances(queries, bank):
    return torch.stack([(query - bank.double()).square().sum(1) for query in queries.double()])


def check_knn(device, queries, bank, k, rounding=3e-6):
    """The neighbours must be those of float64, except between distances that rounding may swap."""
    distances, indices = run(ops.knn, device, queries, bank, k)
    exact = all_distances(queries, bank)
    nearest = exact.sort(1).values[:, :k]
    torch.testing.assert_close(distances.double(), nearest, rtol=rounding, atol=0)
    torch.testing.assert_close(exact.gather(1, indices), nearest, rtol=rounding, atol=0)
    assert (indices.sort(1).values.diff() > 0).all()
    assert ((distances.diff() > 0) | ((distances.diff() == 0) & (indices.diff() > 0))).all()
    return distances, indices


def check_exact_order(device, queries, bank, k):
    distances, indices = run(ops.knn, device, queries, bank, k)
    expected = all_distances(queries, bank).to(distances.dtype).sort(dim=1, stable=True)
    assert torch.equal(indices, expected.indices[:, :k])
    torch.testing.assert_close(distances, expected.values[:, :k], rtol=0, atol=0, equal_nan=True)


SHAPES = [
    (1, 1, 1, 1),
    (3, 17, 2, 17),
    (1, 2500, 24, 10),
    (40, 700, 100, 50),
    (131, 300, 7, 1),
    (25, 1031, 33, 5),
    (20, 150, 531, 8),
    (18, 1300, 5, 200),
    (2, 1200, 3, 1024),
    (17, 1500, 4, 1100),
]


@pytest.mark.parametrize("keys", [gaussian, root_probabilities])
@pytest.mark.parametrize(("count", "size", "dim", "k"), SHAPES)
def test_knn_matches_float64(device, keys, count, size, dim, k):
    check_knn(device, keys(count, dim), keys(size, dim), k)


@pytest.mark.parametrize(("count", "size", "dim", "k"), SHAPES)
def test_ties_go_to_the_lower_index(device, count, size, dim, k):
    check_exact_order(device, small_integers(count, dim), small_integers(size, dim), k)


def test_knn_matches_scikit_learn(device):
    from sklearn.neighbors import NearestNeighbors

    queries, bank = gaussian(30, 12), gaussian(400, 12)
    lengths, theirs = (
        NearestNeighbors(n_neighbors=7).fit(bank.double()).kneighbors(queries.double())
    )
    distances, indices = run(ops.knn, device, queries, bank, 7)
    np.testing.assert_array_equal(indices, theirs)
    np.testing.assert_allclose(distances, lengths**2, rtol=1e-5)


@pytest.fixture(params=[2, 33], ids=["few_queries", "many_queries"])
def count(request):
    return request.param


def test_bank_rows_find_themselves_at_distance_zero(device, count):
    bank = gaussian(600, 40) + 50
    distances, indices = check_knn(device, bank[:count], bank, 3)
    assert not distances[:, 0].any()
    assert indices[:, 0].tolist() == list(range(count))


def test_a_bank_of_one_repeated_row(device, count):
    _, indices = check_knn(device, gaussian(count, 9), gaussian(1, 9).repeat(2100, 1), 6)
    assert (indices == torch.arange(6)).all()


@pytest.mark.parametrize("noise", [1e-2, 1e-4, 1e-6])
def test_near_duplicates(device, count, noise):
    keys = gaussian(3, 20)[torch.randint(3, (1500 + count,))] + noise * gaussian(1500 + count, 20)
    check_knn(device, keys[:count], keys[count:], 10)


def test_a_bank_that_comes_ever_nearer(device, count):
    bank = torch.linspace(60, 1, 2000)[:, None] + 0.01 * gaussian(2000, 6)
    check_knn(device, gaussian(count, 6), bank, 20)


def test_a_bank_sorted_by_cluster(device, count):
    centres = 4 * gaussian(20, 16)
    bank = centres.repeat_interleave(70, 0) + gaussian(1400, 16)
    check_knn(device, centres[torch.randint(20, (count,))] + gaussian(count, 16), bank, 90)


@pytest.mark.parametrize(("shift", "scale"), [(1e4, 1), (-1e6, 30), (0, 1e-15), (0, 1e17)])
def test_any_origin_and_scale(device, count, shift, scale):
    keys = gaussian(count + 500, 18) * scale + shift
    check_knn(device, keys[:count], keys[count:], 9)


def test_dimensions_of_very_different_scales(device, count):
    keys = gaussian(count + 500, 18) * torch.logspace(-4, 4, 18)
    check_knn(device, keys[:count], keys[count:], 9)


def test_outliers(device, count):
    queries, bank = gaussian(count, 18), gaussian(700, 18)
    bank[0] *= 1e6
    bank[345, 2] = -1e12
    queries[1] = bank[0] + 1
    queries[0, 5] = 1e3
    check_knn(device, queries, bank, 9)


@pytest.mark.parametrize("scale", [2.0**-90, 2.0**-70, 2.0**63, 2.0**100])
def test_distances_that_underflow_or_overflow_tie(device, count, scale):
    queries, bank = small_integers(count, 6) * scale, small_integers(400, 6) * scale
    check_exact_order(device, queries, bank, 12)


@pytest.mark.parametrize("k", [5, 300])
def test_nan_comes_last(device, count, k):
    queries, bank = small_integers(count, 5), small_integers(300, 5)
    bank[0, 1], bank[7, 4], bank[100, 0], bank[299, 2] = math.nan, math.inf, -math.nan, -math.inf
    queries[1, 3] = math.nan
    queries[0, 4] = math.inf
    check_exact_order(device, queries, bank, k)


def test_a_bank_that_is_mostly_nan(device, count):
    bank = torch.full((400, 5), math.nan)
    bank[[50, 390]] = small_integers(2, 5)
    check_exact_order(device, small_integers(count, 5), bank, 4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_knn_element_types(device, count, dtype):
    wide = dtype == torch.float64
    queries, bank = torch.randn(count, 37, dtype=dtype), torch.randn(450, 37, dtype=dtype)
    distances, indices = check_knn(device, queries, bank, 11, 1e-14 if wide else 3e-6)
    assert distances.dtype == (torch.float64 if wide else torch.float32)
    assert indices.dtype == torch.int64


@pytest.mark.parametrize(("shift", "scale"), [(1, 1e-12), (0, 1e-120), (0, 1e120)])
def test_float64_beyond_the_reach_of_float32(device, count, shift, scale):
    keys = gaussian(count + 400, 10).double() * scale + shift
    check_knn(device, keys[:count], keys[count:], 5, 1e-14)


def test_knn_is_independent_of_batch_and_threads(device):
    keys = gaussian(1, 21) + 1e-3 * gaussian(3040, 21)
    queries, bank = keys[:40] + 1, keys[40:]
    together = run(ops.knn, device, queries, bank, 30)
    previous = torch.get_num_threads()
    try:
        for threads, rows in [(1, slice(3, 4)), (3, slice(3, 4)), (2, slice(7, 40)), (5, slice(9))]:
            torch.set_num_threads(threads)
            distances, indices = run(ops.knn, device, queries[rows], bank, 30)
            assert torch.equal(indices, together[1][rows])
            assert torch.equal(distances, together[0][rows])
    finally:
        torch.set_num_threads(previous)


@pytest.mark.parametrize(
    ("rows", "size", "dim", "noise"),
    [
        (2100, 70, 3, 1),
        (9, 14_000, 2, 1),
        (20, 9000, 40, 1e-2),
        (20, 3000, 300, 1e-4),
        (9, 20, 70_000, 1),
    ],
)
def test_large_searches_equal_those_of_single_queries(device, backend, rows, size, dim, noise):
    if backend.startswith("emulated"):
        pytest.skip("too large to emulate")
    keys = gaussian(4, dim)[torch.randint(4, (rows + size,))] + noise * gaussian(rows + size, dim)
    queries, bank = keys[:rows], keys[rows:]
    distances, indices = check_knn(device, queries, bank, 10, 3e-6 if dim < 1000 else 3e-5)
    for row in (0, rows // 2, rows - 1):
        alone = run(ops.knn, device, queries[row : row + 1], bank, 10)
        assert torch.equal(alone[0][0], distances[row])
        assert torch.equal(alone[1][0], indices[row])


def peaked(rows, dim, peaks=1, margin=12):
    """Square roots of probabilities, from unsure to confident, with a few clear favourites."""
    favourites = torch.randint(dim, (rows, peaks))
    heights = margin * torch.rand(rows, 1).expand(rows, peaks)
    return gaussian(rows, dim).scatter_add(1, favourites, heights).softmax(1).sqrt()


def half_in_tight_clusters(rows, dim):
    keys = gaussian(rows, dim)
    keys[::2] = gaussian(2, dim)[torch.randint(2, (rows // 2,))] + 1e-5 * keys[::2]
    return keys


def with_spoilt_rows(rows, dim):
    keys = peaked(rows, dim)
    keys[3::97, 1], keys[5::89, 0], keys[7::83] = math.nan, math.inf, 1e12 * keys[7::83]
    return keys


HARD_KEYS = {
    "one_peak": peaked,
    "six_peaks": lambda rows, dim: peaked(rows, dim, peaks=6),
    "adjacent_peaks": lambda rows, dim: peaked(rows, dim // 2 + 1).repeat_interleave(2, 1)[:, :dim],
    "negative_peaks": lambda rows, dim: -peaked(rows, dim),
    "nearly_one_hot": lambda rows, dim: peaked(rows, dim, margin=200),
    "one_hot": lambda rows, dim: torch.eye(dim)[torch.randint(dim, (rows,))],
    "clusters": half_in_tight_clusters,
    "spoilt": with_spoilt_rows,
    "ever_nearer": lambda rows, dim: (
        gaussian(rows, dim) - torch.arange(rows)[:, None].roll(30) / 50
    ),
    "underflow": lambda rows, dim: small_integers(rows, dim) * 2.0**-74,
    "overflow": lambda rows, dim: small_integers(rows, dim) * 2.0**63,
    "runs_of_one_sign": lambda rows, dim: (
        gaussian(rows, dim).sign().repeat_interleave(16, 1)[:, :dim] + 0.01 * gaussian(rows, dim)
    ),
    "float64": lambda rows, dim: 1 + 1e-12 * peaked(rows, dim).double(),
    "float16": lambda rows, dim: peaked(rows, dim).half(),
}


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("kind", HARD_KEYS)
@pytest.mark.parametrize(("size", "dim", "k"), [(9000, 3, 1), (5000, 101, 20), (2400, 430, 7)])
def test_screens_change_nothing(device, kind, size, dim, k):
    """Thirty queries are screened, twelve share tiles of distances, and one goes alone."""
    queries, bank = HARD_KEYS[kind](30 + size, dim).split([30, size])
    together = run(ops.knn, device, queries, bank, k)
    for step in (1, 3, 12):
        parts = [run(ops.knn, device, some, bank, k) for some in queries.split(step)]
        for whole, pieces in zip(together, zip(*parts, strict=True), strict=True):
            torch.testing.assert_close(whole, torch.cat(pieces), rtol=0, atol=0, equal_nan=True)


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("noise", [0, 1e-6, 1e-4, 1e-2])
def test_queries_far_from_a_bank_of_nearly_one_row(device, noise):
    queries, bank = gaussian(20, 150), gaussian(1, 150) + noise * gaussian(3000, 150)
    _, indices = check_knn(device, queries, bank, 10)
    assert torch.equal(indices[7:8], run(ops.knn, device, queries[7:8], bank, 10)[1])


@pytest.mark.cpu_kernels
@pytest.mark.parametrize(("rows", "size", "k"), [(700, 40, 40), (70, 3000, 2900), (5, 40_000, 300)])
def test_threads_share_searches_without_a_screen(device, rows, size, k):
    previous = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        check_exact_order(device, small_integers(rows, 19), small_integers(size, 19), k)
    finally:
        torch.set_num_threads(previous)


@pytest.mark.cpu_kernels
def test_threads_agree_on_giving_up_a_screen(device):
    """About three queries in four give up, so the verdict is in doubt while threads race."""
    bank = torch.cat([torch.full((1500, 24), 50.0), gaussian(1500, 24)])[torch.randperm(3000)]
    previous = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        for _ in range(30):
            queries = gaussian(256, 24) + 50 * (torch.rand(32, 1) < 0.7).repeat_interleave(8, 0)
            alone = [run(ops.knn, device, some, bank, 5)[1] for some in queries.split(15)]
            assert torch.equal(run(ops.knn, device, queries, bank, 5)[1], torch.cat(alone))
    finally:
        torch.set_num_threads(previous)


def test_knn_with_any_strides(device):
    queries, bank = small_integers(8, 20).to(device).T, small_integers(200, 16).to(device)[::2, ::2]
    _, indices = ops.knn(queries, bank, 5)
    expected = all_distances(queries.cpu(), bank.cpu()).argsort(dim=1, stable=True)
    assert torch.equal(indices.cpu(), expected[:, :5])


@pytest.mark.parametrize(("rows", "size", "k"), [(0, 5, 2), (3, 5, 0), (3, 0, 0)])
def test_knn_of_nothing(device, rows, size, k):
    distances, indices = run(ops.knn, device, gaussian(rows, 4), gaussian(size, 4), k)
    assert distances.shape == indices.shape == (rows, k)


@pytest.mark.parametrize(
    ("queries", "bank", "k", "error", "name"),
    [
        (torch.ones(4), torch.ones(5, 4), 1, ValueError, "queries"),
        (torch.ones(2, 0), torch.ones(5, 0), 1, ValueError, "queries"),
        (torch.ones(2, 4), torch.ones(5, 3), 1, ValueError, "bank"),
        (torch.ones(2, 4), torch.ones(5, 4).long(), 1, TypeError, "bank"),
        (torch.ones(2, 4), torch.ones(5, 4), -1, ValueError, "k must"),
        (torch.ones(2, 4), torch.ones(5, 4), 1.5, TypeError, "k must"),
    ],
)
def test_knn_names_bad_arguments(device, queries, bank, k, error, name):
    with pytest.raises(error, match=name):
        run(ops.knn, device, queries, bank, k)


def test_knn_gradients(device):
    inputs = gaussian(6, 5), gaussian(40, 5)
    ours = [array.to(device, copy=True).requires_grad_() for array in inputs]
    exact = [array.double().requires_grad_() for array in inputs]
    upstream = torch.randn(6, 4)
    ops.knn(*ours, 4)[0].backward(upstream.to(device))
    all_distances(*exact).sort(1).values[:, :4].backward(upstream.double())
    for actual, expected in zip(ours, exact, strict=True):
        torch.testing.assert_close(actual.grad.cpu(), expected.grad.float())


@given(
    rows=st.integers(1, 40),
    size=st.integers(1, 400),
    dim=st.integers(1, 70),
    k=st.integers(1, 40),
    seed=st.integers(0, 1000),
)
def test_knn_is_a_stable_sort_for_any_shape(device, rows, size, dim, k, seed):
    torch.manual_seed(seed)
    check_exact_order(device, small_integers(rows, dim), small_integers(size, dim), min(k, size))


def voting_problem(rows, size, classes):
    """Scores, keys, bank keys and bank labels."""
    keys, bank = root_probabilities(rows, classes), root_probabilities(size, classes)
    return keys.square(), keys, bank, torch.randint(classes, (size,))


def exact_rectify(scores, keys, bank, labels, k=50, alpha=0.5, bandwidth=0.1):
    if labels.ndim == 1:
        labels = torch.nn.functional.one_hot(labels.long(), scores.shape[1])
    rectified = []
    for row, distances in enumerate(all_distances(keys, bank)):
        own_k, share, width = (s[row] if torch.is_tensor(s) else s for s in (k, alpha, bandwidth))
        d, nearest = (part[:own_k] for part in distances.sort(stable=True))
        vote = (-d / (width * d[-1] + 1e-12)).softmax(0) @ labels[nearest].double()
        rectified.append((1 - share) * scores[row].double() + share * vote)
    return torch.stack(rectified)


def check_rectify(device, *arguments, tolerance=1e-5):
    rectified = run(ops.rectify, device, *arguments)
    assert rectified.dtype == arguments[0].dtype
    expected = exact_rectify(*arguments)
    torch.testing.assert_close(rectified.double(), expected, rtol=0, atol=tolerance, equal_nan=True)
    return rectified


@pytest.mark.parametrize("settings", [(), (1, 1.0, 0.3), (7, 0.0, 1.0), (20, 0.9, 0.0)], ids=str)
@pytest.mark.parametrize("shape", [(1, 2100, 10), (35, 500, 101), (20, 60, 1)], ids=str)
def test_rectify_matches_float64(device, shape, settings):
    rectified = check_rectify(device, *voting_problem(*shape), *settings)
    torch.testing.assert_close(rectified.sum(1), torch.ones(shape[0]))


def test_rectify_on_a_planted_case(device):
    bank, labels = torch.tensor([[9.0], [2.0], [-1.0]]), torch.tensor([0, 1, 2])
    scores = torch.tensor([[1.0, 0.0, 0.0]])
    rectified = run(ops.rectify, device, scores, torch.zeros(1, 1), bank, labels, 2, 0.25, 0.75)
    nearer = 1 / (1 + math.exp(-1))
    assert rectified[0].tolist() == pytest.approx([0.75, 0.25 * (1 - nearer), 0.25 * nearer])


def test_rectify_with_more_than_1024_neighbours(device):
    check_rectify(device, *voting_problem(3, 1300, 6), 1100)


def test_rectify_with_soft_labels(device, count):
    scores, keys, bank, _ = voting_problem(count, 300, 19)
    check_rectify(device, scores, keys, bank, torch.rand(300, 19).softmax(1), 12)


@pytest.mark.parametrize("per_row", [(0,), (1,), (2,), (0, 1, 2)], ids=str)
def test_rectify_with_settings_for_each_row(device, count, per_row):
    own = torch.randint(1, 300, (count,)), torch.rand(count), torch.rand(count) + 0.05
    settings = [own[i] if i in per_row else shared for i, shared in enumerate((9, 0.4, 0.2))]
    check_rectify(device, *voting_problem(count, 250, 8), *settings)


def test_rectify_where_all_neighbours_coincide_with_the_key(device):
    keys = torch.ones(2, 3)
    check_rectify(device, torch.rand(2, 4), keys, keys.repeat(5, 1), torch.arange(10) % 4, 6)


def test_a_nan_key_spoils_its_row_alone(device, count):
    scores, keys, bank, labels = voting_problem(count, 200, 30)
    keys[1, 2] = bank[3, 0] = math.nan
    spoiled = check_rectify(device, scores, keys, bank, labels, 5).isnan()
    assert spoiled[1].all()
    assert spoiled.sum() == 30


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_rectify_element_types(device, dtype):
    *floats, labels = voting_problem(20, 300, 13)
    tolerance = max(1e-13, torch.finfo(dtype).eps)
    check_rectify(device, *(a.to(dtype) for a in floats), labels.int(), tolerance=tolerance)


def test_rectify_with_any_strides(device):
    inputs = voting_problem(5, 90, 7)
    strided = [torch.stack([a, a + 1], -1).to(device)[..., 0] for a in inputs]
    torch.testing.assert_close(ops.rectify(*strided).cpu(), exact_rectify(*inputs).float())


def test_numpy_in_numpy_out(device):
    if device.type != "cpu":
        pytest.skip("NumPy arrays live on the CPU")
    inputs = voting_problem(5, 90, 7)
    arrays = [array.numpy() for array in inputs]
    rectified, (_, indices) = ops.rectify(*arrays), ops.knn(arrays[2][::-1], arrays[2], 1)
    assert isinstance(rectified, np.ndarray)
    assert isinstance(indices, np.ndarray)
    np.testing.assert_allclose(rectified, exact_rectify(*inputs), atol=1e-5)
    np.testing.assert_array_equal(indices[::-1, 0], np.arange(90))


@pytest.mark.parametrize("rows", [19, 20])
def test_k_beyond_the_bank(device, rows):
    small, empty = voting_problem(rows, 3, 4), voting_problem(rows, 0, 4)
    check_rectify(device, *small, 5)
    with pytest.raises(ValueError, match="bank_keys"):
        run(ops.rectify, device, *empty, 5)
    for _, keys, bank, _ in (small, empty):
        with pytest.raises(ValueError, match="k must"):
            run(ops.knn, device, keys, bank, 5)


def test_rectify_without_rows(device):
    assert run(ops.rectify, device, *voting_problem(0, 9, 4)).shape == (0, 4)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("scores", torch.ones(4), ValueError),
        ("keys", torch.ones(3, 4), ValueError),
        ("bank_keys", torch.ones(3, 5), ValueError),
        ("bank_labels", torch.tensor([0, 1]), ValueError),
        ("bank_labels", torch.tensor([0, 4, 1]), ValueError),
        ("bank_labels", torch.tensor([0, -1, 1]), ValueError),
        ("bank_labels", torch.ones(3), TypeError),
        ("bank_labels", torch.ones(3, 5), ValueError),
        ("k", 0, ValueError),
        ("k", torch.tensor([1, 0]), ValueError),
        ("k", torch.tensor([1.0, 2.0]), TypeError),
        ("alpha", 1.5, ValueError),
        ("alpha", torch.tensor([0.5, math.nan]), ValueError),
        ("bandwidth", -1.0, ValueError),
        ("bandwidth", torch.ones(3), ValueError),
    ],
)
def test_rectify_names_bad_arguments(device, name, value, error):
    names = ["scores", "keys", "bank_keys", "bank_labels"]
    arguments = dict(zip(names, voting_problem(2, 3, 4), strict=True)) | {name: value}
    with pytest.raises(error, match=rf"^{name}\b"):
        ops.rectify(**{n: a.to(device) if torch.is_tensor(a) else a for n, a in arguments.items()})


def test_rectify_gradients(device):
    inputs = *voting_problem(4, 30, 5)[:3], torch.rand(30, 5)
    ours = [array.to(device, copy=True).requires_grad_() for array in inputs]
    exact = [array.double().requires_grad_() for array in inputs]
    upstream = torch.randn(4, 5)
    ops.rectify(*ours, 6, 0.5, 0.5).backward(upstream.to(device))
    exact_rectify(*exact, 6, 0.5, 0.5).backward(upstream.double())
    for actual, expected in zip(ours, exact, strict=True):
        torch.testing.assert_close(actual.grad.cpu(), expected.grad.float())


@pytest.mark.cpu_kernels
def test_the_benchmarks_peak_counts_the_products_of_every_thread(device):
    call = backends.Call(torch.empty(0))
    call.place = (1, *call.place[1:])
    once = backends.cpu.integer_peak(call, 1)
    call.place = (3, *call.place[1:])
    assert backends.cpu.integer_peak(call, 5) == 15 * once > 0
