import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from univfast import ops
from univfast.ops.backends import CPU_BACKENDS
from univfast.ops.reference import mixtures as twin

ALL_OPS = [ops.gmm_statistics, ops.fisher_vector, ops.super_coding, ops.mixture_encodings]


def sample(images, count, dim, components, spread=1.0):
    """Descriptors drawn from a random mixture, then the mixture. A wide spread peaks posteriors."""
    weights = (torch.rand(components) + 0.2).softmax(0)
    means = spread * torch.randn(components, dim)
    variances = 1 + min(spread, 0.7) * (2 * torch.rand(components, dim) - 1)
    owners = torch.randint(components, (images, count))
    x = means[owners] + variances[owners].sqrt() * torch.randn(images, count, dim)
    return x, weights, means, variances


def run(op, device, *arrays, **settings):
    moved = (None if array is None else array.to(device) for array in arrays)
    results = op(*moved, **settings)
    return tuple(r.cpu() for r in results) if isinstance(results, tuple) else results.cpu()


def exact_statistics(x, weights, means, variances, lengths=None):
    return twin.gmm_statistics(*(a.double() for a in (x, weights, means, variances)), lengths)


def exact_codes(x, weights, means, variances, lengths=None, relevance=16.0):
    statistics = (*exact_statistics(x, weights, means, variances, lengths), weights.double())
    return twin.fisher_vector(*statistics, x, lengths), twin.super_coding(*statistics, relevance)


def assert_near(actual, expected, tolerance=2e-4):
    """Entries that cancel are as uncertain as the rest, so errors count against the largest."""
    scale = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance * scale)


def signed_square(codes):
    """Undoes the square root, which would magnify the rounding of entries near zero."""
    return codes.double() * codes.double().abs()


def check_statistics(device, *inputs, tolerance=2e-4):
    statistics = run(ops.gmm_statistics, device, *inputs)
    for actual, expected in zip(statistics, exact_statistics(*inputs), strict=True):
        assert_near(actual, expected, tolerance)
    return statistics


SHAPES = [
    (1, 1, 1, 1),
    (2, 37, 1, 3),
    (3, 50, 7, 5),
    (2, 130, 64, 32),
    (1, 67, 80, 17),
    (1, 45, 33, 211),
    (1, 20, 128, 64),
    (1, 9, 531, 6),
    (1, 3001, 10, 9),
    (19, 5, 16, 8),
]


