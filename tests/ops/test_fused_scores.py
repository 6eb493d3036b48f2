"""region_scores with enough boxes for the CPU's fused kernel."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.ops import roi_pool

from univfast.ops import background_pool, region_scores


def random_boxes(count, images):
    owners = torch.randint(images, (count, 1))
    return torch.cat([owners, (14 * torch.rand(count, 2, 2) - 2).sort(1).values.flatten(1)], 1)


def stored_scores(maps, boxes, weight, grids, normalize):
    maps, boxes = maps.double(), boxes.double()
    inside = [roi_pool(maps, boxes, grid).flatten(1) for grid in grids]
    pooled = torch.cat([*inside, background_pool(maps, boxes)], 1)
    return (torch.nn.functional.normalize(pooled) if normalize else pooled) @ weight.double().T


@pytest.mark.kernels
@settings(max_examples=25)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 50), st.integers(1, 11), st.integers(1, 11)),
    count=st.integers(48, 90),
    classes=st.integers(0, 9),
    grids=st.lists(st.tuples(st.integers(1, 7), st.integers(1, 5)), min_size=1, max_size=2),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.float16, torch.bfloat16]),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
    normalize=st.booleans(),
)
def test_equals_torchvision_and_a_product(
    device, shape, count, classes, grids, dtype, layout, normalize
):
    torch.manual_seed(count)
    maps = torch.randn(shape).to(dtype, memory_format=layout)
    boxes = random_boxes(count, shape[0])
    width = shape[1] * (1 + sum(rows * columns for rows, columns in grids))
    weight = (torch.randn(width, classes) / width).T
    inputs = (tensor.to(device) for tensor in (maps, boxes, weight))
    scores = region_scores(*inputs, grids, normalize=normalize)
    expected = stored_scores(maps, boxes, weight, grids, normalize)
    torch.testing.assert_close(scores.cpu(), expected.to(dtype))


@pytest.mark.parametrize("threads", [1, 3])
def test_many_boxes_on_any_number_of_threads(threads):
    torch.manual_seed(0)
    maps, boxes, weight = torch.randn(1, 70, 9, 10), random_boxes(4200, 1), torch.randn(5, 350)
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        scores = region_scores(maps, boxes, weight, 2, normalize=True)
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(scores, stored_scores(maps, boxes, weight, [2], True).float())


def test_gradients_follow_the_fused_forward_pass():
    torch.manual_seed(0)
    maps = torch.randn(1, 2, 5, 5, dtype=torch.float64, requires_grad=True)
    weight, boxes = maps.new_ones((1, 4), requires_grad=True), random_boxes(20, 1)
    assert torch.autograd.gradcheck(
        lambda maps, weight: region_scores(maps, boxes, weight, 1, normalize=True), (maps, weight)
    )


def test_the_registered_op_refuses_a_narrow_weight():
    arguments = torch.ones(1, 2, 3, 3), torch.zeros(20, 5), torch.ones(1, 3), [1, 1], 1.0, False
    with pytest.raises(ValueError, match=r"weight must have shape \[classes, 4\]"):
        torch.ops.univfast.region_scores(*arguments)
