"""Odd shapes, strides, types and values, through every native entry point, forwards and backwards.

A call may refuse its input, but must not crash. On ordinary values it must also agree with the
twin, or else with another instruction set. `make fuzz` runs these at length under sanitizers.
"""

import contextlib
import math
import random
import warnings
from unittest import mock

import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st

import univfast as uf
from univfast import ops
from univfast.ops import backends
from univfast.ops.neighbors import PreparedBank

EXTREMES = [math.nan, math.inf, -math.inf, 0.0, -0.0, 3e38, -3e38, 1e19, 1e-44, 65504.0]
DTYPES = [torch.float32, torch.float32, torch.float64, torch.float16, torch.bfloat16]


class Maker(random.Random):
    """Draws arguments. A wild one plants extreme values."""

    def __init__(self, seed, wild):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.wild = wild
        self.dtype = self.choice(DTYPES if wild else DTYPES[:3])

    def size(self, most, least=0):
        """Often at the edge of a vector or a tile."""
        edge = 2 ** self.randint(0, most.bit_length()) + self.randint(-1, 1)
        return max(least, min(most, self.choice([edge, self.randint(1, most)])))

    def floats(self, *shape, low=-1.0, high=1.0, dtype=None):
        values = low + (high - low) * torch.rand(shape, dtype=torch.float64)
        if self.wild:
            if self.random() < 0.3:
                values = values.round()
            if self.random() < 0.2:
                values *= self.choice([1e-30, 1e-8, 1e8, 1e18, 1e37])
            for _ in range(self.choice([0, 0, 0, 1, 3])):
                values[torch.rand(shape) < self.choice([0.01, 0.3, 1])] = self.choice(EXTREMES)
        return self.strided(values.to(dtype or self.dtype))

    def integers(self, count, low, high):
        values = torch.randint(low, max(low, high) + 1, (count,))
        if self.wild and count and self.random() < 0.1:
            values[self.randrange(count)] = self.choice([-1, high + 1, 2**31, 2**62])
        return self.strided(values)

    def strided(self, values):
        """The same values with their axes in another order in memory, with gaps, or repeated."""
        if self.random() < 0.4:
            return values
        order = self.sample(range(values.ndim), values.ndim)
        moved, step = values.permute(order), self.choice([1, 1, 2])
        room = moved.new_empty([*moved.shape[:-1], step * moved.shape[-1] + self.choice([0, 1])])
        view = room[..., room.shape[-1] - step * moved.shape[-1] :: step].copy_(moved)
        view = view.permute([order.index(axis) for axis in range(values.ndim)])
        return view[:1].expand_as(view) if self.wild and self.random() < 0.1 else view


