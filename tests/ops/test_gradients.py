"""Native gradients, against autograd through the twins in float64."""

import contextlib
import functools
import math

import pytest
import torch
from every_op import OPS, assert_same, example
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves
from torchvision.ops import roi_pool

from univfast import ops
from univfast.ops import backends, neighbors, region_scoring
from univfast.ops.reference import mixtures as twin_mixtures

# The largest error, as a share of the largest gradient.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
DROPPED_POSTERIORS = 1e-4
every_dtype = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)

pytestmark = pytest.mark.kernels


@contextlib.contextmanager
def twins():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backends, "serves", lambda *_: False)
        yield


def strided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def gradients(op, arrays, upstream=None, layout=lambda tensor: tensor):
    """Those of the floating arrays, and the upstream gradients: random, unless they are given."""
    arrays = [array.detach().requires_grad_(array.is_floating_point()) for array in arrays]
    results = [result for result in tree_leaves(op(*arrays)) if result.is_floating_point()]
    upstream = upstream or [torch.randn(result.shape).to(result.dtype) for result in results]
    given = [layout(grad.to(result)) for grad, result in zip(upstream, results, strict=True)]
    leaves = [array for array in arrays if array.requires_grad]
    return torch.autograd.grad(results, leaves, given, materialize_grads=True), upstream


def check(device, op, *arrays, tolerance=0, floor=0, **options):
    actual, upstream = gradients(op, [array.to(device) for array in arrays], **options)
    with twins():
        exact = [array.double() if array.is_floating_point() else array for array in arrays]
        expected, _ = gradients(op, exact, upstream)
    tolerance = max(tolerance, TOLERANCE[arrays[0].dtype])
    for ours, theirs in zip(actual, expected, strict=True):
        largest = max(floor, theirs.abs().max().item() if theirs.numel() else 0)
        torch.testing.assert_close(ours.cpu().double(), theirs, rtol=0, atol=tolerance * largest)
    return actual


class TestSparsity:
    @every_dtype
    @pytest.mark.parametrize(
        ("shape", "k"), [((7,), 7), ((3, 2, 131), 9), ((5, 4099), 300), ((3, 5), 0), ((0, 5), 2)]
    )
    def test_topk(self, device, dtype, shape, k):
        tied = (4 * torch.randn(shape)).round().to(dtype)
        check(device, functools.partial(ops.topk, k=k), tied, layout=strided)

    @every_dtype
    @pytest.mark.parametrize("shape", [(9,), (2, 3, 333), (4, 2051), (0, 5), (3, 0)])
    def test_content_sparsity(self, device, dtype, shape):
        scores = (3 * torch.randn(shape)).softmax(-1).to(dtype)
        check(device, ops.content_sparsity, scores, layout=strided)

    def test_rows_that_keep_nothing_or_hold_nan_get_no_gradient(self, device):
        scores = torch.tensor([[-1, -2, -3], [0.5, math.nan, 0.1], [0, 0.2, 0]])
        [grad] = check(device, functools.partial(ops.content_sparsity, k_min=0), scores)
        assert grad.count_nonzero(1).tolist() == [0, 0, 1]


def mixture(images, count, dim, size, dtype=torch.float32, spread=3):
    """Descriptors and a mixture whose components lie about `spread` deviations apart."""
    real = torch.promote_types(dtype, torch.float32)
    means = spread * torch.randn(size, dim) / (2 * dim) ** 0.5
    variances = 1 + torch.rand(size, dim) / dim**0.5
    x = means[torch.randint(size, (images, count))] + torch.randn(images, count, dim)
    return x.to(dtype), *(p.to(real) for p in (torch.randn(size).softmax(0), means, variances))


RAW_CODES = {
    "fisher": functools.partial(ops.fisher_vector, normalize=False),
    "super": functools.partial(ops.super_coding, normalize=False, relevance=3.0),
    "both": functools.partial(ops.mixture_encodings, normalize=False),
}
# (images, descriptors, dimensions, components)
MIXTURE_SIZES = [(1, 1, 1, 1), (3, 67, 5, 3), (2, 130, 33, 37), (2, 21, 150, 6), (9, 9, 131, 70)]


