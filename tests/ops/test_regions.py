import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import roi_pool

from univfast import _C
from univfast.ops import background_pool, region_pool, region_scores, region_scoring
from univfast.ops.reference import regions as reference

NAN, INF = math.nan, math.inf
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
MODES = ["max", "avg"]
FORMATS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}

VIEWS = {
    "transposed": lambda maps: maps.transpose(2, 3),
    "stepped": lambda maps: maps[:, ::2, 1::2, ::3],
    "cropped": lambda maps: maps[:, 3:, 1:-1, 2:],
    "expanded": lambda maps: maps[:1, :, :1].expand(2, -1, 9, -1),
    "cropped channels-last": lambda maps: maps.to(memory_format=torch.channels_last)[:, 3:, :, 1:],
}

POOLS = {
    "region": lambda maps, boxes, **options: region_pool(maps, boxes, (2, 3), **options),
    "background": background_pool,
}


def random_boxes(count, maps, scale=1.0):
    """Boxes of every size, in no order of image; some stick out of the map."""
    images, _, height, width = maps.shape
    corners = (torch.rand(count, 2, 2) * 1.3 - 0.15) * torch.tensor([width, height]) / scale
    return torch.cat([torch.randint(images, (count, 1)), corners.sort(1).values.flatten(1)], 1)


def torchvision_maxima(maps, boxes, size, scale=1.0):
    return roi_pool(maps.to(boxes.dtype), boxes, size, scale).to(maps.dtype)


def cells_of_bins(maps, boxes, size, scale=1.0):
    """Whether torchvision puts each cell in each bin, [R, cells, rows, columns]."""
    images, _, height, width = maps.shape
    one_hot = torch.eye(height * width).view(1, -1, height, width).expand(images, -1, -1, -1)
    return torchvision_maxima(one_hot, boxes, size, scale).bool()


def pool_cells(maps, boxes, chosen, mode):
    """Pools the cells chosen by a mask [R, cells, ...] in float64, giving [R, C, ...]."""
    pooled = maps.new_zeros((len(boxes), maps.shape[1], chosen[0, 0].numel()))
    for row, image in enumerate(boxes[:, 0].long()):
        for place, mask in enumerate(chosen[row].reshape(chosen.shape[1], -1).T):
            if mask.any():
                cells = maps[image].flatten(1)[:, mask].double()
                pooled[row, :, place] = cells.mean(1) if mode == "avg" else cells.amax(1)
    return pooled.view(*pooled.shape[:2], *chosen.shape[2:])


def brute_force_background(maps, boxes, mode, scale=1.0):
    return pool_cells(maps, boxes, ~cells_of_bins(maps, boxes, 1, scale)[..., 0, 0], mode)


def assert_matches(actual, expected, mode="max"):
    """Maxima are exact; averages may differ by rounding."""
    tolerance = {"rtol": 0, "atol": 0} if mode == "max" else {}
    torch.testing.assert_close(actual.cpu(), expected.cpu(), equal_nan=True, **tolerance)


def assert_equals_torchvision(device, maps, boxes, size, scale=1.0):
    pooled = region_pool(maps.to(device), boxes.to(device), size, scale)
    assert pooled.device.type == device.type
    assert_matches(pooled, torchvision_maxima(maps, boxes, size, scale))
    return pooled


