"""What the image methods share: each chooses partners and weights, and one layer fuses them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from univfast.common.arrays import Array
from univfast.common.checks import check_integer
from univfast.features import Embedder, Preprocessing
from univfast.fewshot.augmentation.augmenter import Augmenter, SupportBatch
from univfast.fewshot.augmentation.grid_fusion import Fused, GridFusion
from univfast.fewshot.augmentation.inputs import in_batches
from univfast.training.settings import seeded

WIDTHS = (32, 64, 64, 32, 16)
_INITIAL_WEIGHT = 0.75


class ImageAugmenter(Augmenter):
    """A method defines `_pair` and `_fusion_weights`."""

    embedder: Embedder
    preprocessing: Preprocessing

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if self.embedder is None:
            raise TypeError(f"{type(self).__name__} makes images, and so needs a backbone")
        self.fusion = GridFusion()

    @torch.no_grad()
    def fuse(self, items: Any, labels: Array, seed: int = 0) -> Fused:
        """The images behind the new features of `augment`, in the same order."""
        with seeded(seed):
            support, _ = self._support(items, labels)
            probes, partners = self._pair(support)
            weights = in_batches(self._fusion_weights, probes, partners)
        probes, partners = support.items.as_pixels(probes), support.items.as_pixels(partners)
        return Fused(probes, partners, weights, self.fusion(probes, partners, weights))

    def _pair(self, support: SupportBatch) -> tuple[Tensor, Tensor]:
        """Probes and their partners, each `[E * S * M, 3, H, W]`."""
        raise NotImplementedError

    def _fusion_weights(self, probes: Tensor, partners: Tensor) -> Tensor:
        raise NotImplementedError

    def _blend(self, probes: Tensor, partners: Tensor) -> Tensor:
        return self.fusion(probes, partners, self._fusion_weights(probes, partners))

    def _synthesize(self, support: SupportBatch) -> Tensor:
        features = in_batches(lambda *pair: self(self._blend(*pair)), *self._pair(support))
        return features.unflatten(0, (*support.rows.shape, -1))


class WeightNetwork(nn.Module):
    """Looks at probes and partners, and gives the 3 x 3 weights. They start near 0.75.

    Args:
        size: The images' height and width.
        widths: Of the blocks of convolution, pooling, batch norm and ReLU.
        stacked: One encoder for the six channels of both images, instead of one for each.
    """

    def __init__(
        self, size: Sequence[int], widths: Sequence[int], stacked: bool, sigmoid: bool = False
    ) -> None:
        super().__init__()
        widths = [6 if stacked else 3, *(check_integer("a width", width, 1) for width in widths)]
        self.encoders = nn.ModuleList(_encoder(widths) for _ in range(1 if stacked else 2))
        height, width = (-(-side // 2 ** (len(widths) - 1)) for side in size)
        self.linear = nn.Linear(len(self.encoders) * widths[-1] * height * width, 9)
        self.squash = nn.Sigmoid() if sigmoid else nn.Identity()
        first = torch.tensor(_INITIAL_WEIGHT)
        nn.init.constant_(self.linear.bias, float(first.logit() if sigmoid else first))
        nn.init.normal_(self.linear.weight, std=0.01 / self.linear.in_features**0.5)
        self.to(memory_format=torch.channels_last)

    def forward(self, probes: Tensor, partners: Tensor) -> Tensor:
        views = torch.cat([probes, partners], 1).chunk(len(self.encoders), 1)
        codes = [encoder(view) for encoder, view in zip(self.encoders, views, strict=True)]
        return self.squash(self.linear(torch.cat(codes, 1))).unflatten(1, (3, 3))


def _encoder(widths: Sequence[int]) -> nn.Module:
    blocks = [
        # Pooling first leaves the norm and the ReLU a quarter of the work.
        (nn.Conv2d(i, o, 3, 1, 1), nn.MaxPool2d(2, ceil_mode=True), nn.BatchNorm2d(o), nn.ReLU())
        for i, o in pairwise(widths)
    ]
    return nn.Sequential(*(layer for block in blocks for layer in block), nn.Flatten())