class TestMixtures:
    @pytest.mark.parametrize("sizes", MIXTURE_SIZES, ids=str)
    def test_statistics(self, device, sizes):
        check(device, ops.gmm_statistics, *mixture(*sizes))

    @pytest.mark.parametrize("sizes", MIXTURE_SIZES, ids=str)
    def test_components_far_apart(self, device, sizes):
        # The weights' whole gradient may come from posteriors that are small enough to drop.
        check(device, ops.gmm_statistics, *mixture(*sizes, spread=12), tolerance=1e-3, floor=1e-2)

    @pytest.mark.parametrize("code", RAW_CODES)
    @pytest.mark.parametrize("sizes", MIXTURE_SIZES, ids=str)
    def test_raw_codes(self, device, sizes, code):
        check(device, RAW_CODES[code], *mixture(*sizes), layout=strided)

    @every_dtype
    @pytest.mark.parametrize("code", RAW_CODES)
    def test_lengths_hide_whatever_lies_past_them(self, device, dtype, code):
        x, *parameters = mixture(4, 70, 19, 5, dtype)
        lengths = torch.tensor([70, 0, 1, 65])
        hidden = torch.arange(70) >= lengths[:, None]
        x[hidden] = math.nan
        grads = check(
            device, RAW_CODES[code], x, *parameters, lengths, tolerance=DROPPED_POSTERIORS
        )
        assert not grads[0].cpu()[hidden].any()

    @every_dtype
    @pytest.mark.parametrize("op", [ops.fisher_vector, ops.super_coding])
    def test_normalised_codes(self, device, dtype, op):
        # The square root magnifies the rounding of entries near zero.
        check(device, op, *mixture(3, 50, 7, 4, dtype, spread=1), tolerance=2e-3)

    @pytest.mark.parametrize("relevance", [None, 5.0])
    @pytest.mark.parametrize(("size", "dim"), [(3, 5), (37, 33), (70, 131), (300, 64)])
    def test_normalisation_of_long_codes(self, device, size, dim, relevance):
        def away_from_zero(*shape):
            return (0.1 + torch.rand(shape)) * torch.randn(shape).sign()

        n, weights = 1 + torch.rand(2, size), torch.randn(size).softmax(0)
        z1, z2 = away_from_zero(2, size, dim), n[..., None] + 4 * away_from_zero(2, size, dim)

        def encode(*summary):
            if summary[0].dtype == torch.float32:
                settings = (None, 9, True, relevance, torch.float32)
                return torch.ops.univfast.encode_statistics(*summary, *settings)
            if relevance is None:
                raw = twin_mixtures.fisher_vector(*summary, torch.empty(2, 9, dim), None)
            else:
                raw = twin_mixtures.super_coding(*summary, relevance)
            return twin_mixtures.normalize(raw)

        check(device, encode, n, z1, z2, weights)

    def test_many_descriptors_and_components(self, device):
        check(device, RAW_CODES["fisher"], *mixture(2, 700, 64, 130, spread=10), tolerance=1e-3)

    def test_data_far_from_the_origin(self, device):
        x, weights, means, variances = mixture(2, 90, 24, 8)
        check(device, RAW_CODES["fisher"], x + 1e4, weights, means + 1e4, variances)

    def test_a_component_without_weight_gets_no_gradient(self, device):
        x, weights, means, variances = mixture(2, 30, 6, 4)
        weights[2] = 0
        grads = check(device, RAW_CODES["both"], x, weights, means, variances)
        assert not any(grad[2].any() for grad in grads[1:])

    @pytest.mark.parametrize("shape", [(0, 5), (3, 0)])
    def test_no_descriptors(self, device, shape):
        grads = check(device, ops.mixture_encodings, *mixture(*shape, 4, 3))
        assert not any(grad.any() for grad in grads)

    @pytest.mark.parametrize("place", range(4))
    def test_one_argument_at_a_time(self, device, place):
        arrays = [array.to(device) for array in mixture(2, 40, 9, 5)]
        together, upstream = gradients(ops.fisher_vector, arrays)
        arrays[place].requires_grad_()
        ops.fisher_vector(*arrays).backward(upstream[0].to(device))
        assert_same(arrays[place].grad, together[place])

    def test_one_statistic_at_a_time(self, device):
        check(device, lambda *arrays: ops.gmm_statistics(*arrays)[1], *mixture(2, 40, 9, 5))


@settings(max_examples=10)
@given(sizes=st.tuples(*(st.integers(1, most) for most in (4, 80, 40, 40))))
def test_mixtures_of_any_shape(device, sizes):
    torch.manual_seed(0)
    check(device, RAW_CODES["both"], *mixture(*sizes, spread=1))  # so that no posterior is dropped