class TestRegionPool:
    @pytest.mark.parametrize("layout", FORMATS)
    @pytest.mark.parametrize(
        ("shape", "count", "size"),
        [
            ((1, 1, 1, 1), 3, 2),
            ((2, 3, 5, 7), 20, 7),
            ((3, 37, 14, 14), 40, (3, 5)),
            ((1, 131, 9, 11), 1, 7),
            ((1, 64, 13, 17), 150, 1),
            ((2, 19, 25, 38), 400, 2),
            ((1, 20, 19, 25), 120, 7),
            ((1, 5, 30, 30), 4, (17, 33)),
            ((1, 2, 1, 300), 60, (1, 4)),
            ((1, 3, 210, 190), 5, 3),
            ((1, 3, 130, 150), 300, 1),
            ((40, 9, 6, 6), 25, 4),
        ],
        ids=str,
    )
    def test_equals_torchvision(self, device, layout, shape, count, size):
        maps = torch.randn(shape).to(memory_format=FORMATS[layout])
        boxes = random_boxes(count, maps, 1 / 16)
        pooled = assert_equals_torchvision(device, maps, boxes, size, 1 / 16)
        assert pooled.is_contiguous(memory_format=FORMATS[layout])

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    @pytest.mark.parametrize("layout", FORMATS)
    @pytest.mark.parametrize("mode", MODES)
    @pytest.mark.parametrize(("count", "size"), [(3, (5, 4)), (70, 2)])
    def test_every_type(self, device, dtype, layout, mode, count, size):
        maps = torch.randn(2, 35, 11, 13, dtype=dtype).to(memory_format=FORMATS[layout])
        boxes = random_boxes(count, maps)
        expected = pool_cells(maps, boxes, cells_of_bins(maps, boxes, size), mode)
        pooled = region_pool(maps.to(device), boxes.to(device), size, mode=mode)
        assert_matches(pooled, expected, mode)

    @pytest.mark.cpu_kernels
    @pytest.mark.parametrize("layout", FORMATS)
    def test_every_float16_is_read_and_rounded_as_in_torch(self, device, layout):
        halves = torch.arange(-(2**15), 2**15).short().view(torch.float16)
        after = halves.roll(1)
        cells = [halves, halves, halves, halves, after, after, after, after]
        maps = torch.stack(cells, 1)[None, :, None].contiguous(memory_format=FORMATS[layout])
        boxes = torch.tensor([[0.0, first, 0, first + 3, 0] for first in range(5)])
        expected = maps[0, :, 0].float().unfold(1, 4, 1).mean(2).T.half()  # by quarters of a step
        pooled = region_pool(maps, boxes, 1, mode="avg").flatten(1)
        torch.testing.assert_close(pooled, expected, rtol=0, atol=0, equal_nan=True)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
    @pytest.mark.parametrize("layout", FORMATS)
    @pytest.mark.parametrize(("channels", "size"), [(48, 5), (51, 5), (129, (1, 2)), (160, 1)])
    def test_output_larger_than_the_cache(self, backend, device, dtype, layout, channels, size):
        if backend not in _C.instruction_sets:
            pytest.skip("only the CPU kernels treat such outputs differently")
        maps = torch.randn(1, channels, 9, 9).to(dtype, memory_format=FORMATS[layout])
        boxes = random_boxes(50, maps)
        expected = torchvision_maxima(maps, boxes, size)
        copies = (5 << 20) // expected.nbytes
        pooled = region_pool(maps, boxes.repeat(copies, 1), size)
        assert pooled.nbytes > 4 << 20
        assert (pooled.unflatten(0, (copies, -1)) == expected).all()

    @pytest.mark.parametrize("count", [4, 200])
    def test_maxima_skip_nan_as_torchvision_does(self, device, count):
        maps = torch.randn(1, 5, 12, 12)
        maps[torch.rand_like(maps) < 0.3] = NAN
        maps[0, 1], maps[0, 2], maps[0, 3, 5, 5] = NAN, -INF, INF
        assert_equals_torchvision(device, maps, random_boxes(count, maps), 3)

    def test_reversed_and_outlying_boxes(self, device):
        maps = -1 - torch.rand(1, 1, 8, 8)
        boxes = torch.tensor([[0.0, 5, 5, 2, 2], [0, 3, 3, 3, 3], [0, 20, 20, 30, 30]])
        expected = torch.stack([maps[0, 0, 5, 5], maps[0, 0, 3, 3], torch.tensor(0)])
        maps = maps.to(device).requires_grad_()
        pooled = region_pool(maps, boxes.to(device), 2)
        assert_matches(pooled.detach(), expected.view(3, 1, 1, 1).expand(3, 1, 2, 2))
        assert not torch.autograd.grad(pooled[2].sum(), maps)[0].any()

    def test_huge_coordinates_are_clamped(self, device):
        maps = torch.randn(1, 3, 4, 4)
        boxes = torch.tensor([[0, 0, 0, 1e30, 1e30], [0, 1e30, 1e30, 1e30, 1e30]])
        pooled = region_pool(maps.to(device), boxes.to(device), 1).flatten(1)
        assert_matches(pooled, torch.stack([maps[0].amax((1, 2)), torch.zeros(3)]))

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
    def test_boxes_keep_their_precision(self, device, dtype):
        maps = torch.zeros(258, 1, 1, 2052, dtype=dtype)
        maps[257, 0, 0, 2049] = 1
        box = torch.tensor([[257.0, 2049, 0, 2049, 0]])
        with torch.autocast(device.type, dtype):
            pooled = region_pool(maps.to(device), box.to(device), 1)
        assert (pooled.item(), pooled.dtype) == (1, dtype)

    def test_boxes_as_a_list_or_as_integers(self, device):
        maps = torch.randn(3, 4, 8, 8).to(device)
        table = torch.tensor([[0, 1, 1, 5, 6], [2, 0, 2, 7, 4], [2, 3, 3, 4, 7]], device=device)
        expected = torchvision_maxima(maps.cpu(), table.cpu().float(), 2)
        assert_matches(region_pool(maps, table, 2), expected)
        assert_matches(region_pool(maps, table[:, 1:].float().split([1, 0, 2]), 2), expected)

    def test_tied_maxima_send_their_gradient_to_the_first_cell(self, device):
        maps = torch.ones(1, 1, 4, 4, device=device, requires_grad=True)
        region_pool(maps, torch.tensor([[0.0, 1, 1, 3, 3]], device=device), 1).sum().backward()
        assert maps.grad.nonzero().tolist() == [[0, 0, 1, 1]]

    def test_gradient_equals_torchvisions(self, device):
        maps = torch.randn(2, 3, 9, 9, dtype=torch.float64, requires_grad=True)
        boxes = random_boxes(12, maps).double()
        upstream = torch.randn(12, 3, 2, 2, dtype=torch.float64)
        pooled = region_pool(maps.to(device), boxes.to(device), 2).cpu()
        torch.testing.assert_close(
            torch.autograd.grad(pooled, maps, upstream),
            torch.autograd.grad(roi_pool(maps, boxes, 2), maps, upstream),
        )

    @pytest.mark.parametrize("layout", FORMATS)
    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    @pytest.mark.parametrize(
        ("shape", "count"), [((3, 40, 70), 6), ((32, 6, 7), 60)], ids=["by planes", "by cells"]
    )
    def test_tied_gradients_go_where_torchvisions_do(self, device, shape, count, dtype, layout):
        exact = torch.randn(2, *shape).round().requires_grad_()
        boxes, upstream = random_boxes(count, exact), torch.randint(-2, 3, (count, shape[0], 2, 3))
        maps = exact.to(device, dtype, memory_format=FORMATS[layout])
        pooled = region_pool(maps, boxes.to(device), (2, 3))
        [ours] = torch.autograd.grad(pooled, exact, upstream.to(pooled))
        [theirs] = torch.autograd.grad(roi_pool(exact, boxes, (2, 3)), exact, upstream.float())
        assert torch.equal(ours, theirs)

    @pytest.mark.large
    def test_more_than_two_billion_outputs(self, backend, device):
        if backend == "reference":
            pytest.skip("the twin loops over bins in Python")
        maps, box = torch.randn(1, 256, 14, 14).half(), torch.tensor([[0.0, 1, 2, 12, 13]])
        pooled = region_pool(maps.to(device), box.to(device).expand(172_000, -1), 7)
        assert_matches(pooled[[0, -1]], torchvision_maxima(maps, box.repeat(2, 1), 7))


