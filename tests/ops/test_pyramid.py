"""The CPU's own pyramid kernels, against pooling each bin as a box."""

import pytest
import torch
from torch.testing import assert_close

from univfast import nn
from univfast.ops import spatial_pyramid

LAYOUTS = {
    "contiguous": lambda maps: maps,
    "channels-last": lambda maps: maps.contiguous(memory_format=torch.channels_last),
    "sliced": lambda maps: maps[:, 1::2, 1:, ::2],
    "expanded": lambda maps: maps[:, :, :1].expand_as(maps),
}


@pytest.mark.kernels
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(37, 7, 19), (6, 70, 150)], ids=["by cells", "by planes"])
def test_the_pyramid_equals_its_bins_as_boxes(device, monkeypatch, dtype, layout, shape):
    maps = torch.randn(3, *shape).round()
    maps[maps == -1] = torch.nan
    maps[0, 1], maps[1, 3], maps[2, 5, 3] = torch.nan, -torch.inf, torch.inf
    maps = LAYOUTS[layout](maps.to(device, dtype)).requires_grad_()
    layer = nn.SpatialPyramidPool((3, 1, 8))
    pooled = layer(maps)
    monkeypatch.setattr(spatial_pyramid, "serves", lambda features: False)
    expected, upstream = layer(maps), torch.randint_like(pooled, -9, 9)
    assert_close(pooled, expected, rtol=0, atol=0)
    gradients = [torch.autograd.grad(result, maps, upstream)[0] for result in (pooled, expected)]
    assert_close(*gradients, rtol=0, atol=0, check_stride=True)