def boxes_on(maps, count):
    """Boxes of all sizes, in no order. Some are reversed, and some reach or lie outside the map."""
    images, _, height, width = maps.shape
    corners = (1.4 * torch.rand(count, 2, 2) - 0.2) * torch.tensor([width, height])
    corners[count // 8 :] = corners[count // 8 :].sort(1).values
    return torch.cat([torch.randint(images, (count, 1)), corners.flatten(1)], 1)


def with_boxes(pool, boxes, **options):
    return lambda maps, *rest: pool(maps, boxes.to(maps.device), *rest, **options)


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


POOLS = {
    "inside": functools.partial(ops.region_pool, output_size=(3, 2)),
    "outside": ops.background_pool,
}


@pytest.mark.parametrize("mode", ["max", "avg"])
@pytest.mark.parametrize("pool", POOLS.values(), ids=POOLS)
class TestPools:
    @pytest.mark.parametrize(
        ("shape", "count"),
        [((1, 1, 1, 1), 3), ((5, 19, 7, 11), 4), ((2, 35, 13, 9), 60), ((1, 5, 70, 70), 40)],
        ids=str,
    )
    def test_tied_maps(self, device, pool, mode, shape, count):
        maps = (2 * torch.randn(shape)).round()
        check(device, with_boxes(pool, boxes_on(maps, count), mode=mode), maps)

    @every_dtype
    def test_channels_last(self, device, pool, mode, dtype):
        maps = channels_last(torch.randn(2, 21, 9, 12, dtype=dtype))
        op = with_boxes(pool, boxes_on(maps, 20), mode=mode)
        [grad] = check(device, op, maps, layout=channels_last)
        assert grad.is_contiguous(memory_format=torch.channels_last) or not backends.serves(grad)

    @every_dtype
    def test_strided_maps_and_gradients(self, device, pool, mode, dtype):
        maps = torch.randn(2, 6, 9, 12, dtype=dtype)
        op = with_boxes(pool, boxes_on(maps, 20).double(), mode=mode, spatial_scale=0.8)
        check(device, lambda maps: op(strided(maps).mT), maps, layout=strided)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
    def test_few_boxes_on_many_channels(self, device, pool, mode, dtype):
        maps = (2 * torch.randn(2, 29, 9, 12, dtype=dtype)).round()
        maps[:, 1], maps[:, 2, ::2] = -math.inf, math.nan
        op = with_boxes(pool, boxes_on(maps, 6), mode=mode)
        check(device, op, maps)
        check(device, op, channels_last(maps), layout=strided)

    def test_the_gradient_of_a_sum(self, device, pool, mode):
        maps = torch.randn(2, 6, 9, 12)
        op = with_boxes(pool, boxes_on(maps, 20), mode=mode)
        check(device, lambda maps: op(maps).sum(), maps)

    def test_cells_that_are_not_finite(self, device, pool, mode):
        maps = torch.randn(1, 4, 6, 6)
        maps[0, 0] = maps[0, 1, ::2] = math.nan
        maps[0, 2], maps[0, 3, 2:4] = -math.inf, math.inf
        check(device, with_boxes(pool, boxes_on(maps, 12), mode=mode), maps)

    def test_an_infinite_gradient_is_not_lost(self, device, pool, mode):
        maps = torch.randn(1, 3, 6, 6, device=device, requires_grad=True)
        pooled = pool(maps, torch.tensor([[0.0, 1, 1, 4, 4]], device=device), mode=mode)
        upstream = torch.ones_like(pooled)
        upstream[0, 1] = math.inf
        pooled.backward(upstream)
        assert maps.grad.isfinite().flatten(2).all(2).tolist() == [[True, False, True]]

    @pytest.mark.parametrize(("shape", "count"), [((2, 3, 4, 4), 0), ((2, 3, 0, 4), 2)])
    def test_nothing_to_pool(self, device, pool, mode, shape, count):
        maps = torch.randn(shape, device=device, requires_grad=True)
        pool(maps, boxes_on(maps, count).to(device), mode=mode).sum().backward()
        assert_same(maps.grad, torch.zeros_like(maps))

    def test_thousands_of_boxes_add_up(self, device, pool, mode):
        maps = torch.randn(1, 2, 6, 7, device=device, requires_grad=True)
        boxes = boxes_on(maps, 9).to(device)
        [few] = torch.autograd.grad(pool(maps, boxes, mode=mode).sum(), maps)
        [many] = torch.autograd.grad(pool(maps, boxes.repeat(500, 1), mode=mode).sum(), maps)
        torch.testing.assert_close(many, 500 * few, rtol=1e-4, atol=0)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_maps_larger_than_the_cache(layout):
    maps = torch.randn(2, 48, 211, 223).contiguous(memory_format=layout)
    boxes = boxes_on(maps, 30)
    ours, upstream = gradients(with_boxes(ops.region_pool, boxes, output_size=5), [maps])
    theirs, _ = gradients(with_boxes(roi_pool, boxes, output_size=5), [maps], upstream)
    torch.testing.assert_close(ours, theirs)


@every_dtype
@pytest.mark.parametrize("normalize", [False, True])
def test_region_scores(device, monkeypatch, dtype, normalize):
    monkeypatch.setattr(region_scoring, "_SLICE_ELEMENTS", {"cpu": 600, "other": 600})
    maps, weight = torch.randn(2, 21, 6, 7, dtype=dtype), torch.randn(3, 21 * 8, dtype=dtype)
    op = with_boxes(
        ops.region_scores, boxes_on(maps, 8), output_size=[1, (2, 3)], normalize=normalize
    )
    both = check(device, op, maps, weight, upstream=[torch.ones(8, 3)])
    for place in range(2):
        arrays = [maps.to(device, copy=True), weight.to(device, copy=True)]
        arrays[place].requires_grad_()
        op(*arrays).sum().backward()
        torch.testing.assert_close(arrays[place].grad, both[place])


@every_dtype
@pytest.mark.parametrize(("metric", "shift"), [("l2", 50), ("dot", 1), ("cosine", 1)])
def test_knn(device, monkeypatch, dtype, metric, shift):
    monkeypatch.setattr(neighbors, "_CHUNK_ELEMENTS", {"cpu": 300, "other": 300})
    queries, bank = torch.randn(11, 13, dtype=dtype), torch.randn(40, 13, dtype=dtype)
    search = functools.partial(ops.knn, k=6, metric=metric)
    check(device, search, queries + shift, bank + shift, layout=strided)


@pytest.mark.parametrize("per_row", [False, True])
def test_rectified_scores_alone(device, per_row):
    _, (scores, *others) = example("rectify", "cpu")
    alpha = torch.rand(len(scores)) if per_row else 0.3

    def rectify(scores):
        mine = alpha.to(scores.device) if per_row else alpha
        return ops.rectify(scores, *(array.to(scores.device) for array in others), alpha=mine)

    check(device, rectify, scores)


@pytest.mark.parametrize("name", OPS)
class TestEveryOp:
    def test_is_repeatable_in_deterministic_mode(self, device, name):
        op, arrays = example(name, device)
        torch.use_deterministic_algorithms(True)
        try:
            first, upstream = gradients(op, arrays)
            assert_same(gradients(op, arrays, upstream)[0], first)
        finally:
            torch.use_deterministic_algorithms(False)
        assert all(grad.isfinite().all() for grad in first)

    def test_does_not_depend_on_threads(self, device, name):
        op, arrays = example(name, device)
        threads, upstream, results = torch.get_num_threads(), None, []
        try:
            for count in (1, 3):
                torch.set_num_threads(count)
                grads, upstream = gradients(op, arrays, upstream)
                results.append(grads)
        finally:
            torch.set_num_threads(threads)
        for one, three in zip(*results, strict=True):
            torch.testing.assert_close(one, three, rtol=0, atol=1e-4 * one.abs().max().item())

    def test_refuses_double_backward(self, device, name):
        op, arrays = example(name, device)
        lead = arrays[1 if name.startswith("rectify") else 0].requires_grad_()
        loss = tree_leaves(op(*arrays))[0].square().sum()
        [grad] = torch.autograd.grad(loss, lead, create_graph=True)
        if name == "topk down columns":  # Its backward pass is torch's own scatter.
            return assert_same(torch.autograd.grad(grad.square().sum(), lead)[0], 4 * grad)
        with pytest.raises(RuntimeError, match="double backward is not supported"):
            grad.square().sum().backward()

    def test_takes_zeros_that_have_no_storage(self, device, name):
        op, arrays = example(name, device)
        grads, _ = gradients(lambda *arrays: tree_leaves(op(*arrays))[0].sgn(), arrays)
        assert not any(grad.any() for grad in grads)


def saved_bytes(op, *arrays):
    """What the graph keeps alive for the backward pass, beyond the arrays that it was given."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        _kept = op(*arrays)
    given = {array.untyped_storage().data_ptr() for array in arrays}
    return sum(size for address, size in storages.items() if address not in given)


def test_the_graph_keeps_little(device):
    scores = torch.rand(10, 1000, device=device, requires_grad=True)
    assert saved_bytes(lambda scores: ops.topk(scores + 0, 5), scores) == 10 * 5 * 8
    assert saved_bytes(lambda s: ops.content_sparsity(s + 0, k_max=5), scores) == 10 * 6 * 8

    maps = torch.randn(1, 8, 9, 9, device=device, requires_grad=True)
    boxes, weight = boxes_on(maps, 50).to(device), torch.randn(3, 8 * 17, device=device)
    assert saved_bytes(lambda m, b: ops.region_pool(m + 0, b, 4, mode="avg"), maps, boxes) == 4
    scoring = functools.partial(ops.region_scores, output_size=4, normalize=True)
    assert saved_bytes(scoring, maps, boxes, weight) == 50 * (3 + 1) * 4

    queries, bank = scores[:3].detach().requires_grad_(), scores
    assert saved_bytes(functools.partial(ops.knn, k=4), queries, bank) == 3 * 4 * 8
    x, *parameters = (array.to(device).requires_grad_() for array in mixture(2, 300, 6, 4))
    assert saved_bytes(ops.fisher_vector, x, *parameters) == 2 * 4 * (2 * 6 + 1) * 4