class TestBackgroundPool:
    @pytest.mark.parametrize("mode", MODES)
    @pytest.mark.parametrize("layout", FORMATS)
    @pytest.mark.parametrize(
        ("shape", "count"),
        [((1, 1, 1, 1), 9), ((3, 37, 9, 14), 60), ((1, 131, 7, 5), 1), ((2, 3, 35, 41), 20)],
        ids=str,
    )
    def test_equals_brute_force(self, device, mode, layout, shape, count):
        maps = torch.randn(shape).to(memory_format=FORMATS[layout])
        boxes = random_boxes(count, maps, 0.25)
        pooled = background_pool(maps.to(device), boxes.to(device), 0.25, mode)
        assert_matches(pooled, brute_force_background(maps, boxes, mode, 0.25), mode)

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    @pytest.mark.parametrize("mode", MODES)
    def test_every_type_and_every_kind_of_box(self, device, dtype, mode):
        maps = torch.randn(1, 21, 6, 8, dtype=dtype) - 3
        whole, outside, reversed_box = [0, 0, 7, 5], [20, 1, 30, 3], [5, 4, 2, 1]
        band, pillar, all_but_a_row = [-9, 2, 99, 3], [3, 0, 4, 5], [0, 1, 7, 5]
        corners = [whole, outside, reversed_box, band, pillar, all_but_a_row]
        boxes = torch.tensor([[0.0, *box] for box in corners])
        pooled = background_pool(maps.to(device), boxes.to(device), mode=mode)
        assert_matches(pooled, brute_force_background(maps, boxes, mode), mode)
        assert not pooled[0].any()

    def test_maxima_skip_nan(self, device):
        maps = torch.tensor([[NAN, 9, 2, NAN], [NAN, 9, -INF, NAN]]).view(1, 2, 1, 4)
        pooled = background_pool(maps.to(device), torch.tensor([[0.0, 1, 0, 1, 0]], device=device))
        assert pooled.tolist() == [[2, torch.finfo(torch.float32).min]]