@pytest.mark.parametrize("spread", [0.05, 0.4, 3.0], ids=["flat", "mixed", "peaked"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_statistics_match_float64(device, shape, spread):
    check_statistics(device, *sample(*shape, spread))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_codes_match_float64(device, shape):
    inputs = sample(*shape, spread=0.4)
    raw = run(ops.mixture_encodings, device, *inputs, normalize=False, relevance=3.0)
    unit = run(ops.mixture_encodings, device, *inputs, relevance=3.0)
    for code, normalized, exact in zip(raw, unit, exact_codes(*inputs, relevance=3.0), strict=True):
        assert_near(code, exact)
        assert_near(signed_square(normalized), signed_square(twin.normalize(exact)))


def test_each_encoding_alone_equals_both_together(device):
    inputs = sample(2, 40, 12, 7)
    fisher, adapted = run(ops.mixture_encodings, device, *inputs, normalize=False)
    assert_near(run(ops.fisher_vector, device, *inputs, normalize=False), fisher, 1e-6)
    assert_near(run(ops.super_coding, device, *inputs, normalize=False), adapted, 1e-6)


def test_conventions_on_one_descriptor(device):
    inputs = torch.tensor([[2.0]]), torch.ones(1), torch.zeros(1, 1), torch.ones(1, 1)
    assert [s.item() for s in run(ops.gmm_statistics, device, *inputs)] == pytest.approx([1, 2, 4])
    raw = torch.tensor([2, 3 / math.sqrt(2)])
    assert_near(run(ops.fisher_vector, device, *inputs, normalize=False), raw, 1e-6)
    assert_near(run(ops.fisher_vector, device, *inputs), (raw / raw.sum()).sqrt(), 1e-6)
    adapted = run(ops.super_coding, device, *inputs, normalize=False, relevance=1.0)
    assert_near(adapted, torch.tensor([1, (5 / 2 - 1 - 1) / math.sqrt(2)]), 1e-6)


@pytest.mark.parametrize("normalize", [False, True])
def test_fisher_vector_matches_vlfeat(device, normalize):
    from benchmarks import vlfeat

    if not vlfeat.available():
        pytest.skip("VLFeat is not installed")
    x, *mixture = sample(1, 150, 24, 10, spread=0.5)
    theirs = torch.from_numpy(
        vlfeat.fisher_vector(*(a.numpy() for a in (x[0], *mixture)), normalize)
    )
    ours = run(ops.fisher_vector, device, x[0], *mixture, normalize=normalize)
    assert_near(*((signed_square(ours), signed_square(theirs)) if normalize else (ours, theirs)))


def test_matches_scikit_learn_and_scikit_image(device):
    from skimage.feature import fisher_vector
    from sklearn.mixture import GaussianMixture

    training, x = sample(2, 200, 6, 4)[0].double().numpy()
    model = GaussianMixture(4, covariance_type="diag", random_state=0).fit(training)
    arrays = (x, model.weights_, model.means_, model.covariances_)
    inputs = [torch.from_numpy(array).float() for array in arrays]
    n, _, _ = run(ops.gmm_statistics, device, *inputs)
    assert_near(n, torch.from_numpy(model.predict_proba(x).sum(0)))
    # Theirs starts with the weights' gradient, and its variance block has the opposite sign.
    theirs = torch.from_numpy(fisher_vector(x, model)[4:]).view(2, -1) * torch.tensor([[1], [-1]])
    assert_near(run(ops.fisher_vector, device, *inputs, normalize=False), theirs.flatten())


@pytest.mark.parametrize("count", [70, 1500])
def test_lengths_hide_the_padding(device, count):
    x, *mixture = sample(4, count, 9, 5)
    lengths = torch.tensor([count, 0, 1, count // 2 + 3])
    x[torch.arange(count) >= lengths[:, None]] = torch.nan
    check_statistics(device, x, *mixture, lengths)
    codes = run(ops.mixture_encodings, device, x, *mixture, lengths.int(), normalize=False)
    for code, exact in zip(codes, exact_codes(x, *mixture, lengths), strict=True):
        assert_near(code, exact)
        assert not code[1].any()


@pytest.mark.parametrize(("shift", "scale"), [(1e4, 1), (-300, 0.01), (0, 1e-15), (0, 1e15)])
def test_any_origin_and_scale(device, shift, scale):
    x, weights, means, variances = sample(1, 100, 20, 9, spread=0.5)
    check_statistics(
        device, x * scale + shift, weights, means * scale + shift, variances * scale**2
    )


def test_dimensions_of_very_different_scales(device):
    x, weights, means, variances = sample(1, 100, 20, 9, spread=0.5)
    scale = torch.logspace(-8, 8, 20)
    check_statistics(device, x * scale, weights, means * scale, variances * scale**2)


@pytest.mark.parametrize("gap", [30, 1e3, 1e5])
def test_overlapping_components_in_distant_groups(device, gap):
    x, weights, means, variances = sample(1, 120, 16, 12, spread=0.3)
    x[:, ::2] += gap
    means[::2] += gap
    check_statistics(device, x, weights, means, variances)


def test_one_very_narrow_component(device):
    x, weights, means, variances = sample(1, 90, 16, 6, spread=0.5)
    variances[2] = 1e-8
    x[0, :30] = means[2] + 1e-4 * torch.randn(30, 16)
    check_statistics(device, x, weights, means, variances)


def with_a_constant_feature(dim, components, change, variance=1e-6):
    """Feature 1 was 5.3 in all of the mixture's rows. In the descriptors it has changed."""
    x, weights, means, variances = sample(2, 70, dim, components, spread=0.5)
    means[:, 1], variances[:, 1], x[..., 1] = 5.3, variance, 5.3 + change
    return x, weights, means, variances


def check_normalised_codes(device, *inputs):
    codes = run(ops.mixture_encodings, device, *inputs)
    for actual, raw in zip(codes, exact_codes(*inputs), strict=True):
        assert_near(signed_square(actual), signed_square(twin.normalize(raw)), 1e-4)


@pytest.mark.parametrize(("dim", "components"), [(4, 4), (33, 16), (64, 70), (130, 40)])
@pytest.mark.parametrize("change", [0, 0.01, 0.03, 0.2, 1, 10, 1000])
def test_a_feature_that_never_varied_leaves_the_posteriors_to_the_others(
    device, dim, components, change
):
    x, *mixture = with_a_constant_feature(dim, components, change)
    check_normalised_codes(device, x, *mixture)
    without = (part[..., torch.arange(dim) != 1] for part in (x, *mixture[1:]))
    expected = exact_statistics(next(without), mixture[0], *without)[0]
    assert_near(run(ops.gmm_statistics, device, x, *mixture)[0], expected, 1e-4)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("dim", "components"), [(5, 6), (64, 300)])
def test_far_descriptors_are_told_apart_by_the_last_bits_of_the_mixture(
    device, dim, components, dtype
):
    # A fit in float32 leaves such bits. Near descriptors, and a dead component, stand among them.
    x, weights, means, variances = with_a_constant_feature(dim, components, change=3)
    means[::2, 1] = means[0, 1].nextafter(torch.tensor(9.0))
    variances[::3, 1] = variances[0, 1].nextafter(torch.tensor(1.0))
    x[:, ::3, 1], weights[0] = 5.3, 0
    check_statistics(device, x.to(dtype), weights, means, variances, torch.tensor([70, 33]))


@pytest.mark.parametrize(
    "hazard", ["none", "far", "tiny", "huge", "groups", "narrow", "wide", "outlier", "weights"]
)
def test_screening_many_components_loses_no_posterior(device, hazard):
    # Components come in overlapping pairs, so that a wrongly dropped one shows.
    x, weights, means, variances = sample(1, 150, 45, 100, spread=2.0)
    means[1::2] = means[::2] + 0.3 * torch.randn(50, 45)
    variances[1::2] = variances[::2]
    x = (means + variances.sqrt() * torch.randn(2, 100, 45)).view(1, 200, 45)
    scale = {"tiny": 1e-15, "huge": 1e15}.get(hazard, 1)
    if hazard == "far":
        x, means = x + 1e4, means + 1e4
    elif hazard == "groups":
        x[0, :30] += 1e3
        means[:30] += 1e3
    elif hazard in ("narrow", "wide"):
        variances[7] = 1e-20 if hazard == "narrow" else 1e20
        x[0, 7] = means[7]
    elif hazard == "outlier":
        x[0, 5] = means[5] = 1e10
    elif hazard == "weights":
        weights[::3], weights[1::7] = 0, 1e-30
    check_statistics(device, x * scale, weights, means * scale, variances * scale**2)


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("spread", [0.5, 1.0, 3.0])
@pytest.mark.parametrize(("dim", "components"), [(9, 500), (65, 43), (128, 300), (275, 70)])
def test_screened_images_equal_the_sum_of_their_unscreened_parts(device, dim, components, spread):
    x, *mixture = sample(1, 330, dim, components, spread * 8 / dim**0.5)
    whole = check_statistics(device, x, *mixture)
    parts = [run(ops.gmm_statistics, device, part, *mixture) for part in x.split(30, 1)]
    for actual, pieces in zip(whole, zip(*parts, strict=True), strict=True):
        assert_near(actual, sum(pieces), 2e-5)


@pytest.mark.cpu_kernels
def test_the_screen_notices_when_its_guess_of_the_least_cost_is_wrong(device):
    # As bytes, all small means of component 1 round towards the descriptors, so the errors add up
    # rather than cancel. It then looks far cheaper than it is, and hides component 2, which ties.
    x, means = torch.full((1, 64, 256), 0.5), 200 * torch.eye(64, 256)
    x[..., -1] = means[2] = 0
    means[1] = 0.51 * 120 / 127
    means[1, -1] = 120
    means[2, -1] = ((x[0, 0] - means[1]).square().sum() - x[0, 0].square().sum()).sqrt()
    n, _, _ = run(ops.gmm_statistics, device, x, torch.ones(64) / 64, means, torch.ones(64, 256))
    assert n[0, 1:3].tolist() == pytest.approx([32, 32], rel=1e-2)


@pytest.mark.cpu_kernels
def test_threads_share_an_image_that_is_much_longer_than_the_rest(device):
    x, *mixture = sample(6, 3000, 20, 9)
    previous = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        check_statistics(device, x, *mixture, torch.tensor([5, 3000, 0, 130, 2100, 64]))
    finally:
        torch.set_num_threads(previous)


@pytest.mark.cpu_kernels
def test_too_many_components_are_refused(device):
    ones = torch.ones(2**23 + 1, 1)
    with pytest.raises(ValueError, match=r"at most 2\^23 components on the CPU, got 8388609"):
        ops.gmm_statistics(torch.ones(1, 1), ones[:, 0], ones, ones)


def test_two_points_far_apart_give_centred_statistics(device):
    x = torch.tensor([[9999.0], [0.0]])
    n, z1, z2 = run(ops.gmm_statistics, device, x, torch.ones(2) / 2, x, torch.full((2, 1), 0.1))
    assert n.tolist() == pytest.approx([1, 1])
    assert not z1.any()
    assert not z2.any()


def test_descriptor_far_from_every_mean(device):
    _, *mixture = sample(1, 1, 512, 5)
    n, _, _ = check_statistics(device, torch.full((1, 3, 512), 100.0), *mixture)
    assert n.sum().item() == pytest.approx(3)


def test_components_without_weight_encode_to_zeros(device):
    x, weights, means, variances = sample(1, 60, 5, 8)
    weights[1], weights[6] = 0, 1e-7
    n, _, _ = check_statistics(device, x, weights, means, variances)
    assert n[0, 1] == 0
    for code in run(ops.mixture_encodings, device, x[0], weights, means, variances):
        assert not code.view(2, 8, 5)[:, [1, 6]].any()
        assert code.norm().item() == pytest.approx(1, abs=1e-5)


def test_unused_component_without_relevance_encodes_to_zeros(device):
    x, weights, means, variances = sample(1, 20, 4, 3)
    means[2] += 1e3
    code = run(ops.super_coding, device, x[0], weights, means, variances, relevance=0.0)
    assert code.isfinite().all()
    assert not code.view(2, 3, 4)[:, 2].any()


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(("dim", "components"), [(10, 20), (48, 90)])
def test_a_non_finite_descriptor_spoils_its_image_alone(device, poison, dim, components):
    x, *mixture = sample(3, 50, dim, components, spread=3.0)
    clean = run(ops.fisher_vector, device, x, *mixture, normalize=False)
    x[1, 17, 3] = poison
    assert all(s[1].isnan().all() for s in run(ops.gmm_statistics, device, x, *mixture))
    spoiled = run(ops.fisher_vector, device, x, *mixture, normalize=False)
    assert spoiled[1].isnan().all()
    assert_near(spoiled[::2], clean[::2], 1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_element_types(device, dtype):
    x, *mixture = sample(2, 75, 21, 6, spread=0.5)
    x, wide = x.to(dtype), dtype == torch.float64
    statistics = check_statistics(device, x, *mixture, tolerance=1e-5 if wide else 2e-4)
    assert {s.dtype for s in statistics} == {torch.float64 if wide else torch.float32}
    codes = run(ops.mixture_encodings, device, x, *mixture)
    for code, exact in zip(codes, exact_codes(x, *mixture), strict=True):
        assert code.dtype == dtype
        tolerance = max(1e-5, 2 * torch.finfo(dtype).eps)
        assert_near(signed_square(code), signed_square(twin.normalize(exact)), tolerance)


def test_float64_keeps_its_precision_where_no_posterior_is_dropped(device):
    inputs = [array.double() for array in sample(2, 50, 11, 7, spread=0.05)]
    check_statistics(device, *inputs, tolerance=1e-12)


def test_any_strides(device):
    inputs = [array.to(device) for array in sample(3, 30, 10, 4)]
    strided = [torch.stack([array, -array], -1)[..., 0] for array in inputs]
    strided[0] = strided[0].mT.contiguous().mT
    expected = ops.fisher_vector(*inputs, normalize=False).cpu()
    assert_near(ops.fisher_vector(*strided, normalize=False).cpu(), expected, 1e-5)


def test_numpy_in_numpy_out(device):
    if device.type != "cpu":
        pytest.skip("NumPy arrays live on the CPU")
    x, *mixture = sample(1, 30, 10, 4)
    code = ops.fisher_vector(x[0].numpy()[::-1], *(a.numpy() for a in mixture), normalize=False)
    assert isinstance(code, np.ndarray)
    assert code.dtype == np.float32
    assert_near(torch.from_numpy(code), exact_codes(x, *mixture)[0][0])


@pytest.mark.parametrize("shape", [(0, 5, 3), (2, 0, 3), (0, 3)], ids=str)
def test_no_images_or_no_descriptors(device, shape):
    inputs = torch.empty(shape), *sample(1, 1, 3, 4)[1:]
    results = (
        *run(ops.gmm_statistics, device, *inputs),
        *run(ops.mixture_encodings, device, *inputs),
    )
    for result, tail in zip(results, [(4,), (4, 3), (4, 3), (24,), (24,)], strict=True):
        assert torch.equal(result, torch.zeros(*shape[:-2], *tail))


def test_independent_of_batch_and_threads(device):
    x, *mixture = sample(3, 1100, 12, 10, spread=0.5)
    together = run(ops.fisher_vector, device, x, *mixture, normalize=False)
    previous = torch.get_num_threads()
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            alone = run(ops.fisher_vector, device, x[1], *mixture, normalize=False)
            assert_near(alone, together[1], 2e-5)
    finally:
        torch.set_num_threads(previous)


def test_long_sums_keep_their_precision(device, backend):
    if backend.startswith("emul"):
        pytest.skip("too many descriptors to emulate")
    x = torch.full((1, 1_000_000, 1), 1.1)
    check_statistics(device, x, torch.ones(1), torch.zeros(1, 1), torch.ones(1, 1), tolerance=1e-4)


@pytest.mark.parametrize("op", ALL_OPS)
@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("x", torch.zeros(3), ValueError),
        ("x", torch.zeros(2, 5, 0), ValueError),
        ("x", torch.zeros(2, 5, 3, dtype=torch.int32), TypeError),
        ("weights", torch.zeros(0), ValueError),
        ("weights", [0.5, 0.5], TypeError),
        ("means", torch.zeros(4, 2), ValueError),
        ("variances", torch.ones(3, 3), ValueError),
        ("lengths", torch.tensor([1]), ValueError),
        ("lengths", torch.tensor([1.0, 2.0]), TypeError),
        ("lengths", torch.tensor([1, 6]), ValueError),
        ("lengths", torch.tensor([-1, 2]), ValueError),
    ],
)
def test_bad_arguments_are_named(device, op, name, value, error):
    arguments = dict(zip(["x", "weights", "means", "variances"], sample(2, 5, 3, 4), strict=True))
    arguments[name] = value
    with pytest.raises(error, match=name):
        op(**{n: a.to(device) if torch.is_tensor(a) else a for n, a in arguments.items()})


@pytest.mark.parametrize("relevance", [-1.0, math.nan, math.inf])
def test_bad_relevance(device, relevance):
    with pytest.raises(ValueError, match="relevance"):
        run(ops.super_coding, device, *sample(1, 5, 3, 4), relevance=relevance)


@pytest.mark.parametrize(
    ("name", "where", "value"),
    [
        ("weights", 1, -0.1),
        ("weights", 1, math.nan),
        ("weights", ..., 0.0),
        ("means", (2, 1), math.nan),
        ("variances", (3, 2), 0.0),
        ("variances", (0, 0), -1.0),
    ],
)
def test_bad_mixture_raises_on_the_cpu_and_gives_nan_on_cuda(device, backend, name, where, value):
    x, *mixture = sample(1, 5, 3, 4)
    mixture[["weights", "means", "variances"].index(name)][where] = value
    if backend in CPU_BACKENDS:
        with pytest.raises(ValueError, match=name):
            ops.fisher_vector(x, *mixture)
    else:
        assert run(ops.gmm_statistics, device, x, *mixture)[0].isnan().any()


@pytest.mark.parametrize(("name", "value"), [("means", -math.inf), ("variances", math.inf)])
@pytest.mark.parametrize("images", [0, 1])
def test_infinite_mixture_raises_on_the_cpu(device, backend, name, value, images):
    if backend not in CPU_BACKENDS:
        pytest.skip("only the CPU reads the mixture's values")
    x, weights, means, variances = sample(images, 5, 19, 4)
    {"means": means, "variances": variances}[name][3, 18] = value
    with pytest.raises(ValueError, match=rf"{name}\[3, 18\]"):
        ops.gmm_statistics(x, weights, means, variances)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_gradients_match_the_twin(device, dtype):
    inputs, lengths = sample(2, 14, 5, 3, spread=0.3), torch.tensor([14, 6])
    ours = [array.to(device, dtype, copy=True).requires_grad_() for array in inputs]
    exact = [array.double().requires_grad_() for array in inputs]
    results = ops.mixture_encodings(*ours, lengths.to(device), normalize=False)
    upstream = [torch.randn(result.shape) for result in results]
    gradients = torch.autograd.grad(results, ours, [u.to(device, dtype) for u in upstream])
    wanted = torch.autograd.grad(
        exact_codes(*exact, lengths), exact, [u.double() for u in upstream]
    )
    for actual, expected in zip(gradients, wanted, strict=True):
        assert_near(actual.cpu(), expected, 1e-9 if dtype == torch.float64 else 2e-4)


def test_normalisation_has_zero_gradient_at_zero(device):
    x, *mixture = (array.to(device) for array in sample(2, 6, 3, 2))
    x.requires_grad_()
    ops.fisher_vector(x, *mixture, torch.tensor([6, 0], device=device)).sum().backward()
    assert x.grad[0].isfinite().all()
    assert x.grad[0].any()
    assert not x.grad[1].any()


@given(
    count=st.integers(0, 70),
    dim=st.integers(1, 40),
    components=st.integers(1, 70),
    spread=st.sampled_from([0.1, 1.0, 30.0]),
    seed=st.integers(0, 1000),
)
def test_posteriors_sum_to_one_for_any_shape(device, count, dim, components, spread, seed):
    torch.manual_seed(seed)
    n, _, _ = check_statistics(device, *sample(1, count, dim, components, spread))
    assert n.sum().item() == pytest.approx(count, rel=1e-4)