def scores(make):
    width = make.size(make.choice([40, 600, 9000]))
    return make.floats(make.size(min(40, 40_000 // (width + 1))), width, low=-0.1)


def topk(make):
    rows = scores(make)
    k = make.size(make.choice([min(17, rows.shape[1]), rows.shape[1]]) or 1)
    if make.random() < 0.3:  # Any bits will do as integers.
        dtype = make.choice([torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64])
        rows = make.strided(
            rows.double().view(torch.int64).bitwise_right_shift(make.choice([0, 48])).to(dtype)
        )
    rows, dim = make.choice([(rows, 1), (rows.T, 0), (rows.T.contiguous(), 0)])
    return ops.topk, rows, k, dim, make.random() < 0.5, make.random() < 0.5


def content_sparsity(make):
    # With an alpha of 0 or a huge one, K is not left to rounding.
    alpha = make.choice([0, 1e30, 0.05 * make.wild])
    return ops.content_sparsity, scores(make), alpha, make.size(3), make.size(700, 3)


def mixtures(make):
    images, count, dim, components = make.size(3), make.size(200), make.size(140), make.size(150)
    return (
        make.choice([ops.gmm_statistics, lambda *given: ops.mixture_encodings(*given, False)]),
        make.floats(images, count, dim),
        make.floats(components, low=0.01),
        make.floats(components, dim),
        make.floats(components, dim, low=0.2),
        make.choice([None, make.integers(images, 0, count)]),
    )


def normalized_codes(make):
    """The square root magnifies rounding without bound, so only wild runs get this far."""
    op, *arguments = mixtures(make)
    return make.choice([ops.fisher_vector, ops.super_coding]) if make.wild else op, *arguments


def maps(make):
    return make.floats(make.size(3), make.size(35), make.size(24), make.size(40))


def boxes(make, features):
    count, dtype = make.size(make.choice([3, 70])), make.choice(DTYPES[:3])
    corners = make.floats(count, 4, low=-3, high=max(features.shape[2:]) + 3, dtype=dtype)
    if make.random() < 0.7:
        corners = corners.reshape(-1, 2, 2).sort(1).values.flatten(1)
    owners = make.integers(count, 0, len(features) - 1)
    return make.strided(torch.cat([owners[:, None], corners], 1))


def regions(make):
    features, grid = maps(make), (make.size(5, 1), make.size(5, 1))
    where = features, boxes(make, features)
    scale, mode = make.choice([1, 1, 0.3, 4, 1e20]), make.choice(["max", "avg"])
    weight = make.floats(make.size(30), features.shape[1] * (math.prod(grid) + 2))
    return make.choice(
        [
            (ops.region_pool, *where, grid, scale, mode),
            (ops.roi_align, *where, grid, scale, make.randint(-1, 3), make.random() < 0.5),
            (ops.background_pool, *where, scale, mode),
            (ops.region_scores, *where, weight, [grid, 1], scale, make.random() < 0.5),
            (uf.nn.SpatialPyramidPool(grid), features),
        ]
    )


def neighbors(make):
    count, size, dim = make.size(70), make.size(1500), make.size(make.choice([9, 140]))
    keys, bank, k = make.floats(count, dim), make.floats(size, dim), make.size(size + 1)
    if not make.wild:  # Distances between integers are exact, so that all backends tie alike.
        keys, bank = (make.choice([1, 3, 100]) * both for both in (keys, bank))
        keys, bank = keys.round(), bank.round()
    classes = make.size(20)
    labels = make.choice([make.integers(size, 0, classes - 1), make.floats(size, classes, low=0)])
    own_k = make.choice([k, make.integers(count, 1, k)])
    votes = ops.rectify, make.floats(count, classes), keys, bank, labels, own_k
    metric = make.choice(["l2", "dot", "cosine" if make.wild else "dot"])  # Cosines round.

    def prepared(keys, bank):
        return PreparedBank(bank, metric).search(keys.detach(), k)

    return make.choice([(ops.knn, keys, bank, k, metric), (prepared, keys, bank), votes])


def dense_sift(make):
    grey = make.floats(make.size(60), make.size(90), low=0)
    return uf.features.dense_sift, grey, make.size(9, 1), make.size(9, 1)


def hog(make):
    image = make.floats(make.size(2), make.size(90), make.size(70), 3, low=0)
    if not make.wild:  # In 256ths the gradients are exact, so that all backends break ties alike.
        image = (256 * image).round() / 256
    return uf.features.hog_cells, image, make.size(9, 1)


def linear_svm(make):
    rows = make.floats(make.size(60), make.size(70), dtype=make.choice(DTYPES[:3]))
    labels, sparse = make.integers(len(rows), 0, make.size(20)).numpy(), make.random() < 0.3
    svm = uf.LinearSVM(make.choice([0.01, 1]), make.choice(["hinge", "squared_hinge"]))

    def fit(rows):
        given = scipy.sparse.csr_array(rows.detach().numpy()) if sparse else rows.detach().numpy()
        with warnings.catch_warnings(action="ignore"):
            weights = svm.fit(given, labels).coef_
        return torch.tensor(weights.shape)  # Where it stops depends on rounding.

    return fit, rows


def episodes(make):
    ways, shots, classes = make.size(19, 2), make.size(5, 1), make.size(25, 19)
    drawn = uf.fewshot.draw_episodes(
        torch.arange(8 * classes) % classes, make.size(9, 1), ways, shots, 3
    )
    classifier = make.choice(["prototype", "knn", "svm"])

    def classify(features):
        with warnings.catch_warnings(action="ignore"):
            predictions = uf.fewshot.classify_episodes(features, drawn, classifier, k=shots)
        assert 0 <= predictions.min() <= predictions.max() < ways
        return torch.tensor(predictions.shape)  # Rounding decides near ties.

    return classify, make.floats(8 * classes, make.size(300))


def outcome(call, *arguments):
    """The results and the gradient of the first argument, or the kind of refusal."""
    lead = arguments[0].detach().requires_grad_(arguments[0].is_floating_point())
    try:
        results = call(lead, *arguments[1:])
    except (ValueError, TypeError) as error:
        return type(error).__name__
    results = results if isinstance(results, tuple) else (results,)
    if not results[0].requires_grad:
        return results
    weights = torch.linspace(-1, 1, results[0].numel()).view(results[0].shape).to(results[0])
    return *results, *torch.autograd.grad(results[0], lead, weights, materialize_grads=True)


@contextlib.contextmanager
def running_on(backend, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with mock.patch.object(backends, "cpu", backends.CPU_BACKENDS[backend]):
            yield
    finally:
        torch.set_num_threads(before)


FAMILIES = [
    topk,
    content_sparsity,
    normalized_codes,
    regions,
    neighbors,
    dense_sift,
    hog,
    linear_svm,
    episodes,
]


@pytest.mark.parametrize("family", FAMILIES)
@given(seed=st.integers(0, 2**32 - 1), wild=st.booleans())
def test_no_input_crashes_a_kernel(family, seed, wild):
    make = Maker(seed, wild)
    call = family(make)
    with running_on("reference", 1):
        expected = outcome(*call)
    for backend in list(backends.CPU_BACKENDS)[1:]:
        with running_on(backend, make.choice([1, 1, 1, 3])):
            actual = outcome(*call)
        if isinstance(expected, str) or isinstance(actual, str):
            assert actual == expected
        elif wild and family is not topk:
            assert [(a.shape, a.dtype) for a in actual] == [(e.shape, e.dtype) for e in expected]
        else:
            for ours, twins in zip(actual, expected, strict=True):
                slack = 1e-3 * (ours.is_floating_point() and family is not topk)
                scale = 1 + twins.detach().abs().sum() / max(1, twins.numel()) if slack else 0
                torch.testing.assert_close(
                    ours, twins, rtol=slack, atol=slack * float(scale), equal_nan=True
                )