@pytest.mark.parametrize("pool", POOLS.values(), ids=POOLS)
class TestBothPools:
    @pytest.mark.parametrize("mode", MODES)
    @pytest.mark.parametrize("view", VIEWS)
    def test_any_strides(self, device, pool, mode, view):
        maps = VIEWS[view](torch.randn(2, 40, 10, 21).to(device))
        boxes = random_boxes(9, maps).to(device)
        expected = pool(maps.contiguous(), boxes, mode=mode)
        assert_matches(pool(maps, boxes.T.contiguous().T, mode=mode), expected, mode)

    @pytest.mark.parametrize("outlier", [NAN, INF, 1e30])
    def test_an_outlier_spoils_only_the_averages_that_hold_it(self, device, pool, outlier):
        maps = torch.randn(1, 3, 12, 12)
        maps[0, :, 4, 5] = outlier
        boxes = random_boxes(150, maps)
        if pool is background_pool:
            expected = brute_force_background(maps, boxes, "avg")
        else:
            expected = pool_cells(maps, boxes, cells_of_bins(maps, boxes, (2, 3)), "avg")
        assert_matches(pool(maps.to(device), boxes.to(device), mode="avg"), expected, "avg")

    @pytest.mark.parametrize("mode", MODES)
    def test_boxes_do_not_depend_on_the_batch_or_the_threads(self, device, pool, mode):
        maps = torch.randn(2, 50, 16, 16).to(device)
        boxes = random_boxes(200, maps).to(device)
        original = torch.get_num_threads()
        try:
            torch.set_num_threads(3)
            together = pool(maps, boxes, mode=mode)
            torch.set_num_threads(1)
            apart = [pool(maps, part, mode=mode) for part in boxes.split([1, 2, 197])]
        finally:
            torch.set_num_threads(original)
        assert_matches(torch.cat(apart), together, mode)

    @pytest.mark.parametrize("mode", MODES)
    @pytest.mark.parametrize(
        ("shape", "count"),
        [
            ((2, 3, 4, 4), 0),
            ((0, 3, 4, 4), 0),
            ((1, 0, 4, 4), 2),
            ((1, 3, 0, 4), 2),
            ((1, 3, 4, 0), 2),
        ],
    )
    def test_empty(self, device, pool, mode, shape, count):
        maps, boxes = torch.ones(shape, device=device), torch.zeros(count, 5, device=device)
        pooled = pool(maps, boxes, mode=mode)
        assert pooled.shape[:2] == (count, shape[1])
        assert not pooled.any()

    @pytest.mark.parametrize(
        ("column", "value"), [(0, 2), (0, -1), (0, 0.5), (0, NAN), (1, NAN), (3, INF), (4, -INF)]
    )
    def test_a_bad_box_is_named(self, device, pool, column, value):
        boxes = torch.tensor([[1.0, 0, 0, 2, 2]]).repeat(9, 1)
        boxes[[4, 7], column] = value
        with pytest.raises(ValueError, match=r"boxes\[4\] is .* from 0 to 1, then four finite"):
            pool(torch.ones(2, 3, 4, 4, device=device), boxes.to(device))

    def test_a_box_needs_an_image(self, device, pool):
        with pytest.raises(ValueError, match=r"boxes\[0\]"):
            pool(torch.ones(0, 3, 4, 4, device=device), torch.zeros(1, 5, device=device))

    @pytest.mark.parametrize(
        ("change", "error", "message"),
        [
            ({"boxes": torch.zeros(3, 4)}, ValueError, r"shape \[boxes, 5\], got \[3, 4\]"),
            ({"boxes": [torch.zeros(3, 5)]}, ValueError, r"boxes\[0\] must have shape"),
            ({"maps": torch.ones(3, 4, 4)}, ValueError, r"features must have shape \[B, C, H, W\]"),
            ({"maps": torch.ones(1, 3, 4, 4).int()}, TypeError, "features must be float16"),
            ({"spatial_scale": 0}, ValueError, "spatial_scale must be finite"),
            ({"mode": "sum"}, ValueError, "mode must be 'max' or 'avg', got 'sum'"),
        ],
    )
    def test_bad_arguments(self, pool, change, error, message):
        options = {"maps": torch.ones(1, 3, 4, 4), "boxes": torch.zeros(1, 5)} | change
        with pytest.raises(error, match=message):
            pool(options.pop("maps"), options.pop("boxes"), **options)

    @pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
    def test_numpy_in_gives_numpy_out(self, device, pool, dtype):
        maps = torch.randn(2, 5, 6, 7).numpy().astype(dtype)[..., ::-1]
        boxes = random_boxes(6, maps)
        expected = pool(torch.from_numpy(maps.copy()), boxes).numpy()
        np.testing.assert_array_equal(pool(maps, boxes.numpy()), expected, strict=True)

    @pytest.mark.parametrize("mode", MODES)
    def test_gradient_equals_the_twins(self, device, pool, mode):
        maps = torch.randn(2, 3, 7, 8, requires_grad=True)
        boxes = random_boxes(10, maps)
        if pool is background_pool:
            expected = reference.background_pool(maps.double(), boxes, 1.0, mode == "avg")
        else:
            expected = reference.region_pool(maps.double(), boxes, 2, 3, 1.0, mode == "avg")
        upstream = torch.randn(expected.shape)
        pooled = pool(maps.to(device), boxes.to(device), mode=mode).cpu()
        torch.testing.assert_close(
            torch.autograd.grad(pooled, maps, upstream),
            torch.autograd.grad(expected, maps, upstream.double()),
        )

    def test_gradient_is_repeatable(self, device, pool):
        maps = torch.randn(1, 2, 8, 8).to(device).requires_grad_()
        pooled = pool(maps, random_boxes(512, maps).to(device))
        upstream = torch.randn_like(pooled)
        first, second = (
            torch.autograd.grad(pooled, maps, upstream, retain_graph=True)[0] for _ in range(2)
        )
        assert_matches(first, second)


