"""The local descriptors by name, with the settings that suit recognition."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from univfast.data.images.preprocessing import Preprocessing
from univfast.features.descriptors.color import color_moments
from univfast.features.descriptors.hog import dense_hog
from univfast.features.descriptors.sift import multiscale_sift


def _root_sift(pixels: Tensor) -> tuple[Tensor, Tensor]:
    red, green, blue = pixels.unbind(-1)
    return multiscale_sift(
        (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114), root=True
    )


# Each takes floats [..., H, W, 3] in [0, 1], and gives descriptors [..., N, D] and centres [N, 2].
LOCAL_DESCRIPTORS: dict[str, Callable[[Tensor], tuple[Tensor, Tensor]]] = {
    "sift": _root_sift,
    "hog": dense_hog,
    "color": color_moments,
}


def local_network(name: str) -> tuple[nn.Module, Preprocessing]:
    """A network without weights, whose map is the grid of descriptors."""
    unscaled = Preprocessing(crop_pct=1, crop_mode="squash", mean=(0, 0, 0), std=(1, 1, 1))
    return DescriptorGrid(name), unscaled


class DescriptorGrid(nn.Module):
    """Turns pixels [B, 3, H, W] into a map [B, D, rows, columns].

    It covers the places that all scales reach. SIFT's four scales take 2 x 2 cells at each.
    """

    def __init__(self, descriptor: str) -> None:
        super().__init__()
        self.descriptor = descriptor

    def forward(self, images: Tensor) -> Tensor:
        descriptors, centers = LOCAL_DESCRIPTORS[self.descriptor](images.permute(0, 2, 3, 1))
        grid = _arrange(centers.cpu()).to(descriptors.device)
        return descriptors.index_select(1, grid.flatten()).unflatten(1, grid.shape).movedim(3, 1)

    def extra_repr(self) -> str:
        return self.descriptor


def _arrange(centers: Tensor) -> Tensor:
    """The index of the descriptor in each cell of the map."""
    x, y = centers.double().T
    places = y * 2 * (x.max() + 1) + x  # in reading order, also for centres between pixels
    _, place_of, counts = torch.unique(places, return_inverse=True, return_counts=True)
    shared = (counts[place_of] == counts.max()).nonzero()[:, 0]
    shared = shared[places[shared].argsort(stable=True)]
    side, columns = math.isqrt(int(counts.max())), len(x[shared].unique())
    return shared.view(-1, columns, side, side).transpose(1, 2).reshape(-1, columns * side)
