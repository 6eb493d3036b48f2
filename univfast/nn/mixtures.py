"""Layers that pool local descriptors against a trainable diagonal Gaussian mixture."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from univfast import ops
from univfast.common.arrays import as_floats
from univfast.common.checks import check_integer, check_number, check_shape, check_values
from univfast.nn.descriptors import as_descriptors, unpadded
from univfast.ops.clustering.em import (
    VOCABULARY_ITERATIONS,
    VOCABULARY_VARIANCE_FLOOR,
    mean_variance,
    regularized,
    run_em,
)
from univfast.ops.clustering.kmeans import kmeans
from univfast.ops.reference import real_type

# Within these, float32 holds the variances, their inverses and the squares of both.
_LOG_VARIANCE_LIMIT = 40.0
_LEAST_WEIGHT = 1e-12  # gives a dead component a finite logit
# In deviations. After a ReLU, EM leaves means like 1e-30 where a component sees only zeros. The
# code is all but zero there, and the square root's slope would give gradients like 1e15.
_LEAST_MEAN = 1e-4


class _MixturePool(nn.Module):
    """Holds the mixture as logits, means and log-variances, so that any update leaves it valid."""

    def __init__(self, dim: int, n_components: int, normalize: bool = True) -> None:
        super().__init__()
        self.dim = check_integer("dim", dim, 1)
        self.n_components = check_integer("n_components", n_components, 1)
        self.normalize = normalize
        self.out_features = 2 * self.n_components * self.dim
        self.logits = nn.Parameter(torch.empty(self.n_components))
        self.means = nn.Parameter(torch.empty(self.n_components, self.dim))
        self.log_variances = nn.Parameter(torch.empty(self.n_components, self.dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """A start that suits standardised descriptors. `fit` gives a better one."""
        nn.init.zeros_(self.logits)
        nn.init.normal_(self.means)
        nn.init.zeros_(self.log_variances)

    @property
    def weights(self) -> Tensor:
        """[K], the softmax of the parameter `logits`."""
        return self.logits.softmax(0, dtype=real_type(self.logits.dtype))

    @property
    def variances(self) -> Tensor:
        """[K, dim], from the parameter `log_variances`."""
        logs = self.log_variances.to(real_type(self.log_variances.dtype))
        return logs.clamp(-_LOG_VARIANCE_LIMIT, _LOG_VARIANCE_LIMIT).exp()

    @classmethod
    def from_mixture(cls, mixture: Any, **options: Any) -> Self:
        """A layer that starts from a fitted `GaussianMixture`: ours, or scikit-learn's "diag"."""
        components, dim = _parts_of(mixture)[1].shape
        return cls(dim, components, **options).set_mixture(mixture)

    @torch.no_grad()
    def set_mixture(self, mixture: Any) -> Self:
        """Overwrites the parameters with those of a fitted mixture of the same size."""
        weights, means, variances = _parts_of(mixture)
        check_shape("means_", means, self.n_components, self.dim)
        return self._set_parameters(weights, means, variances)

    @torch.no_grad()
    def fit(self, x: Tensor, lengths: Tensor | None = None, seed: int = 0) -> Self:
        """Overwrites the parameters with a mixture fitted by EM to a sample of the input."""
        x = as_descriptors(x, self.dim, lengths)
        rows = x.flatten(0, 1) if lengths is None else x[unpadded(x, lengths)]
        if len(rows) < self.n_components:
            raise ValueError(
                f"x must hold at least {self.n_components} descriptors, got {len(rows)}"
            )
        rows = rows.to(real_type(rows.dtype))
        check_values("x", rows, torch.finfo(rows.dtype).min)
        floor = VOCABULARY_VARIANCE_FLOOR * mean_variance(rows)
        with torch.autocast(rows.device.type, enabled=False):
            clusters = kmeans(rows, self.n_components, check_integer("seed", seed, 0))
            start = regularized(clusters, rows, floor)
            mixture, _, _ = run_em(rows, start, rows.device, floor, VOCABULARY_ITERATIONS)
        return self._set_parameters(*mixture)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, n_components={self.n_components}, normalize={self.normalize}"

    def _set_parameters(self, weights: Tensor, means: Tensor, variances: Tensor) -> Self:
        self.logits.copy_(weights.double().clamp(min=_LEAST_WEIGHT).log())
        self.means.copy_(means.masked_fill(means.abs() < _LEAST_MEAN * variances.sqrt(), 0))
        self.log_variances.copy_(variances.double().log())
        return self


class FisherVector(_MixturePool):
    """`ops.fisher_vector`: maps [B, dim, H, W] or descriptors [B, N, dim] to [B, 2 K dim]."""

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """The codes [B, 2 K dim]. `lengths` [B] counts the descriptors that are not padding."""
        x = as_descriptors(x, self.dim, lengths)
        return ops.fisher_vector(
            x, self.weights, self.means, self.variances, lengths, self.normalize
        )


class SuperCoding(_MixturePool):
    """`ops.super_coding`: maps [B, dim, H, W] or descriptors [B, N, dim] to [B, 2 K dim]."""

    def __init__(
        self, dim: int, n_components: int, normalize: bool = True, relevance: float = 16.0
    ) -> None:
        super().__init__(dim, n_components, normalize)
        self.relevance = check_number("relevance", relevance, 0)

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """The codes [B, 2 K dim]. `lengths` [B] counts the descriptors that are not padding."""
        x = as_descriptors(x, self.dim, lengths)
        return ops.super_coding(
            x, self.weights, self.means, self.variances, lengths, self.normalize, self.relevance
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, relevance={self.relevance}"


def _parts_of(mixture: Any) -> tuple[Tensor, Tensor, Tensor]:
    names = ("weights_", "means_", "covariances_")
    if not all(hasattr(mixture, name) for name in names):
        raise TypeError(
            f"mixture must be a fitted Gaussian mixture, with {', '.join(names)}; "
            f"got a {type(mixture).__name__} without them"
        )
    if (kind := getattr(mixture, "covariance_type", "diag")) != "diag":
        raise ValueError(f"mixture must have covariance_type 'diag', got {kind!r}")
    weights, means, variances = (as_floats(name, getattr(mixture, name)) for name in names)
    check_shape("means_", means, "K", "D")
    check_shape("weights_", weights, len(means))
    check_shape("covariances_", variances, *means.shape)
    check_values("weights_", weights, 0)
    check_values("means_", means, torch.finfo(means.dtype).min)
    check_values("covariances_", variances, torch.finfo(variances.dtype).tiny)
    return weights, means, variances
