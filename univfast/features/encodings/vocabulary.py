"""The visual vocabulary behind `fisher` and `super`: a PCA, then a diagonal Gaussian mixture."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor, nn

from univfast import ops
from univfast.features.encodings.pca import fit_pca
from univfast.ops.clustering.em import VOCABULARY_ITERATIONS, VOCABULARY_VARIANCE_FLOOR

if TYPE_CHECKING:
    from univfast.estimators import GaussianMixture

PCA_DIMENSION = 64
MIXTURE_COMPONENTS = 32
IMAGES_PER_COMPONENT = 4
MAX_DESCRIPTORS = 20_000


class Vocabulary(nn.Module):
    """A projection of local descriptors, and a mixture fitted to the projected ones."""

    def __init__(
        self, center: Tensor, projection: Tensor, weights: Tensor, means: Tensor, variances: Tensor
    ) -> None:
        super().__init__()
        self.center = nn.Buffer(center)  # [C]
        self.projection = nn.Buffer(projection)  # [C, D]
        self.weights = nn.Buffer(weights)  # [K]
        self.means = nn.Buffer(means)  # [K, D]
        self.variances = nn.Buffer(variances)  # [K, D]

    @classmethod
    def fit(cls, maps: Sequence[Tensor], seed: int, components: int = MIXTURE_COMPONENTS) -> Self:
        """Fit to at most `MAX_DESCRIPTORS` cells drawn from batches of `[B, C, H, W]` maps."""
        cells = torch.cat([_descriptors(batch).flatten(0, 1) for batch in maps])
        chosen = np.random.default_rng(seed).permutation(len(cells))[:MAX_DESCRIPTORS]
        dimension, count = min(PCA_DIMENSION, cells.shape[1]), min(components, len(chosen))
        center, projection, mixture = fit_pca_mixture(cells[chosen], dimension, count, seed)
        parts = center, projection, mixture.weights_, mixture.means_, mixture.covariances_
        return cls(*(torch.as_tensor(part).to(cells) for part in parts))

    def encode(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """Return the Fisher vectors and the super-codes of `[B, C, H, W]` maps, from one pass."""
        projected = (_descriptors(maps) - self.center) @ self.projection
        return ops.mixture_encodings(projected, self.weights, self.means, self.variances)


def fit_pca_mixture(
    descriptors: Tensor, dimension: int, components: int, seed: int
) -> tuple[Tensor, Tensor, "GaussianMixture"]:
    """The mean and axes of a PCA of `[N, C]`, and a mixture of `(descriptors - mean) @ axes`."""
    from sklearn.exceptions import ConvergenceWarning

    from univfast.estimators import GaussianMixture

    sample = descriptors.to("cpu", torch.float64, copy=True)
    mean, axes = fit_pca(sample, dimension)
    sample -= mean
    # The encodings are blind to one common scale, and at unit scale the floor is relative.
    axes = axes / ((sample @ axes).square().mean().sqrt().item() or 1.0)

    mixture = GaussianMixture(
        components, VOCABULARY_ITERATIONS, reg_covar=VOCABULARY_VARIANCE_FLOOR, random_state=seed
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        mixture.fit((sample @ axes).to(descriptors))
    return mean.to(descriptors), axes.to(descriptors), mixture


def components_for(training_images: int) -> int:
    """Given few images, a large mixture learns each by heart, and their codes say little."""
    return min(MIXTURE_COMPONENTS, max(2, training_images // IMAGES_PER_COMPONENT))


def _descriptors(maps: Tensor) -> Tensor:
    return maps.flatten(2).transpose(1, 2)
