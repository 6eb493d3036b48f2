import math

import numpy as np
import pytest
import torch
import torchvision
from every_op import assert_same
from hypothesis import given
from hypothesis import strategies as st
from test_regions import DTYPES, FORMATS, VIEWS, random_boxes
from torch.testing import assert_close

from univfast.nn import RoIAlign
from univfast.ops import roi_align
from univfast.ops.region_aligning import Bins, align_pyramid

every_format = pytest.mark.parametrize("layout", FORMATS)


def both_passes(op, maps, boxes, *settings):
    maps = maps.detach().requires_grad_()
    pooled = op(maps, boxes, *settings)
    upstream = torch.arange(pooled.numel()).sin().view(pooled.shape).bfloat16().to(pooled)
    [gradient] = torch.autograd.grad(pooled, maps, upstream, materialize_grads=True)
    return pooled.detach().cpu(), gradient.cpu()


def assert_as_torchvision(device, maps, boxes, *settings):
    """The results and the gradients, which it returns."""
    actual = both_passes(roi_align, maps.to(device), boxes.to(device), *settings)
    expected = both_passes(torchvision.ops.roi_align, maps.to(boxes), boxes, *settings)
    assert_close(actual, [tensor.to(maps.dtype) for tensor in expected])
    return actual


@every_format
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("ratio", [-1, 1, 2, 5])
def test_equals_torchvision(device, layout, aligned, ratio):
    maps = torch.randn(3, 19, 21, 37).contiguous(memory_format=FORMATS[layout])
    boxes = random_boxes(12, maps[:2], 0.3)
    pooled, _ = assert_as_torchvision(device, maps, boxes, (3, 4), 0.3, ratio, aligned)
    assert pooled.is_contiguous(memory_format=FORMATS[layout])


@every_format
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("channels", [1, 3, 147])
def test_every_type(device, layout, dtype, channels):
    maps = torch.randn(1, channels, 9, 20).to(dtype, memory_format=FORMATS[layout])
    boxes = random_boxes(5, maps).to(torch.promote_types(dtype, torch.float32))
    assert_as_torchvision(device, maps, boxes, 2)


@pytest.mark.parametrize("view", VIEWS)
def test_takes_any_strides(device, view):
    maps = VIEWS[view](torch.randn(2, 70, 12, 20, device=device))
    assert_as_torchvision(device, maps, random_boxes(6, maps), (2, 3), 1.0, 2)


@given(
    corners=st.lists(st.tuples(*[st.integers(-30, 70)] * 4), min_size=1, max_size=5),
    size=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    scale=st.sampled_from([1.0, 0.5, 0.25, 0.1, 1 / 3]),
    ratio=st.integers(0, 3),
    aligned=st.booleans(),
    channels=st.sampled_from([1, 9]),
)
def test_rounds_as_torchvision_does(device, corners, size, scale, ratio, aligned, channels):
    """Whole corners put samples right on the edges, past which they stop counting."""
    if aligned and not ratio:  # torchvision would allocate a negative number of samples
        corners = [(min(a, c), min(b, d), max(a, c), max(b, d)) for a, b, c, d in corners]
    maps = torch.randn(1, channels, 11, 18, generator=torch.Generator().manual_seed(0))
    boxes = torch.tensor([(0.0, *box) for box in corners])
    assert_as_torchvision(device, maps, boxes, size, scale, ratio, aligned)


def test_far_from_the_origin_samples_fall_where_torchvisions_do(device):
    maps = torch.randn(1, 1, 2, 3000)
    assert_as_torchvision(device, maps, random_boxes(8, maps, 0.7), (1, 7), 0.7, 3, True)


def test_a_linear_ramp_gives_the_bins_centres(device):
    ramp = (torch.arange(20.0) + 100 * torch.arange(10.0)[:, None])[None, None].to(device)
    boxes = torch.tensor([[2.5, 1.5, 14.5, 5.5]], dtype=torch.float64, device=device)
    pooled = roi_align(ramp, [boxes], (2, 3), aligned=True)
    assert_close(pooled.cpu(), torch.tensor([[[[204.0, 208, 212], [404, 408, 412]]]]))


@pytest.mark.cpu_kernels
@every_format
@pytest.mark.parametrize(("side", "count"), [(12, 500), (130, 450)], ids=["crowded", "spread"])
def test_large_results_are_the_same_on_any_number_of_threads(device, layout, side, count):
    maps = torch.randn(1, 80, side, side).contiguous(memory_format=FORMATS[layout])
    boxes = random_boxes(count, maps)
    boxes[:, 3:] = torch.minimum(boxes[:, 3:], boxes[:, 1:3] + 20)
    alone = assert_as_torchvision(device, maps, boxes, (5, 7), 1.0, 1)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        together = both_passes(roi_align, maps, boxes, (5, 7), 1.0, 1)
    finally:
        torch.set_num_threads(threads)
    assert_close(together[0], alone[0])
    assert_same(together[1], alone[1])
    assert_same(RoIAlign((5, 7), 1.0, 1)(maps, boxes), alone[0])  # contiguous from either layout
    assert alone[1].is_contiguous(memory_format=FORMATS[layout])


