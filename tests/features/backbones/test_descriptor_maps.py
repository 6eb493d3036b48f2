import pytest
import torch

from univfast.features import color_moments, dense_hog, load_backbone, multiscale_sift

CPU = torch.device("cpu")
GREY = torch.rand(224, 224, generator=torch.Generator().manual_seed(0))


def map_of(name, precision):
    backbone = load_backbone(name).for_inference(precision)
    with backbone.frozen_on(CPU):
        return backbone(GREY.expand(1, 3, -1, -1)).map[0].movedim(0, -1)


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("name", "describe"), [("hog", dense_hog), ("color", color_moments)])
def test_a_map_is_the_grid_of_descriptors_at_any_precision(name, describe, precision):
    descriptors, _ = describe(GREY[..., None].expand(-1, -1, 3))
    torch.testing.assert_close(map_of(name, precision).flatten(0, 1), descriptors)


def test_the_four_scales_of_sift_share_a_place_in_the_map():
    descriptors, centers = multiscale_sift(GREY, root=True)
    at_one_place = descriptors[(centers == torch.tensor([15 + 4 * 7, 15 + 4 * 3])).all(1)]
    grid = map_of("sift", torch.float32)
    assert grid.shape == (98, 98, 128)
    torch.testing.assert_close(grid[6:8, 14:16].flatten(0, 1), at_one_place, atol=1e-4, rtol=0)
