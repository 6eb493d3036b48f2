"""From images to one row each: local descriptors, PCA, a mixture, and encodings on a pyramid."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from univfast import features, ops
from univfast.common.checks import check_choice, check_integer
from univfast.data.images import grey_range_of, in_grey_range, list_images
from univfast.data.images.decoding import read_pixels
from univfast.data.images.lists import in_stored_range
from univfast.estimators.storage import Stored
from univfast.estimators.validation import seed_from
from univfast.features.backbones.descriptor_grids import LOCAL_DESCRIPTORS
from univfast.features.descriptors.frames import as_pixels
from univfast.features.encodings.pyramids import check_levels, join_cells
from univfast.features.encodings.vocabulary import fit_pca_mixture

ENCODINGS = ("fisher", "super", "mean_vector", "super_vector", "vlad", "llc")
_SAMPLE_IMAGES, _SAMPLE_PER_COMPONENT = 1000, 1000


class ImageEncoder(TransformerMixin, Stored, BaseEstimator):
    """Gives each image a unit row, in which every encoding and descriptor has the same weight.

    Images are files, PIL images, or arrays [H, W] or [H, W, 3] of bytes or of floats in [0, 1].
    Their sizes may differ.

    Args:
        descriptors: Any of `"sift"`, `"hog"` and `"color"`.
        encodings: Any of `"fisher"`, `"super"`, `"mean_vector"`, `"super_vector"`, `"vlad"` and
            `"llc"`. The last three take the mixture's means as their codebook.
        n_components: The size of each descriptor's mixture.
        dimension: What PCA keeps of each descriptor, up to 96.
        levels: The grids of the spatial pyramid.
        min_side: An image is enlarged if its long side is shorter.
        max_side: An image is shrunk if its long side is longer.
        random_state: Decides the sample of descriptors and the start of EM.

    Attributes:
        projections_: By descriptor, the PCA's mean and axes.
        mixtures_: By descriptor, the `GaussianMixture`.
        grey_range_: Black and white for each type of deep pixel in the training images.
    """

    grey_range_: dict[str, list[float]] | None = None  # Older files have none.

    def __init__(
        self,
        descriptors: str | Sequence[str] = ("sift", "color"),
        encodings: str | Sequence[str] = ("fisher", "super"),
        n_components: int = 32,
        *,
        dimension: int = 64,
        levels: Sequence[int] = (1,),
        min_side: int = 128,
        max_side: int = 320,
        random_state: Any = 0,
    ) -> None:
        self.descriptors = descriptors
        self.encodings = encodings
        self.n_components = n_components
        self.dimension = dimension
        self.levels = levels
        self.min_side = min_side
        self.max_side = max_side
        self.random_state = random_state

    def fit(self, images: Sequence[Any], y: Any = None) -> Self:
        """Fits each descriptor's PCA and mixture to a bounded sample."""
        names = _check_names("descriptors", self.descriptors, LOCAL_DESCRIPTORS)
        _check_names("encodings", self.encodings, ENCODINGS)
        check_levels(self.levels)
        check_integer("dimension", self.dimension, 1)
        count, seed = (
            check_integer("n_components", self.n_components, 1),
            seed_from(self.random_state),
        )
        projections, mixtures = {}, {}
        grey_range = grey_range_of(images := list_images(images))
        for name, sample in self._sample(in_grey_range(images, grey_range), names, seed).items():
            if len(sample) < count:
                raise ValueError(
                    f"n_components={count} needs as many {name} descriptors, but the images give "
                    f"{len(sample)}: add images or raise min_side"
                )
            mean, axes, mixtures[name] = fit_pca_mixture(sample, self.dimension, count, seed)
            projections[name] = mean.numpy(), axes.numpy()
        self.projections_, self.mixtures_ = projections, mixtures
        self.grey_range_ = grey_range.to_json()
        return self

    def transform(self, images: Sequence[Any]) -> np.ndarray:
        """float32 rows, which hold one encoding after another."""
        images = list_images(images)
        return _stack((join_cells(codes.values()) for codes in self._codes(images)), len(images))

    def transform_each(self, images: Sequence[Any]) -> dict[str, np.ndarray]:
        """Unit rows by encoding, for the price of one `transform`."""
        codes = list(self._codes(list_images(images)))
        return {name: _stack((row[name] for row in codes), len(codes)) for name in codes[0]}

    def _pixels(self, image: Any) -> Tensor:
        min_side = check_integer("min_side", self.min_side, 1)
        max_side = check_integer("max_side", self.max_side, min_side)
        pixels = as_pixels("each image", read_pixels(image), "H", "W", "C")
        side = max(pixels.shape[1:3])
        if (wanted := min(max(side, min_side), max_side)) == side:
            return pixels[0]
        size = [max(1, round(length * wanted / side)) for length in pixels.shape[1:3]]
        pixels = F.interpolate(pixels.movedim(3, 1), size, mode="bilinear", antialias=True)
        return pixels[0].movedim(0, 2)

    def _sample(self, images: list[Any], names: list[str], seed: int) -> dict[str, Tensor]:
        generator = np.random.default_rng(seed)
        chosen = generator.permutation(len(images))[:_SAMPLE_IMAGES]
        quota = math.ceil(_SAMPLE_PER_COMPONENT * self.n_components / len(chosen))
        parts: dict[str, list[Tensor]] = {name: [] for name in names}
        for index in chosen:
            pixels = self._pixels(images[index])
            for name in names:
                rows, _ = LOCAL_DESCRIPTORS[name](pixels)
                parts[name].append(rows[generator.permutation(len(rows))[:quota]])
        return {name: torch.cat(rows) for name, rows in parts.items()}

    def _codes(self, images: Sequence[Any]) -> Iterator[dict[str, Tensor]]:
        check_is_fitted(self)
        encodings = _check_names("encodings", self.encodings, ENCODINGS)
        for pixels in map(self._pixels, in_stored_range(images, self.grey_range_)):
            parts = [self._encode(pixels, name, encodings) for name in self.mixtures_]
            yield {name: join_cells(part[name] for part in parts) for name in encodings}

    def _encode(self, pixels: Tensor, descriptor: str, encodings: list[str]) -> dict[str, Tensor]:
        rows, centers = LOCAL_DESCRIPTORS[descriptor](pixels)
        mean, axes = map(torch.tensor, self.projections_[descriptor])
        x = torch.addmm(-mean @ axes, rows, axes)
        fitted = self.mixtures_[descriptor]
        mixture = [torch.tensor(p) for p in (fitted.weights_, fitted.means_, fitted.covariances_)]
        words, layout = mixture[1], (centers, (pixels.shape[0], pixels.shape[1]), self.levels)

        def pyramid(encode: Any, *model: Tensor) -> Tensor:
            return features.spatial_pyramid(x, lambda cell: encode(cell, *model), *layout)

        codes = {}
        if "fisher" in encodings or "super" in encodings:
            both = pyramid(lambda *inputs: torch.stack(ops.mixture_encodings(*inputs)), *mixture)
            codes["fisher"], codes["super"] = both
        if "mean_vector" in encodings:
            codes["mean_vector"] = pyramid(features.mean_vector, *mixture)
        if "super_vector" in encodings:
            codes["super_vector"] = pyramid(features.super_vector, words)
        if "vlad" in encodings:
            codes["vlad"] = pyramid(features.vlad, words)
        if "llc" in encodings:
            codes["llc"] = features.llc_pyramid(x, words, *layout, neighbors=min(5, len(words)))
        return codes


def _check_names(argument: str, value: str | Sequence[str], known: Collection[str]) -> list[str]:
    names = [value] if isinstance(value, str) else list(value)
    for name in names:
        check_choice(f"each of {argument}", name, known)
    if not names or len(set(names)) < len(names):
        raise ValueError(f"{argument} must be one or more distinct names, got {value!r}")
    return names


def _stack(rows: Iterator[Tensor], count: int) -> np.ndarray:
    """Fills the matrix as the rows come, since it may be most of the memory."""
    first = next(rows).numpy()
    matrix = np.empty((count, len(first)), first.dtype)
    matrix[0] = first
    for index, row in enumerate(rows, 1):
        matrix[index] = row.numpy()
    return matrix