@pytest.mark.kernels
def test_the_gradient_of_a_crowd_is_the_same_in_every_run(device):
    maps = torch.randn(2, 3, 5, 6)
    boxes = random_boxes(150, maps)
    first, second = (assert_as_torchvision(device, maps, boxes, 2) for _ in range(2))
    assert_same(first, second)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("channels", [2, 16])
def test_what_is_not_finite_reaches_only_its_neighbours(device, value, channels):
    maps = torch.zeros(1, channels, 12, 12, device=device)
    maps[0, 1, 2, 9] = value
    boxes = torch.tensor([[0.0, 0, 0, 12, 12], [0, -30, 0, -10, 12]], device=device)
    pooled = roi_align(maps.requires_grad_(), boxes, 2)
    assert (~pooled.isfinite()).nonzero().tolist() == [[0, 1, 0, 1]]
    [gradient] = torch.autograd.grad(pooled, maps, pooled.detach())
    assert (~gradient.isfinite()).sum() == (~gradient[0, 1, :7, 6:].isfinite()).sum() == 42


@pytest.mark.parametrize("ratio", [0, 2])
def test_enormous_and_reversed_boxes_take_no_time(device, ratio):
    boxes = torch.tensor([[0, -3e38, -3e38, 3e38, 3e38], [0, 1e30, 1e9, -1e30, 1]])
    for result in both_passes(
        roi_align, torch.ones(1, 1, 3, 3, device=device), boxes.to(device), 1, 4.0, ratio, True
    ):
        assert result.abs().max() < 1e-6


@pytest.mark.parametrize("shape", [(0, 3, 4, 4), (2, 0, 4, 4), (2, 3, 0, 4), (2, 3, 4, 0)])
@pytest.mark.parametrize("count", [0, 2])
def test_empty_input_gives_zeros_or_nothing(device, shape, count):
    boxes = torch.ones(count * bool(shape[0]), 5, device=device)
    pooled, gradient = both_passes(roi_align, torch.ones(shape, device=device), boxes, 2)
    assert_same([pooled, gradient], [torch.zeros(len(boxes), shape[1], 2, 2), torch.zeros(shape)])


@pytest.mark.kernels
@every_format
@pytest.mark.parametrize("depth", [2, 8])
def test_each_box_of_a_pyramid_reads_its_own_level(device, layout, depth):
    pyramid = [
        torch.randn(2, 65, 12 - level, 19 - level).contiguous(memory_format=FORMATS[layout])
        for level in range(depth)
    ]
    boxes, scales = random_boxes(12, pyramid[0]), [1 - level / 20 for level in range(depth)]
    levels = torch.arange(12) % (depth + 2) - 1  # the first and the last are strays
    ours, theirs = ([m.detach().to(d).requires_grad_() for m in pyramid] for d in (device, "cpu"))
    actual = align_pyramid(ours, boxes.to(device), levels.to(device), scales, Bins(2, 2, 2, False))
    expected = sum(
        torchvision.ops.roi_align(maps, boxes, 2, scale, 2) * (levels == level).view(-1, 1, 1, 1)
        for level, (maps, scale) in enumerate(zip(theirs, scales, strict=True))
    )
    assert_close(
        [actual, *torch.autograd.grad(actual.sum(), ours[1:])],
        [expected, *torch.autograd.grad(expected.sum(), theirs[1:])],
        check_device=False,
    )


def test_numpy_goes_in_and_comes_out():
    pooled = roi_align(input=np.ones((1, 2, 5, 5)), boxes=[np.array([[1, 1, 3, 3]])], output_size=2)
    np.testing.assert_allclose(pooled, np.ones((1, 2, 2, 2)), strict=True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input": torch.ones(2, 4, 4)}, ValueError, r"input must have shape \[B, C, H, W\]"),
        ({"boxes": torch.tensor([[0.0] * 5, [1] * 5])}, ValueError, r"boxes\[1\] is \[1.0"),
        ({"boxes": torch.tensor([[0, 0, 0, math.nan, 1]])}, ValueError, "finite coordinates"),
        ({"output_size": 0}, ValueError, "output_size must be at least 1"),
        ({"spatial_scale": 0}, ValueError, "spatial_scale must be"),
        ({"sampling_ratio": 1.5}, TypeError, "sampling_ratio must be an integer"),
        ({"sampling_ratio": 10**9}, ValueError, "sampling_ratio must be .* 65536"),
    ],
)
def test_a_bad_argument_is_named(device, change, error, message):
    given = {"input": torch.ones(1, 2, 4, 4), "boxes": torch.zeros(1, 5), "output_size": 2} | change
    with pytest.raises(error, match=message):
        roi_align(**{k: v.to(device) if torch.is_tensor(v) else v for k, v in given.items()})