@given(
    corners=st.lists(st.tuples(*[st.integers(-20, 70)] * 4), min_size=1, max_size=8),
    size=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    scale=st.sampled_from([1.0, 0.5, 0.25, 0.1, 1 / 3]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_region_pool_rounds_as_torchvision_does(device, corners, size, scale, dtype):
    maps = torch.randn(1, 2, 23, 31, generator=torch.Generator().manual_seed(0)).to(dtype)
    boxes = torch.tensor([(0, *box) for box in corners], dtype=dtype)
    assert_equals_torchvision(device, maps, boxes, size, scale)


@pytest.mark.parametrize(
    ("size", "error"), [(0, ValueError), ((2, 2, 2), ValueError), (2.0, TypeError)]
)
def test_bad_output_size(size, error):
    with pytest.raises(error, match="output_size must be"):
        region_pool(torch.ones(1, 1, 4, 4), torch.zeros(1, 5), size)


class TestRegionScores:
    @staticmethod
    def stored_scores(maps, boxes, weight, sizes, normalize):
        parts = [roi_pool(maps, boxes.double(), size).flatten(1) for size in sizes]
        pooled = torch.cat([*parts, reference.background_pool(maps, boxes, 1.0, False)], 1)
        return (torch.nn.functional.normalize(pooled) if normalize else pooled) @ weight.T

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    @pytest.mark.parametrize("normalize", [False, True])
    @pytest.mark.parametrize(("sizes", "bins"), [([3], 9), ([1, (2, 3)], 7)], ids=str)
    def test_equals_the_product_with_stored_features(self, device, dtype, normalize, sizes, bins):
        maps = torch.randn(2, 37, 9, 10, dtype=dtype)
        boxes = random_boxes(14, maps)
        weight = torch.randn(5, 37 * (bins + 1), dtype=dtype) / 50
        expected = self.stored_scores(maps.double(), boxes, weight.double(), sizes, normalize)
        inputs = (tensor.to(device) for tensor in (maps, boxes, weight))
        scores = region_scores(*inputs, sizes, normalize=normalize)
        torch.testing.assert_close(scores.cpu(), expected.to(dtype))

    @pytest.mark.parametrize("normalize", [False, True])
    def test_slices_and_their_gradients(self, device, monkeypatch, normalize):
        monkeypatch.setattr(region_scoring, "_SLICE_ELEMENTS", {"cpu": 256, "other": 256})
        maps = torch.randn(2, 37, 6, 6, dtype=torch.float64, requires_grad=True)
        weight = torch.randn(3, 37 * 5, dtype=torch.float64, requires_grad=True)
        boxes = random_boxes(9, maps)
        inputs = (tensor.to(device) for tensor in (maps, boxes, weight))
        scores = region_scores(*inputs, 2, normalize=normalize).cpu()
        expected = self.stored_scores(maps, boxes, weight, [2], normalize)
        upstream = torch.randn_like(expected)
        torch.testing.assert_close(scores, expected)
        torch.testing.assert_close(
            torch.autograd.grad(scores, (maps, weight), upstream),
            torch.autograd.grad(expected, (maps, weight), upstream),
        )

    def test_a_bad_box_in_a_later_slice_is_named(self, device, monkeypatch):
        monkeypatch.setattr(region_scoring, "_SLICE_ELEMENTS", {"cpu": 64, "other": 64})
        boxes = torch.zeros(20, 5)
        boxes[13, 0] = 1
        inputs = (torch.ones(1, 2, 3, 3), boxes, torch.ones(1, 4))
        with pytest.raises(ValueError, match=r"boxes\[13\]"):
            region_scores(*(tensor.to(device) for tensor in inputs), 1)

    @pytest.mark.parametrize("count", [0, 2])
    def test_nothing_to_normalize_scores_zero(self, device, count):
        inputs = (torch.zeros(1, 2, 3, 3), torch.zeros(count, 5), torch.ones(3, 4))
        scores = region_scores(*(tensor.to(device) for tensor in inputs), 1, normalize=True)
        assert_matches(scores, torch.zeros(count, 3))

    def test_weight_must_match_the_features(self):
        with pytest.raises(ValueError, match=r"weight must have shape \[classes, 10\]"):
            region_scores(torch.ones(1, 2, 3, 3), torch.zeros(1, 5), torch.ones(3, 8), 2)
